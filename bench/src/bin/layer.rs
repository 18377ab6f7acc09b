//! Criterion's timings of the layers. It takes criterion's arguments:
//! `layer --bench --profile-time 5 ready-empty-1t-1/lastwords`.

use std::{
    sync::{Barrier, mpsc},
    thread,
    time::{Duration, Instant},
};

use criterion::{BenchmarkGroup, Criterion, SamplingMode, measurement::WallTime};
use lastwords_bench::{
    cases::Case,
    contenders::{self, Contender, Visitor},
    ring::{Handler, Ring},
};
use tokio::runtime::Runtime;

struct Timing<'a> {
    group: BenchmarkGroup<'a, WallTime>,
    case: Case,
    runtime: &'a Runtime,
}

impl Visitor for Timing<'_> {
    /// The threads and their rings outlive a sample, so each sample sees the steady state.
    fn visit(&mut self, name: &str, service: impl Contender) {
        let (case, runtime) = (self.case, self.runtime);
        let start = &Barrier::new(case.threads);
        thread::scope(|scope| {
            let spawn = |_| {
                let ((order, orders), (report, reports)) = (mpsc::channel(), mpsc::channel());
                let service = service.clone();
                scope.spawn(move || {
                    let _context = runtime.enter();
                    let mut ring = None;
                    for count in orders {
                        let ring = ring.get_or_insert_with(|| {
                            let mut ring = Ring::new(service.clone(), case);
                            ring.turn(2 * case.in_flight as u64);
                            ring
                        });
                        start.wait();
                        let began = Instant::now();
                        ring.turn(count);
                        report.send(began.elapsed()).expect("criterion waits for this");
                    }
                });
                (order, reports)
            };
            let threads: Vec<_> = (0..case.threads).map(spawn).collect();
            let sample = |count| {
                threads.iter().for_each(|(order, _)| order.send(count).expect("the thread is running"));
                let times = threads.iter().map(|(_, reports)| reports.recv().expect("the thread is running"));
                times.sum::<Duration>() / case.threads as u32
            };
            self.group.bench_function(name, |bencher| {
                // The first sample fills the rings, and criterion must not plan its samples by that one.
                sample(0);
                bencher.iter_custom(sample);
            });
        });
    }
}

fn main() {
    let runtime = &contenders::runtime();
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(50))
        .measurement_time(Duration::from_millis(150))
        .sample_size(20)
        .nresamples(2_000)
        .without_plots()
        .configure_from_args();
    for case in Case::all() {
        let mut group = criterion.benchmark_group(case.name());
        group.sampling_mode(SamplingMode::Flat);
        contenders::each(Handler { suspends: case.suspends }, &mut Timing { group, case, runtime });
    }
}
