//! The table of slots. It grows to the most requests ever in flight, and is shared by all workers.

#[cfg(all(test, lastwords_loom))]
pub(crate) mod model;

use std::{
    cell::RefCell,
    iter,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    thread::{LocalKey, Thread},
};

#[cfg(all(test, lastwords_loom))]
use self::model::ALARM;
use super::{RequestHandle, entry::Entry, group::RequestGroup, state::Event, threads::Runner, watchdog};
use crate::{
    recorder::requests::{self, RequestRecord},
    util::{
        clock::{NEVER, Nanos},
        pool::{Cache, Pool},
        sync::{Mutex, checked},
    },
};

/// How many slots for tasks are made at once.
const TASK_CHUNK: usize = 128;

/// Aligned so that two threads' slots share no cache line.
#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Slot {
    entry: checked::Mutex<Entry>,
    /// `State::is_alerted`, for a poll to read without the lock. Relaxed: a poll that misses it learns
    /// under the lock, when it parks or completes.
    alerted: checked::AtomicBool,
    /// The [`Runner`] of this request, or 0. It is in the recorder, for whoever finds the process dead.
    /// Relaxed: a stale answer is corrected at the watchdog's next look.
    runner: &'static AtomicU64,
    chunk: &'static Chunk,
    /// Goes up when the slot is freed. Relaxed: written under the lock, and read under it, by the
    /// slot's holder, or as a hint.
    generation: AtomicU64,
}

impl Slot {
    /// Runs `access` under the lock. Afterwards, has the slot looked at by its new due time, or frees it.
    #[inline]
    pub(super) fn with<T>(&'static self, access: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entry = self.entry.lock();
        let (was_in_use, was_due) = (entry.is_in_use(), entry.state().due());
        let result = access(&mut entry);
        let due = entry.state().due();
        self.alerted.store(entry.is_in_use() && entry.state().is_alerted(), Ordering::Relaxed);
        if was_in_use && !entry.is_in_use() {
            self.free(entry);
        } else if due < was_due && entry.group().follows_tokio_clock() {
            let group = entry.group().clone();
            drop(entry);
            watchdog::on_tokio_clock(RequestHandle::of(self), group);
        } else if due < was_due {
            drop(entry);
            self.chunk.look_by(due);
        }
        result
    }

    #[inline]
    fn free(&'static self, mut entry: checked::MutexGuard<'_, Entry>) {
        self.generation.store(self.generation() + 1, Ordering::Relaxed);
        let usage = if entry.record().is_some() { Usage::Requests } else { Usage::Tasks };
        let referred = entry.clear();
        drop(entry);
        drop(referred);
        // A thread that is ending has no cache any more.
        if usage.cache().try_with(|cache| cache.borrow_mut().give(self)).is_err() {
            usage.pool().give(self);
        }
    }

    #[inline]
    pub(super) fn is_alerted(&self) -> bool {
        self.alerted.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    /// The thread that is running this request's code.
    pub(super) fn runner(&self) -> Option<Runner> {
        Runner::from_word(self.runner.load(Ordering::Relaxed))
    }

    #[inline]
    pub(super) fn set_runner(&self, runner: Option<Runner>) {
        self.runner.store(runner.map_or(0, Runner::to_word), Ordering::Relaxed);
    }
}

/// Slots that are looked at together, so that the watchdog can pass over those with nothing due.
/// Every request reads this, so it is aligned to share no cache line with what a thread writes.
#[derive(Debug)]
#[repr(align(128))]
struct Chunk {
    /// No slot here is due before this.
    earliest: checked::AtomicU64,
    slots: OnceLock<&'static [Slot]>,
}

impl Chunk {
    /// To be called after a slot's due time was lowered under its lock.
    #[inline]
    fn look_by(&self, due: Nanos) {
        // Relaxed: `visit_due` resets `earliest` before it takes the slot's lock. So either it has seen
        // this `due`, or that lock has ordered the reset before this load.
        if due < self.earliest.load(Ordering::Relaxed) {
            // SeqCst: either the watchdog sees this before it sleeps, or this sees its alarm.
            self.earliest.fetch_min(due, Ordering::SeqCst);
            if due < ALARM.load(Ordering::SeqCst) {
                wake_watchdog();
            }
        }
    }

    fn slots(&self) -> &'static [Slot] {
        self.slots.get().copied().unwrap_or_default()
    }
}

/// Tasks have slots of their own, so that they cannot use up the recorder's room for requests.
#[derive(Clone, Copy, Debug)]
pub(super) enum Usage {
    Requests,
    Tasks,
}

static CHUNKS: Mutex<Vec<&'static Chunk>> = Mutex::new(Vec::new());
static FREE_FOR_REQUESTS: Pool<&'static Slot> = Pool::new();
static FREE_FOR_TASKS: Pool<&'static Slot> = Pool::new();
/// When the watchdog will wake by itself; [`NEVER`] while it is deciding.
#[cfg(not(all(test, lastwords_loom)))]
static ALARM: AtomicU64 = AtomicU64::new(NEVER);
pub(super) static WATCHDOG: OnceLock<Thread> = OnceLock::new();

