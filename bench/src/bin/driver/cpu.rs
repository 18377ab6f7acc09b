//! The server's CPU time for a request.

use std::{
    mem,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lastwords_bench::stack;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    Options,
    load::Load,
    process::{Process, Server, installed, server},
    procfs,
    receiver::{Received, Receiver},
    report::{median, ratio, row, spread, table},
};

/// Both sides export this often, so that the end of a round's spans is soon there.
const EXPORT_DELAY: Duration = Duration::from_millis(100);
/// More spans than a round leaves queued, so that neither side saves time by dropping them.
const QUEUE: &str = "262144";

/// A virtual machine's speed changes from one second to the next, so the servers take turns this short.
const TURN: Duration = Duration::from_millis(50);

/// Two processes of one program differ by a percent or two, so each gets only this many rounds.
const ROUNDS_A_PROCESS: usize = 3;

/// A server under load, and what its rounds measured.
struct Entrant {
    command: Command,
    server: Server,
    family: Vec<Pid>,
    receiver: Option<Receiver>,
    micros: Vec<f64>,
    requests: u64,
    received: Received,
}

impl Entrant {
    fn new(mut command: Command, receiver: Option<Receiver>) -> Result<Self> {
        let server = Server::start(&mut command)?;
        let family = server.process.family()?;
        Ok(Self {
            command,
            server,
            family,
            receiver,
            micros: Vec::new(),
            requests: 0,
            received: Received::default(),
        })
    }

    fn restart(&mut self) -> Result<()> {
        self.server = Server::start(&mut self.command)?;
        self.family = self.server.process.family()?;
        Ok(())
    }

    /// Stops or continues the server together with its load.
    fn signal(&self, load: &Process, signal: Signal) -> Result<()> {
        self.family.iter().try_for_each(|pid| kill(*pid, signal))?;
        load.signal(signal)
    }

    /// The spans that arrived, as a share of those expected.
    fn arrived(&self, spans_a_request: f64, sampled: f64) -> Result<String> {
        let traces = self.requests as f64 * sampled;
        let (spans, expected) = (self.received.spans as f64, traces * spans_a_request);
        // Sampling is by chance, so this allows five standard deviations.
        let least = (traces - 5.0 * (traces * (1.0 - sampled)).sqrt()) * spans_a_request;
        ensure!(spans >= least.max(1.0), "only {spans} of {expected:.0} spans arrived");
        Ok(format!("{:.1}% of {expected:.0}", 100.0 * spans / expected))
    }
}

/// Gives each server a second of load in all, while the others are stopped.
fn round(entrants: &mut [&mut Entrant], load: Load, path: &str, counts: bool) -> Result<()> {
    let seconds = entrants.len() as u32;
    let mut loads = Vec::new();
    for entrant in &*entrants {
        let before = procfs::cpu(&entrant.family)?;
        let mut command = load.command(entrant.server.address, path, seconds);
        loads.push((Process::start(command.stdout(Stdio::piped()))?, before));
    }
    let all = || entrants.iter().zip(&loads).map(|(entrant, (process, _))| (entrant, process));
    let began = Instant::now();
    // A load generator counts its time from when it has started up.
    thread::sleep(TURN / 5);
    all().try_for_each(|(entrant, process)| entrant.signal(process, Signal::SIGSTOP))?;
    for (entrant, process) in all().cycle().take_while(|_| began.elapsed().as_secs() < seconds.into()) {
        entrant.signal(process, Signal::SIGCONT)?;
        thread::sleep(TURN);
        entrant.signal(process, Signal::SIGSTOP)?;
    }
    all().try_for_each(|(entrant, process)| entrant.signal(process, Signal::SIGCONT))?;
    let answered = |(process, _): &mut (Process, _)| load.answered(&process.wait()?);
    let requests = loads.iter_mut().map(answered).collect::<Result<Vec<_>>>()?;

    // Exporting the last spans is part of the cost.
    let spans = || entrants.iter().flat_map(|entrant| &entrant.receiver).map(Receiver::spans).sum::<u64>();
    let mut seen = 0;
    while mem::replace(&mut seen, spans()) != seen {
        thread::sleep(EXPORT_DELAY * 3 / 2);
    }
    for ((entrant, (_, before)), requests) in entrants.iter_mut().zip(loads).zip(requests) {
        let received = entrant.receiver.as_ref().map(Receiver::take);
        if !counts {
            continue;
        }
        entrant.micros.push((procfs::cpu(&entrant.family)? - before).as_secs_f64() * 1e6 / requests as f64);
        entrant.requests += requests;
        if let Some(Received { spans, shapes }) = received {
            entrant.received = Received { spans: entrant.received.spans + spans, shapes };
        }
    }
    Ok(())
}

