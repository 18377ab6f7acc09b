//! A worker's phase, the facts that decide its next one, and the ways to wait for either.

mod hold;
pub(crate) mod phase;
mod state;

use std::{
    sync::{
        Arc, Condvar,
        atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering},
    },
    time::Instant,
};

use tokio::sync::Notify;

use self::phase::{Phase, Reason};
pub(crate) use self::{
    hold::{Hold, Holder},
    state::{Event, LifecycleState},
};
use crate::util::sync::{self, Mutex};

/// The only owner of a worker's phase. No reader can make a change wait.
#[derive(Debug, Default)]
pub(crate) struct Lifecycle {
    /// A place in [`Phase::ALL`]. It is written under the lock of `state`, and is outside it because
    /// every response reads it. SeqCst: either a [`Hold`] that is dropped sees that the drain has
    /// begun, or the drain sees the lowered count.
    phase: AtomicU8,
    state: Mutex<Versioned>,
    /// Wakes threads on every change.
    changed: Condvar,
    /// For each phase, wakes the tasks that wait for it.
    entered: [Notify; Phase::ALL.len()],
    /// For each [`Holder`], how many there are.
    holds: [AtomicUsize; 2],
    /// The application has dropped its last handle to the worker. SeqCst, as for the phase.
    closed: AtomicBool,
}

#[derive(Debug, Default)]
struct Versioned {
    state: LifecycleState,
    revision: u64,
}

impl Lifecycle {
    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        Phase::ALL[usize::from(self.phase.load(Ordering::SeqCst))]
    }

    #[inline]
    pub(crate) fn is_draining(&self) -> bool {
        self.phase() >= Phase::Draining
    }

    pub(crate) fn state(&self) -> LifecycleState {
        self.state.lock().state.clone()
    }

    pub(crate) fn handle(&self, event: Event) {
        let mut current = self.state.lock();
        let before = self.phase();
        let after = current.state.handle(before, event, Instant::now());
        self.phase.store(after as u8, Ordering::SeqCst);
        current.revision += 1;
        drop(current);

        self.changed.notify_all();
        for entered in &self.entered[before as usize + 1..=after as usize] {
            entered.notify_waiters();
        }
    }

    /// Wakes the threads in [`wait_for_change`](Self::wait_for_change), for a change to something that
    /// they read beside the state.
    pub(crate) fn notify(&self) {
        self.state.lock().revision += 1;
        self.changed.notify_all();
    }

    /// Goes up with every change. Read it before the things whose change is to be waited for.
    pub(crate) fn revision(&self) -> u64 {
        self.state.lock().revision
    }

    pub(crate) fn wait_for_change(&self, revision: u64, deadline: Option<Instant>) {
        let mut current = self.state.lock();
        while current.revision == revision && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            current = sync::wait(&self.changed, current, deadline);
        }
    }

    /// Blocks until the time that `until` gives, which is asked again after every change. `None` means
    /// that no time is known yet.
    pub(crate) fn wait_until(&self, mut until: impl FnMut(&LifecycleState) -> Option<Instant>) {
        loop {
            let revision = self.revision();
            match until(&self.state()) {
                Some(deadline) if deadline <= Instant::now() => return,
                deadline => self.wait_for_change(revision, deadline),
            }
        }
    }

    /// Blocks until the worker is in `phase` or past it. False if the worker is dropped while it serves.
    pub(crate) fn wait_for(&self, phase: Phase) -> bool {
        self.wait_until(|_| (self.phase() >= phase || self.is_abandoned()).then(Instant::now));
        self.phase() >= phase
    }

    /// Like [`wait_for`](Self::wait_for), for a task. No earlier phase wakes it.
    pub(crate) async fn reaches(&self, phase: Phase) -> bool {
        let entered = self.entered[phase as usize].notified();
        if self.phase() < phase && !self.is_abandoned() {
            entered.await;
        }
        self.phase() >= phase
    }

    /// Resolves with the reason once the worker is in `phase`, which is retiring or later, or past it.
    pub(crate) fn reached(self: &Arc<Self>, phase: Phase) -> impl Future<Output = Reason> + Send + use<> {
        let lifecycle = self.clone();
        async move {
            if !lifecycle.reaches(phase).await {
                std::future::pending::<()>().await;
            }
            lifecycle.state().reason().unwrap_or(Reason::Application)
        }
    }

    /// Says that the application has dropped the worker. One that has retired still goes through its exit.
    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.notify();
        if self.is_abandoned() {
            self.entered.iter().for_each(Notify::notify_waiters);
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    fn is_abandoned(&self) -> bool {
        self.is_closed() && self.phase() < Phase::Retiring
    }
}
