//! The regular check that a worker's runtime still runs tasks.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use super::Round;
use crate::{
    note::{Cause, Note, stack::Capture},
    recorder,
    request::{entry::Stage, group::RequestGroup, reporter, table},
    sys::snapshot::Snapshot,
    util::{
        clock,
        clock::{MILLISECOND, NEVER, Nanos, SECOND},
    },
};

#[derive(Debug)]
pub(super) struct Heartbeat {
    worker: Weak<RequestGroup>,
    due: Nanos,
    /// A task that was spawned as a probe, and when.
    probe: Option<(tokio::task::JoinHandle<()>, Nanos)>,
}

impl Heartbeat {
    pub(super) fn new(worker: Weak<RequestGroup>) -> Self {
        Self { worker, due: 0, probe: None }
    }

    /// Returns when it is next due, or `None` once the worker is gone.
    pub(super) fn take(&mut self, round: &Round) -> Option<Nanos> {
        if round.now < self.due && !round.threads.stalled {
            return Some(self.due);
        }
        let worker = self.worker.upgrade()?;
        // The probe is also the cure for tokio#4730: a task spawned from outside unparks a thread,
        // which takes over the sockets and timers that the blocked one was driving.
        self.probe.take_if(|(task, _)| task.is_finished());
        if let Some(runtime) = worker.runtime().filter(|_| !worker.follows_tokio_clock()) {
            self.probe.get_or_insert_with(|| (runtime.spawn(async {}), round.now));
        }
        if round.now >= self.due {
            let stuck_timeout = clock::limit(worker.settings().stuck_timeout);
            // On a grid, so that one wake-up serves the workers of many layers.
            let period = (stuck_timeout / 5).clamp(10 * MILLISECOND, SECOND);
            self.due = (round.now + 1).next_multiple_of(period);
            self.beat(&worker, stuck_timeout, round);
        }
        // The last reference would drop the application's hooks.
        if Arc::strong_count(&worker) == 1 {
            reporter::run(move |_| drop(worker));
        }
        Some(self.due)
    }

    fn beat(&self, worker: &Arc<RequestGroup>, stuck_timeout: Nanos, round: &Round) {
        let since = self.probe.as_ref().map_or(round.now, |(_, since)| round.awake_since.max(*since));
        let silent_for = round.now.saturating_sub(since);
        // A thread that a request blocks is judged by that request's deadline.
        let awaited = |slot: &table::Slot, entry: &crate::request::entry::Entry| {
            slot.lane().is_some()
                && entry.budget.granted != NEVER
                && !matches!(entry.stage, Stage::Abandoned(_))
        };
        let wedged = silent_for >= stuck_timeout && table::count(worker, awaited) == 0;
        let silent_for = Duration::from_nanos(silent_for);
        let news =
            wedged && !worker.lifecycle().state().is_wedged() && worker.lifecycle().state().has_booted();
        if news {
            report_wedge(worker.clone(), silent_for, round);
        }
        let unresponsive = silent_for >= Duration::from_secs(1);
        worker.lifecycle().handle(crate::lifecycle::Event::Runtime {
            unresponsive,
            wedged: wedged && worker.lifecycle().state().has_booted(),
        });
        worker.beat();
        recorder::set_clock();
        if worker.caps().has_left_out() {
            let worker = worker.clone();
            reporter::run(move |_| worker.caps().log_left_out());
        }
    }
}

fn report_wedge(worker: Arc<RequestGroup>, silent_for: Duration, round: &Round) {
    let capture = Capture::Asked(round.threads.all().into_iter().filter_map(Snapshot::ask).collect());
    let mut note = Note::new(Cause::Stuck, None, silent_for);
    note.blocked = true;
    note.worker_index = worker.index();
    reporter::run(move |symbols| {
        capture.write(&mut note, symbols, || reporter::is_pressed(&worker));
        worker.sink().into_iter().for_each(|sink| sink.note(&note));
        reporter::publish(&worker, note, true, true);
        worker.found_stuck();
    });
}