/// Measures `rounds` rounds. A new process first has one to warm up.
fn compete(mut entrants: Vec<&mut Entrant>, load: Load, path: &str, rounds: usize) -> Result<()> {
    for number in 0..rounds {
        if number % ROUNDS_A_PROCESS == 0 {
            entrants.iter_mut().filter(|_| number > 0).try_for_each(|entrant| entrant.restart())?;
            round(&mut entrants, load, path, false)?;
        }
        entrants.rotate_left(1);
        round(&mut entrants, load, path, true)?;
    }
    Ok(())
}

/// The median over the rounds of what `figure` makes of the two times in each.
fn paired(one: &Entrant, other: &Entrant, figure: fn(f64, f64) -> f64) -> f64 {
    median(&one.micros.iter().zip(&other.micros).map(|(one, other)| figure(*one, *other)).collect::<Vec<_>>())
}

/// The cells for what ours adds to the bare server, as a share of what the peer adds.
fn added(ours: &Entrant, peer: &Entrant, bare: &Entrant, most: f64) -> String {
    let over_bare = |entrant| paired(entrant, bare, |entrant, bare| entrant / bare - 1.0);
    ratio(over_bare(ours), over_bare(peer), most)
}

fn method(rounds: usize) -> String {
    format!(
        "Microseconds of server CPU a request, supervisor included: the median of {rounds} rounds, ± half \
         the interquartile range. In a round each server has a second, in turns of {TURN:?}. Servers are \
         compared within each round, and the median is taken of that."
    )
}

pub fn untraced(options: &Options) -> Result<()> {
    let rounds = options.rounds(12);
    table("CPU, telemetry off", &method(rounds), "load | `run` | bare axum | ratio | target");
    for (name, load, most) in [("HTTP/1.1, wrk", Load::Wrk, 1.03), ("HTTP/2, h2load", Load::H2load, 1.10)] {
        if name.contains(&options.only) && installed(load.program()) {
            let entrant = |stack| Entrant::new(server(stack), None);
            let (mut ours, mut bare) = (entrant(stack::RUN)?, entrant(stack::BARE)?);
            compete(vec![&mut ours, &mut bare], load, "/hello", rounds)?;
            let result = ratio(paired(&ours, &bare, |ours, bare| ours / bare), 1.0, most);
            row!("{name} | {} | {} | {result}", spread(&ours.micros), spread(&bare.micros));
        }
    }
    if "layer".contains(&options.only) && installed(Load::Wrk.program()) {
        layers(rounds)?;
    }
    Ok(())
}

pub fn streams(options: &Options) -> Result<()> {
    let rounds = options.rounds(6);
    let columns = "response | `run` | the layer alone | bare axum | layer's ratio | `run`'s ratio | target";
    table("CPU, streamed responses", &method(rounds), columns);
    for (protocol, load) in [("HTTP/1.1", Load::Wrk), ("HTTP/2", Load::H2load)] {
        for (chunks, path) in [("256 × 64 B", "/stream/256/64"), ("16 × 64 KiB", "/stream/16/65536")] {
            let name = format!("{protocol}, {chunks}");
            if !name.contains(&options.only) || !installed(load.program()) {
                continue;
            }
            let entrant = |stack| Entrant::new(server(stack), None);
            let (mut ours, mut layer, mut bare) =
                (entrant(stack::RUN)?, entrant(stack::LAYER)?, entrant(stack::BARE)?);
            compete(vec![&mut ours, &mut layer, &mut bare], load, path, rounds)?;
            let times = [&ours, &layer, &bare].map(|entrant| spread(&entrant.micros)).join(" | ");
            let over_bare = |entrant| paired(entrant, &bare, |entrant, bare| entrant / bare);
            row!("{name} | {times} | {:.2} | {}", over_bare(&layer), ratio(over_bare(&ours), 1.0, 1.03));
        }
    }
    Ok(())
}

