//! Finished spans that wait near their thread, so that busy threads visit the queue once for many.
//!
//! Each has a cell in the recorder meanwhile, so a death loses none. The queue opens the lanes only while it
//! has spans of its own, and so is sure to be back to empty them. Its lock is taken before a lane's.

use std::{
    num::NonZero,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

use crate::{
    recorder::spans::{self, CELL_ROOM, Record, SpanCell},
    util::sync::Mutex,
};

const MOST_LANES: usize = 16;
/// How many spans a lane holds before it is emptied.
pub(super) const LANE_LEN: usize = 32;

#[derive(Debug, Default)]
struct Waiting {
    records: Vec<u8>,
    /// `None` where there is no recorder.
    cells: Vec<Option<SpanCell>>,
}

/// Aligned so that two share no cache line.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(super) struct Lane(Mutex<Waiting>);

impl Lane {
    /// Gives each span to `queue`, before its cell is freed.
    pub(super) fn empty(&self, queue: impl FnMut(Record<'_>)) {
        let mut waiting = self.0.lock();
        spans::records(&waiting.records).for_each(queue);
        waiting.records.clear();
        waiting.cells.clear();
    }
}

#[derive(Debug)]
pub(super) struct Lanes {
    /// Relaxed: it is cleared before the lanes' locks are taken to empty them, and read under those.
    open: AtomicBool,
    all: Box<[Lane]>,
}

pub(super) enum Offered<'a> {
    Taken,
    /// Taken, and the lane must now be emptied.
    Filled(&'a Lane),
    Refused,
}

impl Lanes {
    /// As many as the processors call for, and as can be emptied into a queue that has room for `spare` more spans.
    pub(super) fn new(spare: usize) -> Self {
        let wanted = thread::available_parallelism().map_or(1, NonZero::get).saturating_mul(2);
        let count = wanted.min(MOST_LANES).min(spare / LANE_LEN);
        Self { open: AtomicBool::new(false), all: (0..count).map(|_| Lane::default()).collect() }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.open.load(Ordering::Relaxed)
    }

    /// After closing them, the caller must empty them.
    pub(super) fn set_open(&self, open: bool) {
        if self.is_open() != open && !self.all.is_empty() {
            self.open.store(open, Ordering::Relaxed);
        }
    }

    pub(super) fn all(&self) -> &[Lane] {
        &self.all
    }

    pub(super) fn offer(&self, record: Record<'_>) -> Offered<'_> {
        /// Relaxed: a plain counter.
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));

        if !self.is_open() || record.len() > CELL_ROOM {
            return Offered::Refused;
        }
        let cell = if spans::is_on() { SpanCell::new(record) } else { None };
        let lane = &self.all[NUMBER.with(|number| *number) % self.all.len()];
        let mut waiting = lane.0.lock();
        if !self.is_open() || (cell.is_none() && spans::is_on()) {
            return Offered::Refused;
        }
        record.append_to(&mut waiting.records);
        waiting.cells.push(cell);
        if waiting.cells.len() >= LANE_LEN { Offered::Filled(lane) } else { Offered::Taken }
    }
}
