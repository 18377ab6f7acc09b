//! The table as the model check needs it: new for each interleaving, and touched by no real thread.
//!
//! Loom runs all of a model's threads on the calling one, so they share these thread-locals.

use std::cell::Cell;

use super::*;
use crate::note::reporter::MODEL_JOBS;

loom::lazy_static! {
    pub(super) static ref ALARM: checked::AtomicU64 = checked::AtomicU64::new(NEVER);
}

thread_local! {
    /// Stands for the watchdog's park token.
    pub(crate) static WOKEN: Cell<bool> = const { Cell::new(false) };
}

/// Replaces the table by one chunk of one slot.
pub(crate) fn reset() {
    static RECORDS: Mutex<Vec<(&AtomicU64, requests::RequestRecord)>> = Mutex::new(Vec::new());

    CHUNKS.lock().clear();
    take_idle();
    WOKEN.set(false);
    finish_notes();
    let mut records = RECORDS.lock();
    if records.is_empty() {
        records.extend(requests::new_page());
    }
    let slot = &add_chunk(records.pop().into_iter().map(|(runner, record)| (runner, Some(record))))[0];
    CACHE_FOR_REQUESTS.with_borrow_mut(|cache| cache.give(slot));
    // Loom lets a SeqCst load pass over an older value only if that was a SeqCst store too.
    ALARM.store(NEVER, Ordering::SeqCst);
    slot.chunk.earliest.store(NEVER, Ordering::SeqCst);
}

/// Takes every idle slot, and counts them.
pub(crate) fn take_idle() -> usize {
    CACHE_FOR_REQUESTS.with_borrow_mut(|cache| std::iter::from_fn(|| cache.take(|_| {})).count())
}

/// Drops the notes, as the reporter does when it has written them.
pub(crate) fn finish_notes() {
    drop(MODEL_JOBS.take());
}

/// The request in the first slot.
pub(crate) fn first_request() -> RequestHandle {
    RequestHandle::of(slots().next().unwrap())
}
