//! Encoded spans that the collector has not acknowledged, in bounded memory.

use std::{collections::VecDeque, sync::Arc};

use crate::recorder::{
    spans,
    spans::{PAGE_ROOM, Page, Record},
};

/// The memory for all spans. Ordinary ones give way to notes when it runs out.
const ROOM: usize = 64 << 20;
/// The part of it that ordinary spans may take, unless the recorder offers more.
const ORDINARY_ROOM: usize = 96 * PAGE_ROOM;
/// Without a recorder, this many empty pages are kept, so that each batch need not allocate anew.
const SPARE_ON_HEAP: usize = 8;
/// A batch ends once it is this large; collectors commonly refuse 4 MB.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Debug)]
struct Sheet {
    page: Page,
    resource: Arc<[u8]>,
    count: usize,
    /// Takes no more spans.
    closed: bool,
}

#[derive(Debug, Default)]
struct Lane {
    sheets: VecDeque<Sheet>,
    count: usize,
    size: usize,
    /// How many at the front are in the batch that is being sent.
    sending: usize,
}

/// Spans of one resource, copied out to be sent.
#[derive(Debug)]
pub(super) struct Batch {
    pub(super) resource: Arc<[u8]>,
    pub(super) records: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Queue {
    notes: Lane,
    ordinary: Lane,
    /// Pages that are empty again.
    spare: Vec<Page>,
    room: usize,
    ordinary_room: usize,
    most_ordinary: usize,
    pub(super) delivered: u64,
    pub(super) lost: u64,
}

impl Queue {
    pub(super) fn new(most_ordinary: Option<usize>) -> Self {
        Self {
            notes: Lane::default(),
            ordinary: Lane::default(),
            spare: Vec::new(),
            room: ROOM,
            ordinary_room: ORDINARY_ROOM,
            most_ordinary: most_ordinary.unwrap_or(usize::MAX),
            delivered: 0,
            lost: 0,
        }
    }

    pub(super) fn use_recorder(&mut self) {
        self.ordinary_room = self.ordinary_room.max(spans::pages_left() * 3 / 4 * PAGE_ROOM);
        self.room = self.room.max(2 * self.ordinary_room);
        self.spare.clear();
        self.notes.sheets.iter_mut().chain(&mut self.ordinary.sheets).for_each(|sheet| sheet.closed = true);
    }

    pub(super) fn len(&self) -> usize {
        self.notes.count + self.ordinary.count
    }

    pub(super) fn has_notes(&self) -> bool {
        self.notes.count > 0
    }

    /// Whether ordinary spans have used enough of their room that sending should not wait.
    pub(super) fn is_filling(&self) -> bool {
        self.ordinary.size > self.ordinary_room / 4
    }

    /// How many spans would outlive this process.
    pub(super) fn shared(&self) -> usize {
        let sheets = self.notes.sheets.iter().chain(&self.ordinary.sheets);
        sheets.filter(|sheet| sheet.page.is_shared()).map(|sheet| sheet.count).sum()
    }

    fn lane(&mut self, note: bool) -> &mut Lane {
        if note { &mut self.notes } else { &mut self.ordinary }
    }

    pub(super) fn push(&mut self, resource: &Arc<[u8]>, record: Record<'_>, note: bool) {
        let allowed = note || self.ordinary.count < self.most_ordinary;
        let last = self
            .lane(note)
            .sheets
            .back_mut()
            .filter(|last| !last.closed && Arc::ptr_eq(&last.resource, resource));
        let stored = allowed
            && (last.is_some_and(|last| {
                let fits = last.page.push(record);
                last.count += usize::from(fits);
                fits
            }) || self.push_on_new_page(resource, record, note));
        self.lane(note).count += usize::from(stored);
        self.lost += u64::from(!stored);
    }

    fn push_on_new_page(&mut self, resource: &Arc<[u8]>, record: Record<'_>, note: bool) -> bool {
        let size = record.len().max(PAGE_ROOM);
        let too_full = |queue: &Self| queue.notes.size + queue.ordinary.size + size > queue.room;
        while note && too_full(self) && self.give_up_newest_ordinary_page() {}
        if too_full(self) || (!note && self.ordinary.size + size > self.ordinary_room) {
            return false;
        }
        let spare = (size == PAGE_ROOM).then(|| self.spare.pop()).flatten();
        let mut page = spare.unwrap_or_else(|| Page::new(size));
        page.notes = note;
        page.push(record);
        let lane = self.lane(note);
        lane.size += page.size();
        lane.sheets.push_back(Sheet { page, resource: resource.clone(), count: 1, closed: false });
        true
    }

    fn give_up_newest_ordinary_page(&mut self) -> bool {
        let unsent = self.ordinary.count - self.ordinary.sending;
        let Some(sheet) = self.ordinary.sheets.pop_back_if(|sheet| sheet.count <= unsent) else {
            return false;
        };
        self.ordinary.count -= sheet.count;
        self.lost += sheet.count as u64;
        self.recycle(sheet.page);
        true
    }

