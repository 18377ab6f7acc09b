//! Encoded spans in the recorder: a cell for each that is not queued yet, and pages of queued ones.

use std::cell::RefCell;

use super::{Holds, PAGE_WORDS, RECORDER, WORD, fill};
use crate::{
    sys::memory::Block,
    util::pool::{Cache, Pool},
};

pub(super) const CELL_WORDS: usize = 64;
/// The bytes of one record, framing included, that a cell has room for.
pub(crate) const CELL_ROOM: usize = (CELL_WORDS - 1) * WORD;
/// The bytes of records that a page has room for.
pub(crate) const PAGE_ROOM: usize = (PAGE_WORDS - 2) * WORD;
/// A record is two lengths, then the span's scope, then the span.
pub(crate) const FRAMING: usize = 8;

/// A span and its scope, both encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record<'a> {
    pub(crate) scope: &'a [u8],
    pub(crate) span: &'a [u8],
}

impl Record<'_> {
    pub(crate) fn len(&self) -> usize {
        FRAMING + self.scope.len() + self.span.len()
    }

    /// Adds this record to a run that [`records`] can read.
    pub(crate) fn append_to(&self, run: &mut Vec<u8>) {
        run.extend_from_slice(&(self.scope.len() as u32).to_le_bytes());
        run.extend_from_slice(&(self.span.len() as u32).to_le_bytes());
        run.extend_from_slice(self.scope);
        run.extend_from_slice(self.span);
    }

    fn write(&self, room: &mut [u8]) {
        let (framing, rest) = room.split_at_mut(FRAMING);
        framing[..4].copy_from_slice(&(self.scope.len() as u32).to_le_bytes());
        framing[4..].copy_from_slice(&(self.span.len() as u32).to_le_bytes());
        let (scope, span) = rest.split_at_mut(self.scope.len());
        scope.copy_from_slice(self.scope);
        span.copy_from_slice(self.span);
    }
}

/// The records in `bytes`, up to the first that does not fit them.
pub(crate) fn records(mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let mut length = || Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize);
        let (scope, span) = (length()?, length().filter(|len| *len > 0)?);
        Some(Record { scope: bytes.split_off(..scope)?, span: bytes.split_off(..span)? })
    })
    .fuse()
}

pub(crate) fn is_on() -> bool {
    RECORDER.get().is_some()
}

/// How many more pages of finished spans the recorder can give.
pub(crate) fn pages_left() -> usize {
    RECORDER.get().map_or(0, |recorder| recorder.pages.lock().left[Holds::Spans as usize - 1])
}

/// Records the encoded resource that this worker's spans belong to.
pub(crate) fn set_resource(resource: &[u8]) {
    if let Some(recorder) = RECORDER.get() {
        fill(&mut recorder.resource.lock(), resource);
    }
}

static IDLE_CELLS: Pool<Block> = Pool::new();

thread_local! {
    static CELLS: RefCell<Cache<Block>> = const { RefCell::new(Cache::new(&IDLE_CELLS)) };
}

/// The record of a span that is open or not yet queued, which lasts until this is dropped.
#[derive(Debug)]
pub(crate) struct SpanCell(Option<Block>);

impl SpanCell {
    /// `None` if the recorder is full, or the record is longer than [`CELL_ROOM`].
    pub(crate) fn new(record: Record<'_>) -> Option<Self> {
        if record.len() > CELL_ROOM {
            return None;
        }
        let grow = |idle: &mut Vec<Block>| {
            let page = super::page(Holds::Cells).unwrap_or_default();
            idle.extend(page.rchunks_exact_mut(CELL_WORDS).map(Block::over));
        };
        let mut block = CELLS.try_with(|cells| cells.borrow_mut().take(grow)).ok()??;
        record.write(&mut block.body_mut()[..record.len()]);
        block.publish(record.len() as u64);
        Some(Self(Some(block)))
    }
}

