//! The table as the model check needs it: new for each interleaving, and touched by no real thread.
//!
//! Loom runs all of a model's threads on the calling one, so they share these thread-locals.

use std::cell::{Cell, RefCell};

use super::*;
use crate::request::reporter::Job;

loom::lazy_static! {
    pub(super) static ref ALARM: checked::AtomicU64 = checked::AtomicU64::new(NEVER);
}

thread_local! {
    /// Stands for the watchdog's park token.
    pub(crate) static WOKEN: Cell<bool> = const { Cell::new(false) };
    /// Stands for the reporter's queue, once a model has started on this thread.
    static JOBS: RefCell<Option<Vec<Job>>> = const { RefCell::new(None) };
}

/// Replaces the table by one chunk of one slot.
pub(crate) fn reset() {
    static CARDS: Mutex<Vec<(&AtomicU64, requests::RequestRecord)>> = Mutex::new(Vec::new());

    CHUNKS.lock().clear();
    take_idle();
    WOKEN.set(false);
    JOBS.set(Some(Vec::new()));
    let mut cards = CARDS.lock();
    if cards.is_empty() {
        cards.extend(requests::new_page());
    }
    let slot = &add_chunk(cards.pop().into_iter())[0];
    CACHE.with_borrow_mut(|cache| cache.give(slot));
    // Loom lets a SeqCst load pass over an older value only if that was a SeqCst store too.
    ALARM.store(NEVER, Ordering::SeqCst);
    slot.chunk.earliest.store(NEVER, Ordering::SeqCst);
}

/// Takes every idle slot, and counts them.
pub(crate) fn take_idle() -> usize {
    CACHE.with_borrow_mut(|cache| std::iter::from_fn(|| cache.take(|_| {})).count())
}

/// Gives the job back outside a model.
pub(crate) fn keep_job(job: Job) -> Option<Job> {
    JOBS.with_borrow_mut(|jobs| match jobs {
        Some(jobs) => {
            jobs.push(job);
            None
        }
        None => Some(job),
    })
}

pub(crate) fn take_jobs() -> Vec<Job> {
    JOBS.replace(Some(Vec::new())).unwrap_or_default()
}

/// The request in the first slot.
pub(crate) fn ticket() -> crate::request::RequestHandle {
    crate::request::RequestHandle::of(slots().next().unwrap())
}
