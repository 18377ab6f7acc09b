//! Encoded spans that the collector has not acknowledged, in bounded memory.

#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem, sync::Arc};

use super::{
    Backlog,
    lanes::{LANE_LEN, Lane, Lanes},
};
use crate::{
    otel::otlp::Signal,
    recorder::spans::{self, LossRecord, PAGE_ROOM, Page, Record},
    request::sink::Delivery,
};

/// The memory for all spans. Ordinary ones give way to notes when it runs out.
const ROOM: usize = 64 << 20;
/// The part of it that ordinary spans may take, unless the recorder offers more.
const ORDINARY_ROOM: usize = 96 * PAGE_ROOM;
/// Without a recorder, this many empty pages are kept, so that each batch need not allocate anew.
const SPARE_ON_HEAP: usize = 8;

/// A page of spans that share a resource.
#[derive(Debug)]
struct Segment {
    page: Page,
    resource: Arc<[u8]>,
    count: usize,
    /// Takes no more spans.
    closed: bool,
}

/// The spans of one priority, oldest first.
#[derive(Debug, Default)]
struct Fifo {
    segments: VecDeque<Segment>,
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
    pub(super) has_notes: bool,
}

#[derive(Debug)]
pub(super) struct Queue {
    notes: Fifo,
    ordinary: Fifo,
    /// Pages that are empty again.
    spare: Vec<Page>,
    room: usize,
    ordinary_room: usize,
    most_ordinary: usize,
    /// How many of the queued spans are outside the recorder, and would die with this process.
    on_heap: usize,
    delivered: u64,
    lost: u64,
    /// How many of the lost spans the collector has been told of, by the metric.
    lost_reported: u64,
    loss_record: Option<LossRecord>,
    /// The resource that the recorder's spans are read with. Those of a dead worker stay out of it.
    recorded_resource: Option<Arc<[u8]>>,
    lanes: Arc<Lanes>,
    /// The resource of the spans in the lanes, once those have been opened.
    lanes_resource: Option<Arc<[u8]>>,
}

impl Queue {
    pub(super) fn new(most_ordinary: Option<usize>, batch: usize) -> Self {
        // One batch may be on its way while the next fills.
        let spare = most_ordinary.map_or(usize::MAX, |most| most.saturating_sub(batch.saturating_mul(2)));
        Self {
            notes: Fifo::default(),
            ordinary: Fifo::default(),
            spare: Vec::new(),
            room: ROOM,
            ordinary_room: ORDINARY_ROOM,
            most_ordinary: most_ordinary.unwrap_or(usize::MAX),
            on_heap: 0,
            delivered: 0,
            lost: 0,
            lost_reported: 0,
            loss_record: None,
            recorded_resource: None,
            lanes: Arc::new(Lanes::new(spare)),
            lanes_resource: None,
        }
    }

    pub(super) fn lanes(&self) -> Arc<Lanes> {
        self.lanes.clone()
    }

    /// Lets further spans of `resource`, which is the same in every call, go to the lanes if there are many.
    pub(super) fn open_lanes_if_busy(&mut self, resource: &Arc<[u8]>) {
        if self.ordinary.count >= LANE_LEN {
            self.lanes_resource.get_or_insert_with(|| resource.clone());
            self.lanes.set_open(true);
        }
    }

    pub(super) fn empty_lane(&mut self, lane: &Lane) {
        if let Some(resource) = self.lanes_resource.clone() {
            lane.empty(|record| self.push(&resource, record, false));
        }
    }

    pub(super) fn empty_lanes(&mut self) {
        for lane in self.lanes().all() {
            self.empty_lane(lane);
        }
    }

    pub(super) fn use_recorder(&mut self, resource: &Arc<[u8]>) {
        self.recorded_resource = Some(resource.clone());
        self.ordinary_room = self.ordinary_room.max(spans::pages_left() * 3 / 4 * PAGE_ROOM);
        self.room = self.room.max(2 * self.ordinary_room);
        self.loss_record = self.loss_record.take().or_else(LossRecord::new);
        self.spare.clear();
        for segment in self.notes.segments.iter_mut().chain(&mut self.ordinary.segments) {
            segment.closed = true;
        }
    }

    pub(super) fn has_notes(&self) -> bool {
        self.notes.count > 0
    }

    /// Whether every queued span would outlive this process.
    pub(super) fn is_in_recorder(&self) -> bool {
        self.on_heap == 0
    }

    /// The figures if this process ends now. With `handover`, another delivers what is in the recorder.
    pub(super) fn delivery(&mut self, handover: bool) -> Delivery {
        self.empty_lanes();
        let left_behind = if handover { self.on_heap } else { self.len() };
        Delivery {
            delivered: self.delivered,
            lost: self.lost + left_behind as u64,
            handed_over: (self.len() - left_behind) as u64,
        }
    }

    pub(super) fn set_lost_reported(&mut self, count: u64) {
        self.lost_reported = count.min(self.lost);
        self.record_losses();
    }

    /// Tells whoever reads the recorder how many spans nobody else will have counted.
    fn record_losses(&mut self) {
        if let Some(record) = &mut self.loss_record {
            record.set(self.lost - self.lost_reported + self.on_heap as u64);
        }
    }

    fn fifo(&mut self, note: bool) -> &mut Fifo {
        if note { &mut self.notes } else { &mut self.ordinary }
    }

    pub(super) fn push(&mut self, resource: &Arc<[u8]>, record: Record<'_>, note: bool) {
        let allowed = note || self.ordinary.count < self.most_ordinary;
        let stored = allowed
            && (self.append(resource, record, note)
                || (self.add_segment(resource, record.len(), note) && self.append(resource, record, note)));
        self.lost += u64::from(!stored);
        self.record_losses();
    }