impl Drop for SpanCell {
    fn drop(&mut self) {
        if let Some(block) = &mut self.0 {
            block.publish(0);
        }
        let _ = CELLS.try_with(|cells| self.0.take().map(|block| cells.borrow_mut().give(block)));
        // The thread is ending, and its cache is gone.
        if let Some(block) = self.0.take() {
            IDLE_CELLS.give(block);
        }
    }
}

/// Finished spans, first in, first out. The head has the range of the body that is not acknowledged.
#[derive(Debug)]
pub(crate) struct Page {
    block: Block,
    start: usize,
    end: usize,
    /// Whether its spans belong to notes.
    notes: bool,
}

const OFFSET_BITS: u32 = 31;

/// The start, the end and whether they are notes, of a page's head.
pub(super) fn read_page_head(head: u64) -> (usize, usize, bool) {
    let offset = |bits: u64| (bits & ((1 << OFFSET_BITS) - 1)) as usize;
    (offset(head), offset(head >> OFFSET_BITS), head >> (2 * OFFSET_BITS) != 0)
}

impl Page {
    /// A page of the usual size, in the recorder if one is left there.
    pub(crate) fn new() -> Self {
        let block = super::page(Holds::Spans).map_or_else(|| Block::on_heap(PAGE_ROOM), Block::over);
        Self { block, start: 0, end: 0, notes: false }
    }

    pub(crate) fn on_heap(len: usize) -> Self {
        Self { block: Block::on_heap(len), start: 0, end: 0, notes: false }
    }

    /// For an empty page: whether the spans that it is about to get belong to notes.
    pub(crate) fn set_notes(&mut self, notes: bool) {
        self.notes = notes;
    }

    pub(crate) fn is_shared(&self) -> bool {
        !self.block.is_on_heap()
    }

    pub(crate) fn size(&self) -> usize {
        self.block.body().len()
    }

    pub(crate) fn push(&mut self, record: Record<'_>) -> bool {
        let Some(room) = self.block.body_mut().get_mut(self.end..self.end + record.len()) else {
            return false;
        };
        record.write(room);
        self.end += record.len();
        self.publish();
        true
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.block.body()[self.start..self.end]
    }

    /// Forgets the first `len` bytes, which must be whole records.
    pub(crate) fn forget(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            self.start = 0;
            self.end = 0;
        }
        self.publish();
    }

    fn publish(&mut self) {
        let notes = u64::from(self.notes) << (2 * OFFSET_BITS);
        self.block.publish(self.start as u64 | (self.end as u64) << OFFSET_BITS | notes);
    }
}

/// In place of a scope, this marks the record of a [`LossRecord`]. It is no valid protobuf, so a reader
/// that does not know it skips the record.
const LOSS_MARK: &[u8] = b"\0lost";

/// How many spans are lost, and in no metric, if this process ends now. It is a page with one record.
#[derive(Debug)]
pub(crate) struct LossRecord {
    page: Page,
    count: u64,
}

impl LossRecord {
    /// `None` without a recorder.
    pub(crate) fn new() -> Option<Self> {
        let block = Block::over(super::page(Holds::Spans)?);
        Some(Self { page: Page { block, start: 0, end: 0, notes: false }, count: 0 })
    }

    #[inline]
    pub(crate) fn set(&mut self, count: u64) {
        if count != self.count {
            self.count = count;
            // Written over the old record, so that a death at any moment leaves a count.
            let record = Record { scope: LOSS_MARK, span: &count.to_le_bytes() };
            record.write(&mut self.page.block.body_mut()[..record.len()]);
            self.page.end = if count == 0 { 0 } else { record.len() };
            self.page.publish();
        }
    }

    /// The count, if `record` is one.
    pub(crate) fn read(record: Record<'_>) -> Option<u64> {
        record.span.try_into().ok().filter(|_| record.scope == LOSS_MARK).map(u64::from_le_bytes)
    }
}
