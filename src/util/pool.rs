//! Things that are costly to make and never freed, lent out without a lock in the common case.

use crate::util::sync::Mutex;

/// How many items move at once between a thread and the pool.
const BATCH: usize = 32;

/// Idle items that any thread may take.
#[derive(Debug)]
pub(crate) struct Pool<T>(Mutex<Vec<T>>);

impl<T> Pool<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(crate) fn give(&self, item: T) {
        self.0.lock().push(item);
    }
}

/// One thread's share of a pool. Items taken on one thread may come back on another.
#[derive(Debug)]
pub(crate) struct Cache<T: 'static> {
    pool: &'static Pool<T>,
    items: Vec<T>,
}

impl<T> Cache<T> {
    pub(crate) const fn new(pool: &'static Pool<T>) -> Self {
        Self { pool, items: Vec::new() }
    }

    /// `grow` adds new items when the pool has none.
    #[inline]
    pub(crate) fn take(&mut self, grow: impl FnOnce(&mut Vec<T>)) -> Option<T> {
        self.items.pop().or_else(|| self.refill(grow))
    }

    #[cold]
    fn refill(&mut self, grow: impl FnOnce(&mut Vec<T>)) -> Option<T> {
        let mut idle = self.pool.0.lock();
        if idle.is_empty() {
            grow(&mut idle);
        }
        let kept = idle.len().saturating_sub(BATCH);
        self.items.extend(idle.drain(kept..));
        self.items.pop()
    }

    #[inline]
    pub(crate) fn give(&mut self, item: T) {
        self.items.push(item);
        if self.items.len() >= 3 * BATCH {
            self.spill();
        }
    }

    #[cold]
    fn spill(&mut self) {
        self.pool.0.lock().extend(self.items.drain(2 * BATCH..));
    }
}

impl<T> Drop for Cache<T> {
    fn drop(&mut self) {
        self.pool.0.lock().append(&mut self.items);
    }
}
