//! The server's CPU time for a request.

use std::{process::Command, thread, time::Duration};

use anyhow::{Result, ensure};
use lastwords_bench::stack;
use nix::unistd::Pid;

use crate::{
    Options,
    load::Load,
    process::{Server, installed, server},
    procfs,
    receiver::{Received, Receiver},
    report::{median, ratio, row, spread, table},
};

/// Both sides export this often, so that the end of a round's spans is soon there.
const EXPORT_DELAY: Duration = Duration::from_millis(100);
/// More spans than a round leaves queued, so that neither side saves time by dropping them.
const QUEUE: &str = "262144";

/// A server under one load, and what its rounds measured.
struct Entrant<'a> {
    server: Server,
    family: Vec<Pid>,
    load: Load,
    path: &'a str,
    receiver: Option<&'a Receiver>,
    micros: Vec<f64>,
    requests: u64,
    received: Received,
}

impl<'a> Entrant<'a> {
    fn new(command: &mut Command, load: Load, path: &'a str, receiver: Option<&'a Receiver>) -> Result<Self> {
        let server = Server::start(command)?;
        let family = server.process.family()?;
        let (micros, received) = Default::default();
        let mut entrant = Self { server, family, load, path, receiver, micros, requests: 0, received };
        // The request that showed the server to be up has a span too.
        entrant.exported();
        entrant.round()?;
        entrant.micros.clear();
        (entrant.requests, entrant.received) = Default::default();
        Ok(entrant)
    }

    fn round(&mut self) -> Result<()> {
        let before = procfs::cpu(&self.family)?;
        let requests = self.load.second(self.server.address, self.path)?;
        self.exported();
        self.micros.push((procfs::cpu(&self.family)? - before).as_secs_f64() * 1e6 / requests as f64);
        self.requests += requests;
        Ok(())
    }

    /// Waits until no more spans come, because exporting them is part of the cost.
    fn exported(&mut self) {
        let Some(receiver) = self.receiver else { return };
        let mut seen = None;
        while seen.replace(receiver.spans()) != Some(receiver.spans()) {
            thread::sleep(EXPORT_DELAY * 3 / 2);
        }
        let Received { spans, shapes } = receiver.take();
        self.received = Received { spans: self.received.spans + spans, shapes };
    }

    fn median(&self) -> f64 {
        median(&self.micros)
    }

    /// The spans that arrived, as a share of those expected.
    fn arrived(&self, spans_a_request: f64) -> String {
        let (spans, expected) = (self.received.spans, self.requests as f64 * spans_a_request);
        format!("{:.1}% of {expected:.0}", 100.0 * spans as f64 / expected)
    }
}

/// Gives each its turn in every round, forward and backward in turn, so that drift favours none.
fn interleave(mut entrants: Vec<&mut Entrant<'_>>, rounds: usize) -> Result<()> {
    for _ in 0..rounds {
        entrants.iter_mut().try_for_each(|entrant| entrant.round())?;
        entrants.reverse();
    }
    Ok(())
}

fn method(rounds: usize) -> String {
    format!(
        "Microseconds of server CPU a request, supervisor included: the median of {rounds} interleaved \
         rounds of a second, ± half the interquartile range."
    )
}

pub fn untraced(options: &Options) -> Result<()> {
    let rounds = options.rounds.unwrap_or(options.size(11, 1));
    table("CPU, telemetry off", &method(rounds), "load | `run` | bare axum | ratio | target");
    for (name, load, most) in [("HTTP/1.1, wrk", Load::Wrk, 1.03), ("HTTP/2, h2load", Load::H2load, 1.10)] {
        if name.contains(&options.only) && installed(load.program()) {
            let entrant = |stack| Entrant::new(&mut server(stack), load, "/hello", None);
            let (mut ours, mut bare) = (entrant(stack::RUN)?, entrant(stack::BARE)?);
            interleave(vec![&mut ours, &mut bare], rounds)?;
            let result = ratio(ours.median(), bare.median(), most);
            row!("{name} | {} | {} | {result}", spread(&ours.micros), spread(&bare.micros));
        }
    }
    Ok(())
}

pub fn traced(options: &Options) -> Result<()> {
    if !installed(Load::Wrk.program()) {
        return Ok(());
    }
    let rounds = options.rounds.unwrap_or(options.size(5, 1));
    let receiver = Receiver::start()?;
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
            let mut command = receiver.server(stack);
            command
                .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
                .env("OTEL_TRACES_SAMPLER_ARG", f64::to_string(&share))
                .env("OTEL_BSP_SCHEDULE_DELAY", EXPORT_DELAY.as_millis().to_string())
                .env("OTEL_BSP_MAX_QUEUE_SIZE", QUEUE)
                .env("OTEL_METRICS_EXPORTER", "none");
            Entrant::new(command.envs(change), Load::Wrk, path, Some(&receiver))
        };
        let variant = |wanted: bool, change| wanted.then(|| entrant(stack::TRACED, Some(change))).transpose();
        let mut bare = Entrant::new(&mut server(stack::BARE), Load::Wrk, path, None)?;
        let (mut ours, mut usual) = (entrant(stack::TRACED, None)?, entrant(stack::USUAL, None)?);
        let mut metered = variant(share == 1.0 && spans == 1.0, ("OTEL_METRICS_EXPORTER", "otlp"))?;
        let mut unrecorded = variant(share == 1.0, ("LASTWORDS_RECORDER_SIZE", "0"))?;
        let all = [&mut bare, &mut usual, &mut ours].into_iter().chain(&mut unrecorded).chain(&mut metered);
        interleave(all.collect(), rounds)?;

        let (our_shapes, their_shapes) = (&ours.received.shapes, &usual.received.shapes);
        ensure!(our_shapes == their_shapes, "we export {our_shapes:?}, and they export {their_shapes:?}");
        let print = |suffix, ours: &Entrant<'_>| {
            let times = [ours, &usual, &bare].map(|entrant| spread(&entrant.micros)).join(" | ");
            let arrived = [ours, &usual].map(|entrant| entrant.arrived(spans * share)).join(" | ");
            let result = ratio(ours.median() - bare.median(), usual.median() - bare.median(), most);
            row!("{name}{suffix} | {times} | {arrived} | {result}");
        };
        print("", &ours);
        metered.iter().for_each(|metered| print(", our metrics on", metered));
        recorder.extend(unrecorded.map(|off| {
            let cost = (ours.median() - off.median()) * 1000.0 / spans;
            format!("{name} | {} | {} | {cost:.0}", spread(&ours.micros), spread(&off.micros))
        }));
    }
    table("The recorder", "From the same rounds.", "spans | on, µs | `recorder_size = 0`, µs | ns a span");
    recorder.iter().for_each(|cells| row!("{cells}"));
    Ok(())
}
