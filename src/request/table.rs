//! The table of slots. It grows to the most requests ever in flight, and is shared by all workers.

#[cfg(all(test, lastwords_loom))]
pub(crate) mod model;

use std::{
    cell::RefCell,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    thread::Thread,
};

#[cfg(all(test, lastwords_loom))]
use self::model::ALARM;
use super::entry::{Entry, Stage};
use crate::{
    recorder::requests,
    request::group::RequestGroup,
    util::{
        clock::{NEVER, Nanos},
        pool::{Cache, Pool},
        sync::{Mutex, checked},
    },
};

/// Aligned so that two threads' slots share no cache line.
#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Slot {
    pub(super) entry: checked::Mutex<Entry>,
    /// [`Entry::has_errand`], for a poll to read without the lock.
    alerted: checked::AtomicBool,
    /// The number of the lane that is running this request, or 0.
    pub(super) running: &'static AtomicU64,
    pub(super) chunk: &'static Chunk,
    /// Counts its requests. Relaxed: written under the lock, and read under it or by the slot's holder.
    pub(super) generation: AtomicU64,
}

#[cfg(not(all(test, lastwords_loom)))]
const _: () = assert!(size_of::<Slot>() <= 256, "each request in flight pays for a slot's size");

impl Slot {
    pub(crate) fn with<T>(&self, access: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entry = self.entry.lock();
        let result = access(&mut entry);
        // Relaxed: a poll that misses this finds the errand under the lock, when it parks or lands.
        self.alerted.store(entry.has_errand(), Ordering::Relaxed);
        result
    }

    #[inline]
    pub(super) fn is_alerted(&self) -> bool {
        self.alerted.load(Ordering::Relaxed)
    }

    /// The number of the lane that is running this request.
    pub(crate) fn lane(&self) -> Option<usize> {
        // Relaxed: a stale answer is corrected at the watchdog's next look.
        usize::try_from(self.running.load(Ordering::Relaxed)).ok().filter(|number| *number > 0)
    }
}

/// Slots that are looked at together, so that the watchdog can pass over those with nothing due.
/// Every request reads this, so it is aligned to share no cache line with what a thread writes.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Chunk {
    /// No slot here is due before this.
    earliest: checked::AtomicU64,
    slots: OnceLock<&'static [Slot]>,
}