    fn recycle(&mut self, mut page: Page) {
        self.lane(page.notes).size -= page.size();
        page.forget(page.bytes().len());
        let worth_keeping = !spans::is_on() && page.size() == PAGE_ROOM && self.spare.len() < SPARE_ON_HEAP;
        self.spare.extend(Some(page).filter(|page| page.is_shared() || worth_keeping));
    }

    /// Copies out up to `most` spans, notes first. They stay queued until [`settle`](Self::settle).
    pub(super) fn batch(&mut self, most: usize) -> Option<Batch> {
        let resource = self.notes.sheets.front().or(self.ordinary.sheets.front())?.resource.clone();
        let (mut records, mut left) = (Vec::new(), most);
        for lane in [&mut self.notes, &mut self.ordinary] {
            lane.sending = 0;
            for sheet in lane.sheets.iter().take_while(|sheet| Arc::ptr_eq(&sheet.resource, &resource)) {
                if left == 0 || records.len() >= BATCH_BYTES {
                    break;
                }
                let count = sheet.count.min(left);
                records.extend_from_slice(&sheet.page.bytes()[..sheet.len_of(count)]);
                (lane.sending, left) = (lane.sending + count, left - count);
            }
        }
        Some(Batch { resource, records })
    }

    /// Forgets the last batch, of which at most `rejected` were not taken.
    pub(super) fn settle(&mut self, rejected: u64) {
        let sent = (self.notes.sending + self.ordinary.sending) as u64;
        self.lost += rejected.min(sent);
        self.delivered += sent.saturating_sub(rejected);
        for note in [true, false] {
            loop {
                let lane = self.lane(note);
                let Some(sheet) = lane.sheets.front_mut().filter(|_| lane.sending > 0) else { break };
                let count = sheet.count.min(lane.sending);
                sheet.page.forget(sheet.len_of(count));
                (sheet.count, lane.sending, lane.count) =
                    (sheet.count - count, lane.sending - count, lane.count - count);
                if let Some(sheet) = lane.sheets.pop_front_if(|sheet| sheet.count == 0) {
                    self.recycle(sheet.page);
                }
            }
        }
    }
}

impl Sheet {
    /// The bytes that the first `count` records take.
    fn len_of(&self, count: usize) -> usize {
        let bytes = self.page.bytes();
        if count == self.count {
            bytes.len()
        } else {
            spans::records(bytes).take(count).map(|record| record.len()).sum()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn push(queue: &mut Queue, resource: &Arc<[u8]>, id: u32, len: usize, note: bool) {
        queue.push(resource, Record { scope: &id.to_le_bytes(), span: &vec![7; len] }, note);
    }

    fn ids(batch: &Batch) -> Vec<u32> {
        spans::records(&batch.records)
            .map(|record| u32::from_le_bytes(record.scope.try_into().unwrap()))
            .collect()
    }

    #[test]
    fn ordinary_spans_are_given_up_before_notes() {
        let (mut queue, resource) = (Queue::new(None), Arc::from([]));
        (queue.room, queue.ordinary_room) = (4 * PAGE_ROOM, 3 * PAGE_ROOM);
        (0..5).for_each(|id| push(&mut queue, &resource, id, 40_000, false));
        assert_eq!((queue.len(), queue.lost), (3, 2));
        (10..13).for_each(|id| push(&mut queue, &resource, id, 40_000, true));
        assert_eq!(ids(&queue.batch(10).unwrap()), [10, 11, 12, 0]);
        assert_eq!(queue.lost, 4);
    }

    #[test]
    fn queue_size_limit_spares_notes() {
        let (mut queue, resource) = (Queue::new(Some(2)), Arc::from([]));
        (0..6).for_each(|id| push(&mut queue, &resource, id, 10, id >= 3));
        assert_eq!(ids(&queue.batch(10).unwrap()), [3, 4, 5, 0, 1]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_span_is_delivered_once_or_counted_as_lost(
            steps in prop::collection::vec((0..5u8, 1..90_000usize, any::<bool>(), 0..2usize), 0..120),
        ) {
            let mut queue = Queue::new(None);
            (queue.room, queue.ordinary_room) = (8 * PAGE_ROOM, 4 * PAGE_ROOM);
            let resources: [Arc<[u8]>; 2] = [Arc::from([1]), Arc::from([2])];
            let (mut pushed, mut arrived, mut sending) = (0, Vec::new(), None);
            for (step, len, note, resource) in steps {
                match step {
                    0 => sending = queue.batch(len % 7 + 1),
                    1 => if let Some(batch) = sending.take() {
                        arrived.extend(ids(&batch));
                        queue.settle(0);
                    },
                    _ => {
                        push(&mut queue, &resources[resource], pushed, len >> (len % 8) | 1, note);
                        pushed += 1;
                    }
                }
                prop_assert!(queue.notes.size + queue.ordinary.size <= queue.room + 8);
            }
            while let Some(batch) = queue.batch(5) {
                arrived.extend(ids(&batch));
                queue.settle(0);
            }
            prop_assert_eq!(arrived.iter().collect::<std::collections::HashSet<_>>().len(), arrived.len());
            prop_assert_eq!((queue.delivered, queue.delivered + queue.lost), (arrived.len() as u64, pushed.into()));
        }
    }
}
