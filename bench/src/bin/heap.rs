//! Counts what each layer allocates, and prints it as JSON.

use std::alloc::System;

use lastwords_bench::{
    cases::Case,
    contenders::{self, Contender, Visitor},
    ring::{Handler, Ring},
};
use serde_json::{Value, json};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const REQUESTS: u64 = 100_000;

struct Counting {
    case: Case,
    figures: Value,
}

impl Visitor for Counting {
    fn visit(&mut self, name: &str, service: impl Contender) {
        let future = future_size(&service);
        let mut ring = Ring::new(service, self.case);
        let mut region = Region::new(HEAP);
        ring.turn(self.case.in_flight as u64);
        let filled = region.change_and_reset();
        ring.turn(REQUESTS);
        let steady = region.change();
        let held = filled.bytes_allocated as f64 - filled.bytes_deallocated as f64;
        self.figures[name] = json!({
            "allocations": (steady.allocations + steady.reallocations) as f64 / REQUESTS as f64,
            "future": future,
            "heap": held / self.case.in_flight as f64,
        });
    }
}

fn future_size<S: Contender>(_: &S) -> usize {
    size_of::<S::Future>()
}

fn main() {
    let runtime = contenders::runtime();
    let _context = runtime.enter();
    let mut all = json!({});
    // The large case is first, because a table that has already grown would look free.
    for (name, suspends, in_flight) in [("suspends", true, 100_000), ("ready", false, 1)] {
        let case = Case { suspends, in_flight, realistic: true, threads: 1 };
        let mut counting = Counting { case, figures: json!({}) };
        contenders::each(Handler { suspends }, &mut counting);
        all[name] = counting.figures;
    }
    println!("{all}");
}