fn layers(rounds: usize) -> Result<()> {
    let columns = "peer | lastwords' layer | the peer's | bare axum | ratio | target";
    table("CPU, a layer under `axum::serve`", "The ratio is of what each adds. HTTP/1.1, wrk.", columns);
    let entrant = |stack| Entrant::new(server(stack), None);
    let (mut ours, mut bare) = (entrant(stack::LAYER)?, entrant(stack::BARE)?);
    let (mut tower, mut tower_http) = (entrant(stack::TOWER)?, entrant(stack::TOWER_HTTP)?);
    compete(vec![&mut ours, &mut bare, &mut tower, &mut tower_http], Load::Wrk, "/hello", rounds)?;
    for (name, peer) in [(stack::TOWER, &tower), (stack::TOWER_HTTP, &tower_http)] {
        let times = [&ours, peer, &bare].map(|entrant| spread(&entrant.micros)).join(" | ");
        row!("{name} | {times} | {}", added(&ours, peer, &bare, 0.5));
    }
    Ok(())
}

pub fn traced(options: &Options) -> Result<()> {
    if !installed(Load::Wrk.program()) {
        return Ok(());
    }
    let rounds = options.rounds(9);
    table(
        "CPU, traced and exported",
        &format!("{} The ratio is of what each adds to bare axum. HTTP/1.1, wrk.", method(rounds)),
        "spans | lastwords | usual stack | bare axum | ours arrived | theirs arrived | ratio | target",
    );
    let mut recorder = Vec::new();
    for (name, path, spans, share, most) in [
        ("1 span, all sampled", "/hello", 1.0, 1.0, 0.5),
        ("1 span, 1% sampled", "/hello", 1.0, 0.01, 0.5),
        ("10 spans, all sampled", "/ten", 10.0, 1.0, 0.75),
        ("10 spans, 1% sampled", "/ten", 10.0, 0.01, 0.75),
    ] {
        if !name.contains(&options.only) {
            continue;
        }
        let entrant = |stack, change: Option<(&str, &str)>| {
            let receiver = Receiver::start()?;
            let mut command = receiver.server(stack);
            command
                .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
                .env("OTEL_TRACES_SAMPLER_ARG", f64::to_string(&share))
                .env("OTEL_BSP_SCHEDULE_DELAY", EXPORT_DELAY.as_millis().to_string())
                .env("OTEL_BSP_MAX_QUEUE_SIZE", QUEUE)
                .env("OTEL_METRICS_EXPORTER", "none");
            command.envs(change);
            Entrant::new(command, Some(receiver))
        };
        let variant = |wanted: bool, change| wanted.then(|| entrant(stack::TRACED, Some(change))).transpose();
        let mut bare = Entrant::new(server(stack::BARE), None)?;
        let (mut ours, mut usual) = (entrant(stack::TRACED, None)?, entrant(stack::USUAL, None)?);
        let mut metered = variant(share == 1.0 && spans == 1.0, ("OTEL_METRICS_EXPORTER", "otlp"))?;
        let mut unrecorded = variant(share == 1.0, ("LASTWORDS_RECORDER_SIZE", "0"))?;
        let all = [&mut bare, &mut usual, &mut ours].into_iter().chain(&mut unrecorded).chain(&mut metered);
        compete(all.collect(), Load::Wrk, path, rounds)?;

        let (our_shapes, their_shapes) = (&ours.received.shapes, &usual.received.shapes);
        ensure!(our_shapes == their_shapes, "we export {our_shapes:?}, and they export {their_shapes:?}");
        let print = |suffix, ours: &Entrant| -> Result<()> {
            let times = [ours, &usual, &bare].map(|entrant| spread(&entrant.micros)).join(" | ");
            let arrived = [ours.arrived(spans, share)?, usual.arrived(spans, share)?].join(" | ");
            let result = added(ours, &usual, &bare, most);
            row!("{name}{suffix} | {times} | {arrived} | {result}");
            Ok(())
        };
        print("", &ours)?;
        metered.iter().try_for_each(|metered| print(", our metrics on", metered))?;
        recorder.extend(unrecorded.map(|off| {
            let cost = paired(&ours, &off, |on, off| on - off) * 1000.0 / spans;
            format!("{name} | {} | {} | {cost:.0}", spread(&ours.micros), spread(&off.micros))
        }));
    }
    table("The recorder", "From the same rounds.", "spans | on, µs | `recorder_size = 0`, µs | ns a span");
    recorder.iter().for_each(|cells| row!("{cells}"));
    Ok(())
}
