//! wrk and h2load.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::{Command, Stdio},
    sync::LazyLock,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lastwords_bench::stack;
use nix::sys::signal::Signal;

use crate::{
    process::{Process, command, sibling, until},
    procfs,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// HTTP/1.1 on 64 connections.
    Wrk,
    /// HTTP/2 on 8 connections of 8 streams.
    H2load,
    /// HTTP/1.1 on 4 connections, for requests that take long.
    Few,
    /// HTTP/1.1 on one connection.
    One,
    /// HTTP/1.1 over TLS on 64 connections.
    Tls,
    /// HTTP/1.1 on 8 connections, each request with a body of 1 MiB.
    Upload,
}

static UPLOAD: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = sibling("upload.bin");
    fs::write(&path, vec![0; stack::LARGE_BODY]).expect("the build's folder can be written to");
    path
});

/// What a load generator counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub answered: u64,
    pub failed: u64,
}

impl Load {
    pub fn program(self) -> &'static str {
        match self {
            Self::Wrk | Self::Few | Self::One | Self::Tls => "wrk",
            Self::H2load | Self::Upload => "h2load",
        }
    }

    pub fn command(self, address: SocketAddr, path: &str, seconds: u32) -> Command {
        let mut command = command(self.program());
        let wrk = ["-t1", "--timeout", "30s", "-H", "User-Agent: wrk", "-d"];
        match self {
            Self::Wrk | Self::Tls => command.arg("-c64").args(wrk),
            Self::One => command.arg("-c1").args(wrk),
            Self::Few => command.arg("-c4").args(wrk),
            Self::H2load => command.args(["-t1", "-c8", "-m8", "-D"]),
            Self::Upload => command.arg("-d").arg(&*UPLOAD).args(["--h1", "-t1", "-c8", "-D"]),
        };
        let scheme = if self == Self::Tls { "https" } else { "http" };
        command.arg(seconds.to_string()).arg(format!("{scheme}://{address}{path}"));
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
            Self::Wrk | Self::Few | Self::One | Self::Tls => {
                numbers(" requests in ").first().map(|requests| {
                    let (broken, refused): (u64, u64) =
                        (numbers("Socket errors:").iter().sum(), numbers("Non-2xx").iter().sum());
                    Tally { answered: requests - refused, failed: broken + refused }
                })
            }
            Self::H2load | Self::Upload => match numbers("requests: ")[..] {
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
