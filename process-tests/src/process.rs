use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread,
};

use rustix::process::{Pid, Signal};

use super::{Client, Collector, Reply, Watched, eventually};

/// The path of a fixture or an example, which Cargo has built as a binary of this package.
pub fn example(name: &str) -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name)
}

fn pid(id: u32) -> Pid {
    Pid::from_raw(id as i32).unwrap()
}

/// Returns once a STOP has taken effect.
pub fn signal(process: u32, signal: Signal) {
    rustix::process::kill_process(pid(process), signal).unwrap();
    if signal == Signal::STOP {
        eventually("the process to stop", || (!is_running(process)).then_some(()));
    }
}

/// Whether any of its threads is neither stopped nor dead.
pub fn is_running(process: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok())
        .any(|stat| stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['T', 't', 'Z', 'X'])))
}

pub fn alive(process: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

/// A stderr to which no write ever ends, for as long as the other end is kept.
pub fn full_log() -> (UnixStream, OwnedFd) {
    let (unread, full) = UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while (&full).write(b"x").is_ok() {}
    full.set_nonblocking(false).unwrap();
    (unread, full.into())
}

/// A server process that has not been started yet.
pub struct Launch(pub Command);

impl Launch {
    pub fn example(name: &str) -> Self {
        Self::program(&example(name))
    }

    /// On a port of the kernel's choosing, with two threads, and exporting nothing.
    pub fn program(path: &Path) -> Self {
        let mut command = Command::new(path);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let launch = Self(command).set("listen", "127.0.0.1:0").set("threads", 2);
        ["TRACES", "METRICS", "LOGS"]
            .iter()
            .fold(launch, |it, signal| it.env(&format!("OTEL_{signal}_EXPORTER"), "none"))
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.0.env(name, value.to_string());
        self
    }

    pub fn set(self, setting: &str, value: impl ToString) -> Self {
        self.env(&format!("LASTWORDS_{}", setting.to_uppercase()), value)
    }

    /// Exports to `collector`, where no span arrives by the luck of a periodic export.
    pub fn exporting(mut self, collector: &Collector) -> Self {
        self.0
            .env_remove("OTEL_TRACES_EXPORTER")
            .env_remove("OTEL_METRICS_EXPORTER")
            .env_remove("OTEL_LOGS_EXPORTER");
        self.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint()).env("OTEL_BSP_SCHEDULE_DELAY", 600_000)
    }

    /// Returns at once.
    pub fn spawn(mut self) -> Server {
        let mut child = self.0.spawn().unwrap();
        let log = Arc::<Watched<(String, bool)>>::default();
        let (stderr, written) = (child.stderr.take(), log.clone());
        thread::spawn(move || {
            for line in stderr
                .into_iter()
                .flat_map(|stderr| BufReader::new(stderr).split(b'\n'))
                .map_while(Result::ok)
            {
                written.change(|(text, _)| *text += &format!("{}\n", String::from_utf8_lossy(&line)));
            }
            written.change(|(_, closed)| *closed = true);
        });
        Server { child, log }
    }

    /// Returns once `GET /pid` is answered.
    pub fn start(self) -> Server {
        let server = self.spawn();
        server.worker();
        server
    }
}

/// A server in a process group of its own, which is killed when this is dropped.
pub struct Server {
    pub child: Child,
    /// What it has written to stderr, and whether every process has closed that.
    log: Arc<Watched<(String, bool)>>,
}

impl Server {
    pub fn log(&self) -> String {
        self.log.change(|(text, _)| text.clone())
    }

    /// Waits for `text` in the log, and returns the rest of its line.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        let rest = |log: &str| Some(log.split_once(text)?.1.lines().next().unwrap_or_default().to_owned());
        let found = self.log.wait(|(log, closed)| rest(log).map(Some).or(closed.then_some(None)));
        found.flatten().unwrap_or_else(|| panic!("never logged: {text}"))
    }

    pub fn address(&self) -> SocketAddr {
        self.logged("listening on ").parse().unwrap()
    }

    /// Where `health_listen` is served.
    pub fn probes(&self) -> SocketAddr {
        self.logged("probes on ").parse().unwrap()
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address()).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.connect().get(path).unwrap()
    }

    /// The process id of a worker that answers now.
    #[track_caller]
    pub fn worker(&self) -> u32 {
        self.get("/pid").body.parse().unwrap()
    }

    /// Waits until `old` is gone, and returns a worker that answers then.
    #[track_caller]
    pub fn replaced(&self, old: u32) -> u32 {
        eventually("the worker to go", || (!alive(old)).then_some(()));
        self.worker()
    }

    pub fn signal(&self, sent: Signal) {
        signal(self.child.id(), sent);
    }

    pub fn signal_group(&self, sent: Signal) {
        rustix::process::kill_process_group(pid(self.child.id()), sent).unwrap();
    }

    /// Waits until every process of the server is gone.
    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        self.log.wait(|(_, closed)| closed.then_some(())).expect("the server did not exit");
        eventually("the server to exit", || self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Once everyone is gone, the group's id may be another's.
        if !self.log.change(|(_, closed)| *closed) || matches!(self.child.try_wait(), Ok(None)) {
            let _ = rustix::process::kill_process_group(pid(self.child.id()), Signal::KILL);
        }
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}
