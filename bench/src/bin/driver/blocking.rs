//! What blocked handlers cost the others, and what the defence against them costs a server that computes.

use std::{
    io::Read,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lastwords_bench::stack;

use crate::{
    Options, client,
    load::Load,
    process::{Server, output, server},
    report::{median, quantile, row, table, verdict},
};

const BLOCKED: usize = 200;
const STACKS: [&str; 2] = [stack::RUN, stack::BARE];

pub fn run(options: &Options) -> Result<()> {
    table(
        "Blocked threads",
        "Medians of the rounds, each with a new server on two threads.",
        "figure | run | axum::serve | target",
    );
    let [ours, theirs] = rounds(options.rounds(9), slowest_beside_blocked)?;
    row!(
        "the slowest other request while {BLOCKED} handlers block for {:?}, ms | {:.1} (worst {:.1}) | {:.0} | {}",
        stack::BLOCK,
        median(&ours),
        quantile(&ours, 1.0),
        median(&theirs),
        verdict("under 25", median(&ours) < 25.0)
    );
    let [ours, theirs] = rounds(options.rounds(3), computing_throughput)?.map(|side| median(&side));
    row!(
        "requests a second, saturated by {:?} of computing each | {ours:.1} | {theirs:.1} | {}",
        stack::COMPUTE,
        verdict("at least 0.95", ours >= 0.95 * theirs)
    );
    Ok(())
}

fn rounds(count: usize, measure: fn(&Server) -> Result<f64>) -> Result<[Vec<f64>; 2]> {
    let mut sides: [Vec<f64>; 2] = Default::default();
    for _ in 0..count {
        for (stack, side) in STACKS.iter().zip(&mut sides) {
            side.push(measure(&Server::start(&mut server(stack))?)?);
        }
    }
    Ok(sides)
}

/// For as long as the first of them blocks.
fn slowest_beside_blocked(server: &Server) -> Result<f64> {
    let address = server.address;
    let mut crowd = client::crowd(address, "/block", BLOCKED)?;
    let (began, mut slowest) = (Instant::now(), Duration::ZERO);
    while began.elapsed() < stack::BLOCK {
        let asked = Instant::now();
        client::get(address, "/hello")?;
        slowest = slowest.max(asked.elapsed());
        thread::sleep(Duration::from_millis(1));
    }
    crowd[0].read_exact(&mut [0])?;
    Ok(slowest.as_secs_f64() * 1e3)
}

fn computing_throughput(server: &Server) -> Result<f64> {
    const SECONDS: u32 = 4;
    let printed = output(&mut Load::Wrk.command(server.address, "/compute", SECONDS))?;
    Ok(Load::Wrk.tally(&printed)?.answered as f64 / f64::from(SECONDS))
}
