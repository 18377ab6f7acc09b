//! The threads that run requests, as the watchdog sees them.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use super::table::{self, Slot};
use crate::{sys::snapshot::ThreadId, util::sync::Mutex};

/// Written by its own thread alone. Relaxed throughout: the watchdog takes what it reads as a hint,
/// and looks again a tick later.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct ThreadState {
    /// Its place among the lanes, from 1.
    number: u64,
    /// Goes up on entering and on leaving a request's code, so it is odd inside.
    steps: AtomicU64,
    /// `None` between one thread's end and another's taking the lane over.
    thread: Mutex<Option<ThreadId>>,
}

impl ThreadState {
    pub(crate) fn steps(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    pub(crate) fn thread(&self) -> Option<ThreadId> {
        *self.thread.lock()
    }

    #[inline]
    fn step(&self) {
        self.steps.store(self.steps.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }
}

static LANES: Mutex<Vec<&'static ThreadState>> = Mutex::new(Vec::new());
/// Whether the watchdog is looking at the lanes every tick.
pub(crate) static WATCHED: AtomicBool = AtomicBool::new(false);

struct Lease(Cell<Option<&'static ThreadState>>);

impl Drop for Lease {
    fn drop(&mut self) {
        LANE.set(None);
        self.0.get().into_iter().for_each(|lane| *lane.thread.lock() = None);
    }
}

thread_local! {
    static CURRENT: Cell<Option<&'static Slot>> = const { Cell::new(None) };
    // DetachedHandler from the lease, because a thread-local without a destructor is cheaper to read.
    static LANE: Cell<Option<&'static ThreadState>> = const { Cell::new(None) };
    static LEASE: Lease = const { Lease(Cell::new(None)) };
}

/// The lanes after the first `known`.
pub(crate) fn added_since(known: usize) -> Vec<&'static ThreadState> {
    LANES.lock()[known..].to_vec()
}

#[cold]
fn lease() -> &'static ThreadState {
    let mut lanes = LANES.lock();
    let lane = lanes.iter().copied().find(|lane| lane.thread().is_none()).unwrap_or_else(|| {
        let number = lanes.len() as u64 + 1;
        let lane =
            Box::leak(Box::new(ThreadState { number, steps: AtomicU64::new(0), thread: Mutex::new(None) }));
        lanes.push(lane);
        lane
    });
    *lane.thread.lock() = Some(ThreadId::current());
    let _ = LEASE.try_with(|lease| lease.0.set(Some(lane)));
    LANE.set(Some(lane));
    lane
}

#[inline]
pub(super) fn current() -> Option<&'static Slot> {
    CURRENT.get()
}

/// Marks this thread as running a request, until it is dropped.
pub(super) struct Running {
    lane: &'static ThreadState,
    slot: &'static Slot,
    /// Set when one request's code drops another's future.
    outer: Option<&'static Slot>,
}

#[inline]
pub(super) fn enter(slot: &'static Slot) -> Running {
    let lane = LANE.get().unwrap_or_else(lease);
    let outer = CURRENT.replace(Some(slot));
    if outer.is_none() {
        lane.step();
    }
    slot.running.store(lane.number, Ordering::Relaxed);
    // The watchdog looks once more after it clears this, which covers a stale `true`.
    if !WATCHED.load(Ordering::Relaxed) {
        WATCHED.store(true, Ordering::Relaxed);
        table::wake_watchdog();
    }
    Running { lane, slot, outer }
}

impl Drop for Running {
    #[inline]
    fn drop(&mut self) {
        self.slot.running.store(0, Ordering::Relaxed);
        if self.outer.is_none() {
            self.lane.step();
        }
        CURRENT.set(self.outer);
    }
}