    /// Adds the record to the last segment, if that takes it.
    fn append(&mut self, resource: &Arc<[u8]>, record: Record<'_>, note: bool) -> bool {
        let fifo = if note { &mut self.notes } else { &mut self.ordinary };
        let Some(last) = fifo.segments.back_mut() else { return false };
        if last.closed || !Arc::ptr_eq(&last.resource, resource) || !last.page.push(record) {
            return false;
        }
        last.count += 1;
        fifo.count += 1;
        self.on_heap += usize::from(!last.page.is_shared());
        true
    }

    fn add_segment(&mut self, resource: &Arc<[u8]>, len: usize, note: bool) -> bool {
        let size = len.max(PAGE_ROOM);
        let too_full = |queue: &Self| queue.notes.size + queue.ordinary.size + size > queue.room;
        while note && too_full(self) && self.give_up_newest_ordinary_page() {}
        if too_full(self) || (!note && self.ordinary.size + size > self.ordinary_room) {
            return false;
        }
        let foreign = self.recorded_resource.as_ref().is_some_and(|own| !Arc::ptr_eq(own, resource));
        let mut page = if foreign || size > PAGE_ROOM {
            Page::on_heap(size)
        } else {
            let mut page = self.spare.pop().unwrap_or_else(Page::new);
            if note && !page.is_shared() {
                self.trade_for_shared(&mut page);
            }
            page
        };
        page.set_notes(note);
        let fifo = self.fifo(note);
        fifo.size += page.size();
        fifo.segments.push_back(Segment { page, resource: resource.clone(), count: 0, closed: false });
        true
    }

    /// When the recorder is full, ordinary spans move to this empty page on the heap and leave theirs to notes.
    fn trade_for_shared(&mut self, page: &mut Page) {
        let Some(segment) = self.ordinary.segments.iter_mut().rfind(|segment| segment.page.is_shared())
        else {
            return;
        };
        page.set_notes(false);
        for record in spans::records(segment.page.bytes()) {
            page.push(record);
        }
        mem::swap(page, &mut segment.page);
        page.forget(page.bytes().len());
        self.on_heap += segment.count;
    }

    fn give_up_newest_ordinary_page(&mut self) -> bool {
        let unsent = self.ordinary.count - self.ordinary.sending;
        let Some(segment) = self.ordinary.segments.pop_back_if(|segment| segment.count <= unsent) else {
            return false;
        };
        self.ordinary.count -= segment.count;
        self.lost += segment.count as u64;
        self.on_heap -= if segment.page.is_shared() { 0 } else { segment.count };
        self.recycle(segment.page, false);
        true
    }

    fn recycle(&mut self, mut page: Page, note: bool) {
        self.fifo(note).size -= page.size();
        page.forget(page.bytes().len());
        let worth_keeping = !spans::is_on() && page.size() == PAGE_ROOM && self.spare.len() < SPARE_ON_HEAP;
        if page.is_shared() || worth_keeping {
            self.spare.push(page);
        }
    }

    fn forget_sent(&mut self, note: bool) {
        loop {
            let fifo = if note { &mut self.notes } else { &mut self.ordinary };
            let Some(segment) = fifo.segments.front_mut().filter(|_| fifo.sending > 0) else { break };
            let count = segment.count.min(fifo.sending);
            let len = spans::records(segment.page.bytes()).take(count).map(|record| record.len()).sum();
            segment.page.forget(len);
            segment.count -= count;
            fifo.sending -= count;
            fifo.count -= count;
            self.on_heap -= if segment.page.is_shared() { 0 } else { count };
            if let Some(segment) = fifo.segments.pop_front_if(|segment| segment.count == 0) {
                self.recycle(segment.page, note);
            }
        }
    }
}

impl Backlog for Queue {
    type Batch = Batch;

    const SIGNAL: Signal = Signal::Traces;

    fn len(&self) -> usize {
        self.notes.count + self.ordinary.count
    }

    fn is_filling(&self) -> bool {
        self.ordinary.size > self.ordinary_room / 4
    }

    /// Notes go first.
    fn batch(&mut self, most: usize, bytes: usize) -> Option<(Batch, usize)> {
        self.empty_lanes();
        let resource = self.notes.segments.front().or(self.ordinary.segments.front())?.resource.clone();
        let (mut records, mut left) = (Vec::new(), most);
        for fifo in [&mut self.notes, &mut self.ordinary] {
            fifo.sending = 0;
            let segments =
                fifo.segments.iter().take_while(|segment| Arc::ptr_eq(&segment.resource, &resource));
            for record in segments.flat_map(|segment| spans::records(segment.page.bytes())).take(left) {
                if !records.is_empty() && records.len() + record.len() > bytes {
                    break;
                }
                record.append_to(&mut records);
                fifo.sending += 1;
            }
            left -= fifo.sending;
        }
        let size = records.len();
        Some((Batch { resource, records, has_notes: self.notes.sending > 0 }, size))
    }

    fn settle(&mut self, rejected: u64) {
        let sent = (self.notes.sending + self.ordinary.sending) as u64;
        self.lost += rejected.min(sent);
        self.delivered += sent.saturating_sub(rejected);
        self.forget_sent(true);
        self.forget_sent(false);
        if self.ordinary.count < LANE_LEN {
            self.lanes.set_open(false);
            self.empty_lanes();
        }
        self.record_losses();
    }

    fn lost(&self) -> u64 {
        self.lost
    }
}
