//! Servers that take turns under the same load, and their CPU time for a request.

use std::{
    mem,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    load::Load,
    process::{Process, Server},
    procfs,
    receiver::{Received, Receiver},
    report::{median, ratio, spread},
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
pub struct Entrant {
    command: Command,
    server: Server,
    family: Vec<Pid>,
    receiver: Option<Receiver>,
    micros: Vec<f64>,
    /// How many were answered in each round.
    requests: Vec<u64>,
    received: Received,
}

impl Entrant {
    pub fn of(command: Command) -> Result<Self> {
        Self::new(command, None)
    }

    /// A server on `stack` that exports `share` of its traces, and its metrics, to a receiver of its own.
    pub fn traced(stack: &str, share: f64, variables: &[(&str, &str)]) -> Result<Self> {
        let receiver = Receiver::start()?;
        let mut command = receiver.server(stack);
        command
            .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
            .env("OTEL_TRACES_SAMPLER_ARG", share.to_string())
            .env("OTEL_BSP_SCHEDULE_DELAY", EXPORT_DELAY.as_millis().to_string())
            .env("OTEL_BSP_MAX_QUEUE_SIZE", QUEUE)
            .envs(variables.iter().copied());
        Self::new(command, Some(receiver))
    }

    fn new(mut command: Command, receiver: Option<Receiver>) -> Result<Self> {
        let server = Server::start(&mut command)?;
        Ok(Self {
            command,
            server,
            family: Vec::new(),
            receiver,
            micros: Vec::new(),
            requests: Vec::new(),
            received: Received::default(),
        })
    }

    fn restart(&mut self) -> Result<()> {
        self.server = Server::start(&mut self.command)?;
        Ok(())
    }

    /// Stops or continues the server together with its load.
    fn signal(&self, load: &Process, signal: Signal) -> Result<()> {
        let signalled = self.family.iter().try_for_each(|pid| kill(*pid, signal));
        signalled.with_context(|| format!("a server's process has ended:\n{}", self.server.process.log()))?;
        load.signal(signal)
    }

    /// Fails unless both have exported spans of the same names, kinds and attribute names.
    pub fn ensure_same_spans(&self, other: &Self) -> Result<()> {
        let (ours, theirs) = (&self.received.shapes, &other.received.shapes);
        ensure!(ours == theirs, "we export {ours:?}, and they export {theirs:?}");
        Ok(())
    }

    /// The spans that arrived, as a share of those expected.
    pub fn arrived(&self, spans_a_request: f64, sampled: f64) -> Result<String> {
        let traces = self.requests.iter().sum::<u64>() as f64 * sampled;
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
    for entrant in &mut *entrants {
        // Not before, because further workers start after the first has answered.
        entrant.family = entrant.server.process.family()?;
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
        entrant.requests.push(requests);
        if let Some(Received { spans, shapes }) = received {
            entrant.received = Received { spans: entrant.received.spans + spans, shapes };
        }
    }
    Ok(())
}

/// Measures `rounds` rounds. A new process first has one to warm up.
pub fn compete(mut entrants: Vec<&mut Entrant>, load: Load, path: &str, rounds: usize) -> Result<()> {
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

/// A cell for the time of each.
pub fn times(entrants: &[&Entrant]) -> String {
    entrants.iter().map(|entrant| spread(&entrant.micros)).collect::<Vec<_>>().join(" | ")
}

/// The cells for the time of ours, as a share of the peer's.
pub fn share(ours: &Entrant, peer: &Entrant, most: f64) -> String {
    ratio(paired(ours, peer, |ours, peer| ours / peer), 1.0, most)
}

/// The median over the rounds of the requests that ours answered, as a share of the peer's in the same time.
pub fn speed(ours: &Entrant, peer: &Entrant) -> f64 {
    let shares = ours.requests.iter().zip(&peer.requests).map(|(ours, peer)| *ours as f64 / *peer as f64);
    median(&shares.collect::<Vec<_>>())
}

/// The median over the rounds of what `figure` makes of the two times in each.
pub fn paired(one: &Entrant, other: &Entrant, figure: fn(f64, f64) -> f64) -> f64 {
    median(&one.micros.iter().zip(&other.micros).map(|(one, other)| figure(*one, *other)).collect::<Vec<_>>())
}

/// The cells for what ours adds to the bare server, as a share of what the peer adds.
pub fn added(ours: &Entrant, peer: &Entrant, bare: &Entrant, most: f64) -> String {
    let over_bare = |entrant| paired(entrant, bare, |entrant, bare| entrant / bare - 1.0);
    ratio(over_bare(ours), over_bare(peer), most)
}

pub fn method(rounds: usize) -> String {
    format!(
        "Microseconds of server CPU a request, supervisor included: the median of {rounds} rounds, ± half \
         the interquartile range. In a round each server has a second, in turns of {TURN:?}. Servers are \
         compared within each round, and the median is taken of that."
    )
}
