//! A seeded chaos run, with a ledger of every request.
//!
//! ```sh
//! SOAK_SECONDS=600 SOAK_SEED=7 cargo test -p process-tests --test soak -- --nocapture
//! ```
//!
//! The seed fixes the order of the faults and of each client's requests, but not how they interleave.

use process_tests as support;
use process_tests::rig;

mod chaos;
mod ledger;
mod load;
mod procfs;

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use crate::{chaos::Chaos, ledger::Ledger, load::Load, rig::*, support::*};

const WORKERS: u64 = 2;
/// What the supervisor allows for each worker's index.
const MOST_PROCESSES: usize = 12 * WORKERS as usize;
const BETWEEN_FAULTS: Duration = Duration::from_millis(400);
/// What the supervisor may gain: idle connections to the collector, and the symbols for a dead worker's notes.
const SPARE_DESCRIPTORS: usize = 4;
const SPARE_KILOBYTES: u64 = 32_000;

#[test]
fn under_chaos_every_request_is_answered_or_dies_with_its_worker_and_has_its_trace() {
    let (length, seed) = (Duration::from_secs(knob("SOAK_SECONDS", 8)), knob("SOAK_SEED", 1));
    let (collector, ledger) = (Collector::start(), Ledger::default());
    let launch = fixture().exporting(&collector).env("OTEL_BSP_SCHEDULE_DELAY", 200);
    let launch = launch.env("OTEL_BSP_EXPORT_TIMEOUT", 2000).set("workers", WORKERS);
    let mut server =
        launch.set("service_timeout", 0.4).set("term_on_timeout", 10).set("stuck_timeout", 3).start();
    let supervisor = server.child.id();
    server.settled(WORKERS, &[]);
    let before = (descriptors(supervisor), kilobytes(supervisor));

    let load = |client: u64| Load::new(server.address(), &ledger, seed + 1000 * client);
    let (mut chaos, mut most_processes) = (Chaos::new(&server, &collector, &ledger, seed), 0);
    let mut memory = BTreeMap::new();
    under_load(
        &[
            &|going_on| load(1).kept_alive(going_on),
            &|going_on| load(2).kept_alive(going_on),
            &|going_on| load(3).fresh(going_on),
            &|going_on| load(4).http2(going_on),
            &|going_on| load(5).streams(going_on),
        ],
        || {
            let started = Instant::now();
            while started.elapsed() < length {
                chaos.inject();
                thread::sleep(BETWEEN_FAULTS);
                ledger.collect(&collector);
                memory.insert(started.elapsed().as_secs() / 60, kilobytes(supervisor));
                most_processes = most_processes.max(server.members().len());
            }
            collector.behave(Behaviour::Accept);
        },
    );

    // A reload skips whatever wait the storm has built up.
    let last = eventually("the workers to settle", || {
        let members = server.members();
        if members.iter().any(|(.., phase)| phase == "retiring") && members.len() == WORKERS as usize {
            server.signal(Signal::HUP);
        }
        thread::sleep(BETWEEN_FAULTS);
        let calm = |(_, pid, phase): &(u64, u32, String)| phase == "serving" && !ledger.was_killed(*pid);
        (members.len() == WORKERS as usize && members.iter().all(calm)).then_some(members)
    });
    let after = (descriptors(supervisor), kilobytes(supervisor));
    let injected = chaos.injected;
    assert!(server.stop().success());
    ledger.collect(&collector);

    println!("seed {seed}, {length:?}: {injected:?}\n{}", ledger.summary());
    println!(
        "at most {most_processes} workers; the supervisor's (descriptors, kB): {before:?}, then {after:?}"
    );
    println!("its kB in each minute: {:?}", memory.values());
    let faults = ledger.audit();
    assert!(
        faults.is_empty(),
        "{} faults, first:\n{}",
        faults.len(),
        faults[..faults.len().min(20)].join("\n")
    );
    assert!(most_processes <= MOST_PROCESSES);
    assert!(after.0 <= before.0 + SPARE_DESCRIPTORS && after.1 <= before.1 + SPARE_KILOBYTES);
    assert!(last.iter().all(|(_, pid, _)| !alive(*pid)));
    assert_eq!(server.times_logged(") started"), server.times_logged(") is gone ("));
}
