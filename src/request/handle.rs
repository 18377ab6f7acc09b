//! A reference to a request that may outlive it.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::{
    entry::{Entry, Stage},
    table::Slot,
};
use crate::{
    request::group::RequestGroup,
    util::clock::{NEVER, Nanos},
};

/// Does nothing once its request is over, even if the slot has a new one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestHandle {
    slot: &'static Slot,
    generation: u64,
}

impl RequestHandle {
    /// For a slot that cannot be freed meanwhile.
    #[inline]
    pub(super) fn of(slot: &'static Slot) -> Self {
        Self { slot, generation: slot.generation.load(Ordering::Relaxed) }
    }

    /// The request whose code this thread is running.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        super::threads::current().map(Self::of)
    }

    pub(crate) fn with<T>(self, access: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.slot.with(|entry| {
            (Self::of(self.slot).generation == self.generation && entry.stage != Stage::Free)
                .then(|| access(entry))
        })
    }

    /// Like `with`, for a change that may move the deadline.
    pub(crate) fn change<T>(self, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let (result, due, worker) = self.with(|entry| {
            let result = change(entry);
            entry.replan();
            (result, entry.due, entry.worker().clone())
        })?;
        self.schedule(due, &worker);
        Some(result)
    }

    /// Says whether the request waits for its body.
    pub(crate) fn set_waiting(self, waiting: bool) {
        self.with(|entry| entry.budget.set_waiting(waiting, entry.worker().now()));
    }

    /// Has the request looked at by `due`.
    #[inline]
    pub(super) fn schedule(self, due: Nanos, worker: &Arc<RequestGroup>) {
        if !worker.follows_tokio_clock() {
            self.slot.chunk.look_by(due);
        } else {
            self.simulate(due, worker.clone());
        }
    }

    /// Stands in for the watchdog with a timer on tokio's clock, which a test can pause and move.
    #[cold]
    fn simulate(self, mut due: Nanos, worker: Arc<RequestGroup>) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        runtime.spawn(async move {
            while due != NEVER {
                tokio::time::sleep(Duration::from_nanos(due.saturating_sub(worker.now()))).await;
                let Some((waker, next)) = self.with(|entry| {
                    let waker = entry.ring(worker.now());
                    (waker, if entry.stage == Stage::Flying { entry.due } else { NEVER })
                }) else {
                    return;
                };
                waker.into_iter().for_each(std::task::Waker::wake);
                due = next;
            }
        });
    }
}
