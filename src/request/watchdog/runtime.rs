//! Whether a worker's runtime still runs tasks, and what is done to keep it doing so.

use std::{sync::Arc, time::Duration};

use tokio::{runtime::Handle, task::JoinHandle};

use super::Round;
use crate::{
    request::{
        blocking::{self, RouteSet},
        group::RequestGroup,
    },
    util::clock::{MILLISECOND, NEVER, Nanos, SECOND},
};

/// A runtime whose threads stand still this long gets its reserve.
const RESERVE_AFTER: Nanos = 200 * MILLISECOND;
/// The reserve is taken out of service again when it has not been needed for this long.
const CALM: Nanos = SECOND;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Health {
    /// Some thread has work.
    pub(super) busy: bool,
    /// For how long it has not run a task that was spawned to see it do so.
    pub(super) silent_for: Nanos,
    /// For how long all of its threads but the reserve have stood still.
    pub(super) on_reserve_for: Nanos,
    /// The routes whose polls go through `block_in_place`.
    pub(super) handed_over: RouteSet,
}

#[derive(Debug, Default)]
pub(super) struct RuntimeMonitor {
    /// That task, and when it was spawned.
    probe: Option<(JoinHandle<()>, Nanos)>,
    /// For each thread that is not parked: tokio's figures for it, and since when they have not changed.
    threads: Vec<Option<((u64, Duration), Nanos)>>,
    reserve_was_parked: bool,
    /// When the reserve was released and when it was last needed, until it is parked again.
    reserve_in_use: Option<(Nanos, Nanos)>,
}

impl RuntimeMonitor {
    pub(super) fn check(&mut self, group: &Arc<RequestGroup>, runtime: &Handle, round: &Round) -> Health {
        let (now, reserve) = (round.now, group.blocking().reserve());
        let since = |time: Nanos| now.saturating_sub(time.max(round.awake_since));
        let parked = reserve.is_some_and(|reserve| reserve.is_parked());
        let newly_parked = !std::mem::replace(&mut self.reserve_was_parked, parked) && parked;
        let busy = self.look_at_threads(runtime, now) > usize::from(parked);

        // The probe is also the cure for tokio#4730: a task spawned from outside unparks a thread, which
        // takes over the sockets and timers that a blocked one, or the reserve, was driving.
        self.probe.take_if(|(task, _)| task.is_finished());
        if busy || newly_parked || round.sightings.holds_any_thread() {
            self.probe.get_or_insert_with(|| (runtime.spawn(async {}), now));
        }
        let silent_for = self.probe.as_ref().map_or(0, |(_, spawned_at)| since(*spawned_at));

        let (lost, usual_threads) =
            (round.sightings.lost_threads(group), self.threads.len().saturating_sub(1));
        if newly_parked {
            self.reserve_in_use = None;
        }
        let on_reserve_for = self
            .reserve_in_use
            .map_or(0, |(released_at, _)| since(self.still_since(usual_threads).max(released_at)));
        // A runtime that only has a long queue is silent too, and handing its polls over would lengthen that.
        let stopped_for = silent_for.min(since(self.still_since(usual_threads + usize::from(parked))));
        if reserve.is_some() && (lost >= usual_threads || stopped_for.max(on_reserve_for) >= RESERVE_AFTER) {
            self.reserve_in_use.get_or_insert((now, now)).1 = now;
        }

        // Before the reserve is released, so that it is not lost to the next poll that blocks.
        let every_route = lost > 0 || self.reserve_in_use.is_some();
        let handed_over = group.blocking().update(round.sightings.blocked_routes(group), every_route, now);
        blocking::add_active(handed_over);
        match (reserve, self.reserve_in_use) {
            (Some(reserve), Some((_, needed_at))) if now - needed_at < CALM => reserve.release(),
            (Some(reserve), _) => reserve.park(runtime),
            (None, _) => {}
        }
        Health { busy, silent_for, on_reserve_for, handed_over }
    }

    /// Returns how many threads are not parked.
    fn look_at_threads(&mut self, runtime: &Handle, now: Nanos) -> usize {
        let metrics = runtime.metrics();
        self.threads.resize(metrics.num_workers(), None);
        for (index, seen) in self.threads.iter_mut().enumerate() {
            // The count is odd while the thread is parked.
            let figures =
                (metrics.worker_park_unpark_count(index), metrics.worker_total_busy_duration(index));
            let since = seen.filter(|(before, _)| *before == figures).map_or(now, |(_, since)| since);
            *seen = figures.0.is_multiple_of(2).then_some((figures, since));
        }
        self.threads.iter().flatten().count()
    }

    /// Since when `count` threads have neither parked nor finished a batch of tasks.
    fn still_since(&self, count: usize) -> Nanos {
        let mut times: Vec<_> = self.threads.iter().flatten().map(|(_, since)| *since).collect();
        times.sort_unstable();
        count.checked_sub(1).and_then(|last| times.get(last)).copied().unwrap_or(NEVER)
    }
}