thread_local! {
    static CACHE_FOR_REQUESTS: RefCell<Cache<&'static Slot>> = const { RefCell::new(Cache::new(&FREE_FOR_REQUESTS)) };
    static CACHE_FOR_TASKS: RefCell<Cache<&'static Slot>> = const { RefCell::new(Cache::new(&FREE_FOR_TASKS)) };
}

impl Usage {
    #[inline]
    fn cache(self) -> &'static LocalKey<RefCell<Cache<&'static Slot>>> {
        match self {
            Self::Requests => &CACHE_FOR_REQUESTS,
            Self::Tasks => &CACHE_FOR_TASKS,
        }
    }

    fn pool(self) -> &'static Pool<&'static Slot> {
        match self {
            Self::Requests => &FREE_FOR_REQUESTS,
            Self::Tasks => &FREE_FOR_TASKS,
        }
    }

    #[cold]
    fn grow(self) -> &'static [Slot] {
        match self {
            Self::Requests => add_chunk(requests::new_page().map(|(runner, record)| (runner, Some(record)))),
            Self::Tasks => {
                // Apart by a cache line, as they are in the recorder.
                let words =
                    Vec::from_iter(iter::repeat_with(<[AtomicU64; 8]>::default).take(TASK_CHUNK)).leak();
                add_chunk(words.iter().map(|[runner, ..]| (runner, None)))
            }
        }
    }
}

fn add_chunk(parts: impl Iterator<Item = (&'static AtomicU64, Option<RequestRecord>)>) -> &'static [Slot] {
    let chunk: &'static Chunk =
        Box::leak(Box::new(Chunk { earliest: checked::AtomicU64::new(NEVER), slots: OnceLock::new() }));
    let slot = |(runner, record)| Slot {
        entry: checked::Mutex::new(Entry::new(record)),
        alerted: checked::AtomicBool::new(false),
        runner,
        chunk,
        generation: AtomicU64::new(0),
    };
    let slots = *chunk.slots.get_or_init(|| Box::leak(parts.map(slot).collect()));
    CHUNKS.lock().push(chunk);
    slots
}

#[inline]
pub(super) fn take(usage: Usage) -> &'static Slot {
    let grow = |free: &mut Vec<_>| free.extend(usage.grow());
    let cached = usage.cache().try_with(|cache| cache.borrow_mut().take(grow));
    cached.unwrap_or_else(|_| Cache::new(usage.pool()).take(grow)).expect("a chunk has slots")
}

pub(crate) fn wake_watchdog() {
    #[cfg(all(test, lastwords_loom))]
    model::WOKEN.set(true);
    if let Some(watchdog) = WATCHDOG.get() {
        watchdog.unpark();
    }
}

/// Calls `visit` for each slot that is due, and returns when the next one is, or `latest`. `visit`
/// returns its slot's next due time. Only the watchdog calls this.
pub(super) fn visit_due(now: Nanos, latest: Nanos, mut visit: impl FnMut(&'static Slot) -> Nanos) -> Nanos {
    // SeqCst throughout: see `look_by`.
    ALARM.store(NEVER, Ordering::SeqCst);
    let chunks = CHUNKS.lock().clone();
    let mut next = latest;
    for chunk in chunks {
        if chunk.earliest.load(Ordering::SeqCst) <= now {
            chunk.earliest.store(NEVER, Ordering::SeqCst);
            let dues = chunk.slots().iter().map(|slot| {
                let due = slot.entry.lock().state().due();
                if due <= now { visit(slot) } else { due }
            });
            chunk.earliest.fetch_min(dues.min().unwrap_or(NEVER), Ordering::SeqCst);
        }
        next = next.min(chunk.earliest.load(Ordering::SeqCst));
    }
    ALARM.store(next, Ordering::SeqCst);
    next
}

pub(super) fn slots() -> impl Iterator<Item = &'static Slot> {
    let chunks = CHUNKS.lock().clone();
    chunks.into_iter().flat_map(Chunk::slots)
}

/// What `look` makes of each slot that is in use.
pub(crate) fn survey<T>(mut look: impl FnMut(&'static Slot, &Entry) -> Option<T>) -> impl Iterator<Item = T> {
    slots().filter_map(move |slot| {
        let entry = slot.entry.lock();
        if entry.is_in_use() { look(slot, &entry) } else { None }
    })
}

impl RequestGroup {
    /// How many of the group's entries `test` holds for.
    pub(crate) fn count(&self, test: impl Fn(&Entry) -> bool) -> usize {
        survey(|_, entry| (entry.is_of(self) && test(entry)).then_some(())).count()
    }

    /// Whether a thread is running the code of any of them.
    pub(crate) fn is_running(&self) -> bool {
        survey(|slot, entry| slot.runner().filter(|_| entry.is_of(self))).next().is_some()
    }

    /// Ends the time of all that the drain waits for.
    pub(crate) fn cut(&self) {
        for slot in slots() {
            slot.with(|entry| {
                if entry.is_held() && entry.is_of(self) {
                    entry.handle(Event::Cut);
                }
            });
        }
    }

    /// Takes the group out of the free slots, which would otherwise keep it alive.
    pub(super) fn leave_free_slots(&self) {
        for slot in slots() {
            slot.entry.lock().forget_group(self);
        }
    }
}
