//! Which threads are inside a request's code, and for how long they have been.

use std::sync::atomic::Ordering;

use super::TICK;
use crate::{
    request::{
        threads,
        threads::{ThreadState, WATCHED},
    },
    sys::snapshot::{Snapshot, ThreadId},
    util::clock::{MILLISECOND, NEVER, Nanos},
};

/// Ticking stops when no thread has entered or left a request for this long.
const QUIET: Nanos = 200 * MILLISECOND;

#[derive(Debug)]
struct Sighting {
    lane: &'static ThreadState,
    steps: u64,
    since: Nanos,
}

impl Sighting {
    fn polling_for(&self, now: Nanos) -> Nanos {
        if self.steps % 2 == 1 { now.saturating_sub(self.since) } else { 0 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Threads {
    sightings: Vec<Sighting>,
    /// When any of them last moved.
    pub(super) moved_at: Nanos,
    /// When the next tick is, while there is traffic.
    tick_at: Nanos,
    /// This round is a tick, and a poll has outlasted the last one.
    pub(super) stalled: bool,
}

impl Threads {
    /// Looks at every lane, and returns when to look again.
    pub(super) fn look(&mut self, now: Nanos) -> Nanos {
        let added = threads::added_since(self.sightings.len());
        self.sightings.extend(added.into_iter().map(|lane| Sighting { lane, steps: 0, since: now }));
        for sighting in &mut self.sightings {
            let steps = sighting.lane.steps();
            if steps != sighting.steps {
                (sighting.steps, sighting.since, self.moved_at) = (steps, now, now);
            }
        }
        let busy = now.saturating_sub(self.moved_at) < QUIET;
        let ticked = now >= self.tick_at;
        self.stalled = ticked && busy && self.count_polling_for(now, TICK) > 0;
        if ticked {
            self.tick_at = now + TICK;
        }
        // Relaxed: see `threads::enter`. The tick after the flag is cleared is the last one.
        if WATCHED.swap(busy, Ordering::Relaxed) || busy { self.tick_at } else { NEVER }
    }

    /// How long lane `number` has been inside its current poll, as far as has been seen.
    pub(super) fn polling_for(&self, number: usize, now: Nanos) -> Nanos {
        let current =
            self.sightings.get(number - 1).filter(|sighting| sighting.lane.steps() == sighting.steps);
        current.map_or(0, |sighting| sighting.polling_for(now))
    }

    /// How many threads have been inside one poll for `time`.
    pub(super) fn count_polling_for(&self, now: Nanos, time: Nanos) -> usize {
        self.sightings.iter().filter(|sighting| sighting.polling_for(now) >= time).count()
    }

    /// Asks lane `number` for its stack, unless it has left the poll in which it was last seen.
    pub(super) fn ask(&self, number: usize) -> Option<Snapshot> {
        let sighting = self.sightings.get(number - 1)?;
        Snapshot::ask(sighting.lane.thread().filter(|_| sighting.lane.steps() == sighting.steps)?)
    }

    /// Every thread that may belong to a runtime.
    pub(super) fn all(&self) -> Vec<ThreadId> {
        let mut threads: Vec<_> =
            self.sightings.iter().filter_map(|sighting| sighting.lane.thread()).collect();
        let others: Vec<_> = ThreadId::of_runtimes().into_iter().filter(|id| !threads.contains(id)).collect();
        threads.extend(others);
        threads
    }
}
