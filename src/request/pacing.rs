//! Samples of everything in flight, at the pace at which the runtime takes them. Thousands of wake-ups at
//! once would put other requests, and the watchdog's probe, at the back of a long queue.

use std::{sync::mpsc, time::Instant};

use super::{RequestHandle, group::RequestGroup, sampling, table};

/// The most wake-ups that wait in the runtime's queue.
const BATCH: usize = 128;

impl RequestGroup {
    /// Makes everything in flight record its stack, whatever the caps say, or as many as can by `deadline`. Blocks meanwhile.
    pub(crate) fn sample_until(&self, deadline: Instant) {
        let stale = table::survey(|slot, entry| {
            let is_running = slot.runner().is_some();
            let wanted =
                entry.is_of(self) && entry.state().is_open() && (is_running || sampling::is_stale(entry));
            let sampled_at = entry.samples().map_or(0, |samples| samples.taken_at());
            wanted.then(|| (!is_running, sampled_at, RequestHandle::of(slot)))
        });
        let mut stale: Vec<_> = stale.collect();
        // Those that hold a thread are first, and are not paced, because the runtime may have no thread left.
        stale.sort_unstable_by_key(|(is_waiting, sampled_at, _)| (*is_waiting, *sampled_at));
        for (number, (is_waiting, _, handle)) in (1usize..).zip(stale) {
            if let Some(Some(waker)) = handle.with(sampling::ask) {
                waker.wake();
            }
            if is_waiting && number.is_multiple_of(BATCH) && !self.catches_up(deadline) {
                return;
            }
        }
    }

    /// Waits until the runtime has reached the end of its queue.
    fn catches_up(&self, deadline: Instant) -> bool {
        let Some(runtime) = self.runtime() else { return true };
        let (sender, reached) = mpsc::channel();
        runtime.spawn(async move { sender.send(()) });
        deadline.checked_duration_since(Instant::now()).is_some_and(|left| reached.recv_timeout(left).is_ok())
    }
}
