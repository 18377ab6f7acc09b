//! What replacing the one worker costs the clients, and what it leaks.

use std::{
    fs,
    net::TcpListener,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use lastwords_bench::stack;
use nix::sys::signal::Signal;

use crate::{
    Options, client,
    load::{Load, Tally, numbers, wrk_during},
    process::{Process, Server, command, gone, installed, server, until},
    procfs,
    receiver::Receiver,
    report::{row, table, verdict},
};

/// How long each worker is under load before it is replaced.
const TURN: Duration = Duration::from_millis(30);

const RACK: &str = "run ->(env) { [200, { 'content-length' => '5' }, ['hello']] }\n";
const WSGI: &str = "\
def app(environ, start):
    start('200 OK', [('content-length', '5')])
    return [b'hello']
";

pub fn run(options: &Options) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (ours, theirs) = options.size((100, 5), (5, 1));
    table(
        "Replacing the one worker",
        "Each replacement is a HUP. The usual worst latency is from the same load with no replacement. \
         h2load does not reconnect after GOAWAY, so each replacement has a run of its own, and a request \
         has failed if it was written to the connection and got no 200.",
        "server | replacements | answered | failed | worst, ms | usual worst, ms | added, ms | target",
    );
    if installed(Load::Wrk.program()) {
        under_wrk("lastwords", &mut server(stack::RUN), ours)?;
    }
    if installed(Load::H2load.program()) {
        under_h2load(&folder.path().join("requests"), ours)?;
    }
    if installed(Load::Wrk.program()) && installed("unicorn") {
        fs::write(folder.path().join("config.ru"), RACK)?;
        // With no settings file to reload, HUP would start a second master.
        fs::write(folder.path().join("settings.rb"), "worker_processes 1\n")?;
        // Given port 0, unicorn would move to another port at each HUP.
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut unicorn = command("unicorn");
        under_wrk(
            "unicorn",
            unicorn.current_dir(&folder).args(["-E", "none", "-c", "settings.rb", "-l", &address]),
            theirs,
        )?;
    }
    if installed(Load::Wrk.program()) && installed("gunicorn") {
        fs::write(folder.path().join("hello.py"), WSGI)?;
        let mut gunicorn = command("gunicorn");
        under_wrk(
            "gunicorn",
            gunicorn.current_dir(&folder).args(["-b", "127.0.0.1:0", "hello:app"]),
            theirs,
        )?;
    }
    leaks(options.size(1_000, 20))
}

/// Returns when the old worker is gone and the new one has answered.
fn replace(server: &Server) -> Result<()> {
    let old = server.worker()?;
    server.process.signal(Signal::SIGHUP)?;
    gone(old)?;
    client::get(server.address, "/hello").map(drop)
}

fn print(name: &str, replacements: usize, Tally { answered, failed }: Tally, worst: f64, usual: f64) {
    let added = worst - usual;
    let target = match name.starts_with("lastwords") {
        true => format!("{}; {}", verdict("none failed", failed == 0), verdict("≤ 25 ms", added <= 25.0)),
        false => String::new(),
    };
    row!("{name} | {replacements} | {answered} | {failed} | {worst:.1} | {usual:.1} | {added:.1} | {target}");
}

fn under_wrk(name: &str, command: &mut Command, replacements: usize) -> Result<()> {
    let server = Server::start(command)?;
    let began = Instant::now();
    let (tally, worst) = wrk_during(server.address, || {
        (0..replacements).try_for_each(|_| replace(&server).map(|()| thread::sleep(TURN)))
    })?;
    let length = began.elapsed().min(Duration::from_secs(5));
    let (_, usual) = wrk_during(server.address, || {
        thread::sleep(length);
        Ok(())
    })?;
    print(&format!("{name}, wrk"), replacements, tally, worst, usual);
    Ok(())
}

fn under_h2load(log: &Path, replacements: usize) -> Result<()> {
    let server = Server::start(&mut server(stack::RUN))?;
    let start = |length: [&str; 2]| -> Result<Process> {
        fs::write(log, "")?;
        let mut h2load = command(Load::H2load.program());
        h2load.args(["-c8", "-m8"]).args(length).arg("--log-file").arg(log).stdout(Stdio::piped());
        Process::start(h2load.arg(format!("http://{}/hello", server.address)))
    };
    let (mut tally, mut worst) = (Tally::default(), 0.0_f64);
    for _ in 0..replacements {
        let mut h2load = start(["-n", "2000000"])?;
        until("h2load has an answer", || Ok(fs::metadata(log)?.len() > 0))?;
        thread::sleep(TURN);
        replace(&server)?;
        worst = worst.max(read_h2load(&h2load.wait()?, log, &mut tally)?);
    }
    let usual = read_h2load(&start(["-D", "3"])?.wait()?, log, &mut Tally::default())?;
    print("lastwords, h2load", replacements, tally, worst, usual);
    Ok(())
}

/// Adds a run to `tally`, and gives its worst latency in milliseconds.
///
/// h2load's own count of failures includes every request that GOAWAY kept it from sending. Its log has
/// those with no start time. A request that was open when its connection broke is started but not logged.
fn read_h2load(printed: &str, log: &Path, tally: &mut Tally) -> Result<f64> {
    let started = *numbers(printed, "requests: ").get(1).context("h2load printed no count")?;
    let (mut logged, mut worst) = (0, 0.0_f64);
    for line in fs::read_to_string(log)?.lines() {
        logged += 1;
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["0", ..] => {}
            [_, "200", micros, ..] => {
                tally.answered += 1;
                worst = worst.max(micros.parse::<f64>()? / 1e3);
            }
            [_, _, _, ..] => tally.failed += 1,
            _ => bail!("cannot read h2load's log line {line:?}"),
        }
    }
    tally.failed += started - logged;
    Ok(worst)
}

fn leaks(replacements: usize) -> Result<()> {
    let receiver = Receiver::start()?;
    let server = Server::start(&mut receiver.server(stack::TRACED))?;
    let after = |replacements| -> Result<[f64; 4]> {
        (0..replacements).try_for_each(|_| replace(&server))?;
        // The supervisor looks through a worker's remains after it has reaped it.
        thread::sleep(Duration::from_millis(300));
        let supervisor = server.process.pid();
        Ok([
            procfs::descriptors(supervisor)? as f64,
            procfs::descriptors(server.worker()?)? as f64,
            procfs::memory(&[supervisor], "Anonymous")? / 1e3,
            procfs::memory(&[supervisor], "Rss")? / 1e3,
        ])
    };
    let counts = [after(10)?, after(replacements / 2)?, after(replacements / 2)?];
    table(
        "Leaks",
        "Telemetry on, and a request to each worker. A leak shows as growth in both halves.",
        &format!("held | after 10 replacements | {} more | {replacements} more", replacements / 2),
    );
    let names =
        ["supervisor, descriptors", "worker, descriptors", "supervisor, anonymous kB", "supervisor, RSS kB"];
    for (index, name) in names.iter().enumerate() {
        row!("{name} | {}", counts.map(|count| format!("{:.0}", count[index])).join(" | "));
    }
    Ok(())
}
