//! What a server costs while it has nothing to do.

use std::{thread, time::Duration};

use anyhow::Result;
use lastwords_bench::stack;

use crate::{
    Options,
    process::Server,
    procfs,
    receiver::Receiver,
    report::{row, table, verdict},
};

pub fn run(options: &Options) -> Result<()> {
    let (settle, seconds) = options.size((6, 10), (1, 1));
    let receiver = Receiver::start()?;
    let ours = Server::start(&mut receiver.server(stack::TRACED))?;
    let usual = Server::start(&mut receiver.server(stack::USUAL))?;
    let processes = [
        ("worker", ours.worker()?),
        ("supervisor", ours.process.pid()),
        ("usual stack", usual.process.pid()),
    ];
    let count = |seconds| -> Result<Vec<_>> {
        thread::sleep(Duration::from_secs(seconds));
        processes
            .iter()
            .map(|(_, pid)| Ok((procfs::context_switches(*pid)?, procfs::cpu(&[*pid])?)))
            .collect()
    };
    let (before, after) = (count(settle)?, count(seconds)?);

    table(
        "Idle, telemetry on",
        &format!(
            "Over {seconds} s, from {settle} s after a request. A wake-up is a context switch of any thread."
        ),
        "process | wake-ups a second | CPU, µs a second | RSS, MB | PSS, MB | anonymous, MB | target",
    );
    for (((name, pid), before), after) in processes.into_iter().zip(before).zip(after) {
        let wake_ups = (after.0 - before.0) / seconds as f64;
        let cpu = (after.1 - before.1).as_micros() / u128::from(seconds);
        let megabytes = |kind| procfs::memory(&[pid], kind).map(|bytes| bytes / 1e6);
        let (rss, pss, anonymous) = (megabytes("Rss")?, megabytes("Pss")?, megabytes("Anonymous")?);
        let target = match name {
            "worker" => verdict("≤ 10 wake-ups", wake_ups <= 10.0),
            "supervisor" => verdict("RSS under 10 MB", rss < 10.0),
            _ => String::new(),
        };
        row!("{name} | {wake_ups:.1} | {cpu} | {rss:.1} | {pss:.1} | {anonymous:.1} | {target}");
    }
    Ok(())
}
