//! wrk and h2load.

use std::{
    net::SocketAddr,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::{
    process::{Process, command, until},
    procfs,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// HTTP/1.1 on 64 connections.
    Wrk,
    /// HTTP/2 on 8 connections of 8 streams.
    H2load,
}

/// What a load generator counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub answered: u64,
    pub failed: u64,
}

impl Load {
    pub fn program(self) -> &'static str {
        match self {
            Self::Wrk => "wrk",
            Self::H2load => "h2load",
        }
    }

    pub fn command(self, address: SocketAddr, path: &str, seconds: u32) -> Command {
        let mut command = command(self.program());
        match self {
            Self::Wrk => command.args(["-t1", "-c64", "--timeout", "30s", "-H", "User-Agent: wrk", "-d"]),
            Self::H2load => command.args(["-t1", "-c8", "-m8", "-D"]),
        };
        command.arg(seconds.to_string()).arg(format!("http://{address}{path}"));
        command
    }

    /// The number of requests of a run in which nothing may have failed.
    pub fn answered(self, printed: &str) -> Result<u64> {
        let tally = self.tally(printed)?;
        ensure!(tally.answered > 0 && tally.failed == 0, "requests failed:\n{printed}");
        Ok(tally.answered)
    }

    pub fn tally(self, printed: &str) -> Result<Tally> {
        let numbers = |label| numbers(printed, label);
        let tally = match self {
            Self::Wrk => numbers(" requests in ").first().map(|requests| {
                let (broken, refused): (u64, u64) =
                    (numbers("Socket errors:").iter().sum(), numbers("Non-2xx").iter().sum());
                Tally { answered: requests - refused, failed: broken + refused }
            }),
            Self::H2load => match numbers("requests: ")[..] {
                [_total, _started, _done, answered, failed, ..] => Some(Tally { answered, failed }),
                _ => None,
            },
        };
        tally.with_context(|| format!("cannot read what {} printed:\n{printed}", self.program()))
    }
}

/// Runs wrk for as long as `meanwhile` takes. Gives its count and its worst latency in milliseconds.
pub fn wrk_during(address: SocketAddr, meanwhile: impl FnOnce() -> Result<()>) -> Result<(Tally, f64)> {
    let mut wrk = Process::start(Load::Wrk.command(address, "/hello", 300).stdout(Stdio::piped()))?;
    until("wrk has connected", || Ok(procfs::descriptors(wrk.pid())? > 64))?;
    // wrk installs its handler for the signal after it has started to connect.
    thread::sleep(Duration::from_millis(100));
    meanwhile()?;
    wrk.signal(Signal::SIGINT)?;
    let printed = wrk.wait()?;
    let worst =
        printed.lines().find_map(|line| line.trim().strip_prefix("Latency")?.split_whitespace().nth(2));
    let millis = |(unit, scale): (&str, f64)| Some(worst?.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
    let worst = [("us", 1e-3), ("ms", 1.0), ("s", 1e3)].into_iter().find_map(millis);
    Ok((Load::Wrk.tally(&printed)?, worst.with_context(|| format!("no latency in:\n{printed}"))?))
}

/// The whole numbers on the first line that has `label`.
pub fn numbers(printed: &str, label: &str) -> Vec<u64> {
    let line = printed.lines().find(|line| line.contains(label)).unwrap_or_default();
    line.split([' ', ',']).filter_map(|word| word.parse().ok()).collect()
}