impl Chunk {
    /// To be called after a slot's `due` was lowered under its lock.
    #[inline]
    pub(super) fn look_by(&self, due: Nanos) {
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

static CHUNKS: Mutex<Vec<&'static Chunk>> = Mutex::new(Vec::new());
static IDLE: Pool<&'static Slot> = Pool::new();
/// When the watchdog will wake by itself; [`NEVER`] while it is deciding.
#[cfg(not(all(test, lastwords_loom)))]
static ALARM: AtomicU64 = AtomicU64::new(NEVER);
pub(crate) static WATCHDOG: OnceLock<Thread> = OnceLock::new();

thread_local! {
    static CACHE: RefCell<Cache<&'static Slot>> = const { RefCell::new(Cache::new(&IDLE)) };
}

pub(crate) fn wake_watchdog() {
    #[cfg(all(test, lastwords_loom))]
    model::WOKEN.set(true);
    WATCHDOG.get().into_iter().for_each(Thread::unpark);
}

#[cold]
fn grow(idle: &mut Vec<&'static Slot>) {
    idle.extend(add_chunk(requests::new_page()));
}

fn add_chunk(cards: impl Iterator<Item = (&'static AtomicU64, requests::RequestRecord)>) -> &'static [Slot] {
    let chunk: &'static Chunk =
        Box::leak(Box::new(Chunk { earliest: checked::AtomicU64::new(NEVER), slots: OnceLock::new() }));
    let slot = |(running, card)| Slot {
        entry: checked::Mutex::new(Entry::new(card)),
        alerted: checked::AtomicBool::new(false),
        running,
        chunk,
        generation: AtomicU64::new(0),
    };
    let slots = *chunk.slots.get_or_init(|| Box::leak(cards.map(slot).collect()));
    CHUNKS.lock().push(chunk);
    slots
}

#[inline]
pub(super) fn take() -> &'static Slot {
    // A thread that is ending has no cache any more.
    let slot = CACHE
        .try_with(|cache| cache.borrow_mut().take(grow))
        .unwrap_or_else(|_| Cache::new(&IDLE).take(grow));
    slot.expect("a page has cards")
}

/// Frees the slot if neither its future nor a note needs it any longer.
#[inline]
pub(super) fn release(slot: &'static Slot, mut entry: checked::MutexGuard<'_, Entry>) {
    if entry.held {
        return;
    }
    entry.due = NEVER;
    if entry.cases > 0 {
        // A request that was slow and then finished is no longer open.
        entry.stage = entry.verdict().map_or(Stage::Landed, Stage::Failed);
        return;
    }
    entry.card.clear();
    entry.stage = Stage::Free;
    slot.alerted.store(false, Ordering::Relaxed);
    if entry.waker.is_some() || entry.answerer.is_some() || entry.trace.is_some() {
        let_go(entry);
    } else {
        drop(entry);
    }
    if CACHE.try_with(|cache| cache.borrow_mut().give(slot)).is_err() {
        IDLE.give(slot);
    }
}

/// Dropping what a request referred to may run any code, so that is not done under the lock.
#[inline(never)]
fn let_go(mut entry: checked::MutexGuard<'_, Entry>) {
    let _referred = (entry.waker.take(), entry.answerer.take(), entry.trace.take());
    drop(entry);
}

/// Calls `visit` for each slot that may be due, and returns when the next one is, or `latest`.
/// `visit` returns its slot's next due time. Only the watchdog calls this.
pub(crate) fn visit_due(now: Nanos, latest: Nanos, mut visit: impl FnMut(&'static Slot) -> Nanos) -> Nanos {
    // SeqCst throughout: see `look_by`.
    ALARM.store(NEVER, Ordering::SeqCst);
    let chunks = CHUNKS.lock().clone();
    let mut next = latest;
    for chunk in chunks {
        if chunk.earliest.load(Ordering::SeqCst) <= now {
            chunk.earliest.store(NEVER, Ordering::SeqCst);
            chunk
                .earliest
                .fetch_min(chunk.slots().iter().map(&mut visit).min().unwrap_or(NEVER), Ordering::SeqCst);
        }
        next = next.min(chunk.earliest.load(Ordering::SeqCst));
    }
    ALARM.store(next, Ordering::SeqCst);
    next
}

fn slots() -> impl Iterator<Item = &'static Slot> {
    let chunks = CHUNKS.lock().clone();
    chunks.into_iter().flat_map(Chunk::slots)
}

/// What `look` makes of each slot that is in use.
pub(crate) fn survey<T>(mut look: impl FnMut(&Slot, &Entry) -> Option<T>) -> impl Iterator<Item = T> {
    slots().filter_map(move |slot| {
        let entry = slot.entry.lock();
        (entry.stage != Stage::Free).then(|| look(slot, &entry)).flatten()
    })
}

/// How many of the worker's slots `test` holds for.
pub(crate) fn count(worker: &RequestGroup, test: impl Fn(&Slot, &Entry) -> bool) -> usize {
    survey(|slot, entry| (entry.is_of(worker) && test(slot, entry)).then_some(())).count()
}

/// Ends the time of every open request of the worker.
pub(crate) fn cut(worker: &RequestGroup) {
    for slot in slots() {
        let cut = |entry: &mut Entry| {
            (entry.cut, entry.due) = (true, 0);
        };
        if slot
            .with(|entry| (entry.is_of(worker) && entry.stage == Stage::Flying).then(|| cut(entry)))
            .is_some()
        {
            slot.chunk.look_by(0);
        }
    }
}
