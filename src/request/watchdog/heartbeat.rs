//! What the watchdog does regularly for each worker.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use super::{
    Round,
    runtime::{Health, RuntimeMonitor},
};
use crate::{
    lifecycle::Event,
    note::{Cause, Note, reporter, stack::Capture},
    recorder,
    request::{
        blocking::{MOST_BLOCKED, RouteSet},
        group::RequestGroup,
        table,
    },
    sys::{snapshot::ThreadId, threads},
    util::{
        clock::{self, MILLISECOND, Nanos, SECOND},
        log,
    },
};

/// How often the runtime is checked while it has work, and while it has none.
const BUSY_PERIOD: Nanos = 100 * MILLISECOND;
const IDLE_PERIOD: Nanos = 250 * MILLISECOND;
/// A runtime that is silent this long is not ready.
const UNRESPONSIVE_AFTER: Nanos = 400 * MILLISECOND;

#[derive(Debug)]
pub(super) struct Heartbeat {
    group: Weak<RequestGroup>,
    check_at: Nanos,
    beat_at: Nanos,
    monitor: RuntimeMonitor,
    health: Health,
    reported: Findings,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Findings {
    closed: bool,
    unresponsive: bool,
    /// The runtime has run no task for `stuck_timeout`, but for those that its reserve has.
    stuck: bool,
    /// Not even those.
    wedged: bool,
    too_many_blocked: bool,
}

impl Heartbeat {
    pub(super) fn new(group: Weak<RequestGroup>) -> Self {
        Self {
            group,
            check_at: 0,
            beat_at: 0,
            monitor: RuntimeMonitor::default(),
            health: Health::default(),
            reported: Findings::default(),
        }
    }

    pub(super) fn due(&self) -> Nanos {
        self.check_at
    }

    pub(super) fn handed_over(&self) -> RouteSet {
        self.health.handed_over
    }

    /// False once the group is gone.
    pub(super) fn check(&mut self, round: &Round) -> bool {
        let Some(group) = self.group.upgrade() else { return false };
        let (now, closed) = (round.now, group.lifecycle().is_closed());
        let is_due = now >= self.check_at || closed != self.reported.closed;
        if !is_due && !round.sightings.found_long_poll() {
            return true;
        }
        if let Some(runtime) = group.runtime().filter(|_| !group.follows_tokio_clock()) {
            self.health = self.monitor.check(&group, runtime, round);
        }
        let stuck_timeout = clock::limit(group.settings().stuck_timeout);
        self.report(&group, closed, stuck_timeout, round);
        if !is_due {
            return true;
        }

        if closed {
            group.leave_free_slots();
        }
        let beat_period = (stuck_timeout / 5).clamp(10 * MILLISECOND, SECOND);
        let period =
            if self.health.busy || !self.health.handed_over.is_empty() { BUSY_PERIOD } else { IDLE_PERIOD };
        // On a grid, so that one wake-up serves the workers of many layers.
        self.check_at = (now + 1).next_multiple_of(period.min(beat_period));
        if now >= self.beat_at {
            self.beat_at = (now + 1).next_multiple_of(beat_period);
            group.beat();
            recorder::set_clock();
            group.caps().log_left_out();
        }
        true
    }

    /// Acts on what has changed since the last check.
    fn report(&mut self, group: &Arc<RequestGroup>, closed: bool, stuck_timeout: Nanos, round: &Round) {
        let Health { silent_for, on_reserve_for, .. } = self.health;
        let stalled_for = silent_for.max(on_reserve_for);
        let stuck = stalled_for >= stuck_timeout
            && group.lifecycle().state().has_booted()
            && !is_explained(group, round);
        let found = Findings {
            closed,
            unresponsive: silent_for >= UNRESPONSIVE_AFTER,
            stuck,
            wedged: stuck && silent_for >= UNRESPONSIVE_AFTER.min(stuck_timeout),
            too_many_blocked: group.blocking().is_at_limit(),
        };
        let before = std::mem::replace(&mut self.reported, found);
        if (found.unresponsive, found.wedged) != (before.unresponsive, before.wedged) {
            group
                .lifecycle()
                .handle(Event::Runtime { unresponsive: found.unresponsive, wedged: found.wedged });
        }
        // Threads that abandoned requests hold have had their notes.
        let is_news = found.wedged || group.lifecycle().state().stuck_since().is_none();
        if found.stuck && !before.stuck && is_news {
            report_stuck(group.clone(), Duration::from_nanos(stalled_for));
        }
        if found.too_many_blocked
            && !before.too_many_blocked
            && group.lifecycle().state().stuck_since().is_none()
        {
            log::error(format!(
                "stuck: {MOST_BLOCKED} handlers block their threads, so further requests to their routes are refused"
            ));
            group.found_stuck();
        }
    }
}

/// Whether a request holds one of the runtime's threads, and is judged by its own deadline or only observed.
fn is_explained(group: &RequestGroup, round: &Round) -> bool {
    let mut explained = table::survey(|slot, entry| {
        let state = entry.state();
        let judged = entry.is_of(group) && !state.is_exempt() && !state.is_abandoned();
        slot.runner().filter(|runner| judged && round.sightings.is_on_runtime(*runner))
    });
    explained.next().is_some()
}

fn report_stuck(group: Arc<RequestGroup>, stalled_for: Duration) {
    let mut note = Note::new(Cause::Stuck, None, stalled_for);
    note.blocked = true;
    note.worker_index = group.index();
    group.set_loose_note(true);
    group.found_stuck();
    reporter::run(move |symbols| {
        let stacks = threads::of_runtimes().filter_map(ThreadId::peek).collect();
        Capture::Taken(stacks).write(&mut note, symbols, || group.is_pressed());
        if let Some(sink) = group.sink() {
            sink.note(&note);
        }
        group.publish(note, true, true);
        group.set_loose_note(false);
    });
}
