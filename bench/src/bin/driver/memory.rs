//! Allocations, and memory for a request in flight.

use std::{thread, time::Duration};

use anyhow::Result;
use lastwords_bench::{
    contenders::{BARE, OURS, PEERS},
    stack,
};
use serde_json::Value;

use crate::{
    Options, client,
    process::{Server, command, output, server, sibling},
    procfs,
    report::{ratio, row, table, verdict},
};

/// Long enough for a worker to let go of its debug information.
const SYMBOLS_UNUSED: Duration = Duration::from_secs(3);

pub fn run(options: &Options) -> Result<()> {
    heap()?;
    resident(options.size(10_000, 1_000))?;
    symbols()
}

fn symbols() -> Result<()> {
    let server = Server::start(server(stack::RUN).env(stack::BUDGET_MS, "500"))?;
    let anonymous = || Ok::<_, anyhow::Error>(procfs::memory(&[server.worker()?], "Anonymous")? / 1e6);
    let before = anonymous()?;
    let _hanging = client::crowd(server.address, "/hang", 1)?;
    server.process.logged("routes.rs:")?;
    let after_note = anonymous()? - before;
    thread::sleep(SYMBOLS_UNUSED);
    table(
        "Memory of symbols",
        "Growth of a worker's anonymous memory, in MB.",
        &format!("when its first note is logged | {SYMBOLS_UNUSED:?} later | target"),
    );
    let later = anonymous()? - before;
    row!("{after_note:.1} | {later:.1} | {}", verdict("10 kept", later <= 10.0));
    Ok(())
}

fn heap() -> Result<()> {
    let all: Value = serde_json::from_str(&output(&mut command(sibling("heap")))?)?;
    let added = |handler: &str, figure: &str| {
        let of = |contender: &str| all[handler][contender][figure].as_f64().unwrap_or(f64::NAN);
        [OURS, PEERS[0], PEERS[1], PEERS[2]].map(|contender| of(contender) - of(BARE))
    };
    let cells = |figures: [f64; 4], digits: usize| figures.map(|it| format!("{it:.digits$}")).join(" | ");

    table(
        "Memory of the layer alone",
        "Added to the bare service's, by a counting allocator. Bytes are with 100,000 requests in flight.",
        &format!("a request | {OURS} | {} | ratio to tower | target", PEERS.join(" | ")),
    );
    for handler in ["ready", "suspends"] {
        let counts = added(handler, "allocations");
        // The counter also sees the odd allocation of a background thread.
        row!("allocations, {handler} | {} | | {}", cells(counts, 3), verdict("none", counts[0] < 0.0005));
    }
    let (future, heap) = (added("suspends", "future"), added("suspends", "heap"));
    let both = std::array::from_fn(|index| future[index] + heap[index]);
    row!("bytes in the future | {} | |", cells(future, 0));
    row!("bytes on the heap | {} | |", cells(heap, 0));
    row!("bytes in all | {} | {}", cells(both, 0), ratio(both[0], both[1], 1.0));
    Ok(())
}

fn resident(count: usize) -> Result<()> {
    let growth = |stack| -> Result<f64> {
        let server = Server::start(server(stack).env(stack::BUDGET_MS, "60000"))?;
        let family = server.process.family()?;
        let before = procfs::memory(&family, "Rss")?;
        let _crowd = client::crowd(server.address, "/hang", count)?;
        client::starts(server.address, count)?;
        Ok((procfs::memory(&family, "Rss")? - before) / count as f64)
    };
    let (bare, tower) = (growth(stack::BARE)?, growth(stack::TOWER)?);
    table(
        "Memory of a server",
        &format!("Growth of RSS in bytes a request, with {count} HTTP/1.1 connections that each hold one."),
        "stack | lastwords | bare axum | tower | ratio to tower | target",
    );
    for (name, stack) in [("the layer under `axum::serve`", stack::LAYER), ("`run`", stack::RUN)] {
        let ours = growth(stack)?;
        row!("{name} | {ours:.0} | {bare:.0} | {tower:.0} | {}", ratio(ours, tower, 1.0));
    }
    Ok(())
}
