//! The threads that run requests, as each of them tells the watchdog.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering},
};

use super::table::{self, Slot};
use crate::{sys::snapshot::ThreadId, util::sync::Mutex};

/// Written by its own thread alone. Relaxed throughout: the watchdog takes what it reads as a hint, and
/// looks again a tick later.
#[derive(Debug)]
#[repr(align(128))]
pub(super) struct ThreadState {
    /// Its place in [`THREADS`], from 1.
    number: u32,
    /// Whether a thread has it. One that ends leaves it for another.
    taken: AtomicBool,
    id: AtomicU32,
    /// Goes up on entering and on leaving a request's code, so it is odd inside.
    steps: AtomicU64,
    /// The current poll holds none of the runtime's own threads.
    off_runtime: AtomicBool,
}

impl ThreadState {
    pub(super) fn steps(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    pub(super) fn is_off_runtime(&self) -> bool {
        self.off_runtime.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn runner(&self) -> Runner {
        Runner { number: self.number, id: self.id.load(Ordering::Relaxed) }
    }

    #[inline]
    fn step(&self) {
        self.steps.store(self.steps() + 1, Ordering::Relaxed);
    }
}

/// Which thread runs a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Runner {
    number: u32,
    id: u32,
}

impl Runner {
    /// The kernel's id is in the low half, where the recorder's reader looks for it.
    #[inline]
    pub(super) fn to_word(self) -> u64 {
        u64::from(self.number) << 32 | u64::from(self.id)
    }

    pub(super) fn from_word(word: u64) -> Option<Self> {
        (word != 0).then_some(Self { number: (word >> 32) as u32, id: word as u32 })
    }

    /// Its place among the states that [`added_since`] gives.
    pub(super) fn index(self) -> usize {
        self.number as usize - 1
    }

    pub(super) fn thread(self) -> ThreadId {
        ThreadId::from_u32(self.id)
    }
}

/// One poll of one thread's.
#[derive(Clone, Copy, Debug)]
pub(super) struct OnePoll {
    state: &'static ThreadState,
    steps: u64,
}

impl OnePoll {
    pub(super) fn new(state: &'static ThreadState, steps: u64) -> Self {
        Self { state, steps }
    }

    /// A stack belongs to this poll only if that is still so after the stack was taken.
    pub(super) fn goes_on(self) -> bool {
        self.state.steps() == self.steps
    }

    pub(super) fn thread(self) -> ThreadId {
        self.state.runner().thread()
    }
}

static THREADS: Mutex<Vec<&'static ThreadState>> = Mutex::new(Vec::new());
/// Whether the watchdog is looking at the threads every tick.
pub(super) static WATCHED: AtomicBool = AtomicBool::new(false);

/// Gives the state back when its thread ends.
struct Lease(Cell<Option<&'static ThreadState>>);

impl Drop for Lease {
    fn drop(&mut self) {
        STATE.set(None);
        if let Some(state) = self.0.get() {
            // Release, with the Acquire in `lease`: the next thread goes on from this one's steps.
            state.taken.store(false, Ordering::Release);
        }
    }
}

thread_local! {
    static CURRENT: Cell<Option<&'static Slot>> = const { Cell::new(None) };
    // Apart from the lease, because a thread-local without a destructor is cheaper to read.
    static STATE: Cell<Option<&'static ThreadState>> = const { Cell::new(None) };
    static LEASE: Lease = const { Lease(Cell::new(None)) };
}

/// The states after the first `known`.
pub(super) fn added_since(known: usize) -> Vec<&'static ThreadState> {
    THREADS.lock()[known..].to_vec()
}

#[cold]
fn lease() -> &'static ThreadState {
    let mut all = THREADS.lock();
    let state = all.iter().copied().find(|state| !state.taken.load(Ordering::Acquire)).unwrap_or_else(|| {
        let state = Box::leak(Box::new(ThreadState {
            number: all.len() as u32 + 1,
            taken: AtomicBool::new(false),
            id: AtomicU32::new(0),
            steps: AtomicU64::new(0),
            off_runtime: AtomicBool::new(false),
        }));
        all.push(state);
        state
    });
    state.taken.store(true, Ordering::Relaxed);
    state.id.store(ThreadId::current().as_u32(), Ordering::Relaxed);
    let _ = LEASE.try_with(|lease| lease.0.set(Some(state)));
    STATE.set(Some(state));
    state
}

#[inline]
pub(super) fn current() -> Option<&'static Slot> {
    CURRENT.get()
}

/// Marks this thread as running a request, until it is dropped.
pub(super) struct Running {
    state: &'static ThreadState,
    slot: &'static Slot,
    /// Set when one entry's code polls or drops another's future.
    outer: Option<&'static Slot>,
}

impl Running {
    #[inline]
    pub(super) fn enter(slot: &'static Slot, off_runtime: bool) -> Self {
        let state = STATE.get().unwrap_or_else(lease);
        let outer = CURRENT.replace(Some(slot));
        if outer.is_none() {
            state.off_runtime.store(off_runtime, Ordering::Relaxed);
            state.step();
        }
        slot.set_runner(Some(state.runner()));
        // Relaxed: the watchdog looks once more after it clears this, which covers a stale `true`.
        if !WATCHED.load(Ordering::Relaxed) {
            WATCHED.store(true, Ordering::Relaxed);
            table::wake_watchdog();
        }
        Self { state, slot, outer }
    }

    #[inline]
    pub(super) fn is_outermost(&self) -> bool {
        self.outer.is_none()
    }
}

impl Drop for Running {
    #[inline]
    fn drop(&mut self) {
        self.slot.set_runner(None);
        if self.outer.is_none() {
            self.state.step();
        }
        CURRENT.set(self.outer);
    }
}
