//! The reader, on memory that is laid out here by hand. A change that breaks these needs a new `LAYOUT`.

use std::time::{Duration, SystemTime};

use proptest::prelude::*;

use super::{
    Holds, PAGE, WORD,
    header::{CRASH, INDEX, LAST_SEEN, MAGIC, NEAR_LIMIT, PANIC, RESOURCE},
    recovery::{self, Death, Recovered},
    requests::REQUEST_WORDS,
    spans::{self, CELL_WORDS},
};

const SECOND: u64 = 1_000_000_000;
pub(crate) const TRACE: u128 = 0xabc;

/// A recorder as a worker would leave it: the header, and one page of each kind.
#[derive(Clone)]
pub(crate) struct Image {
    pub(crate) bytes: Vec<u8>,
    /// Where something has been written, which is where damage is most telling.
    written: Vec<usize>,
    requests: usize,
    cells: usize,
}

pub(crate) fn framed(scope: &[u8], span: &[u8]) -> Vec<u8> {
    [&(scope.len() as u32).to_le_bytes(), &(span.len() as u32).to_le_bytes(), scope, span].concat()
}

impl Image {
    /// The worker's clock began at 1,000 s of Unix time.
    pub(crate) fn new() -> Self {
        let mut image = Self { bytes: vec![0; 4 * PAGE], written: Vec::new(), requests: 0, cells: 0 };
        image.block(0, MAGIC, &(1000 * SECOND).to_ne_bytes());
        image.block(INDEX * WORD, 3, &[]);
        for holds in [Holds::Requests, Holds::Cells, Holds::Spans] {
            image.block(holds as usize * PAGE, holds as u64, &[]);
        }
        image
    }

    fn block(&mut self, at: usize, head: u64, body: &[u8]) {
        let bytes = [&head.to_ne_bytes(), body].concat();
        self.bytes[at..][..bytes.len()].copy_from_slice(&bytes);
        self.written.extend(at..at + bytes.len());
    }

    pub(crate) fn panic(&mut self, second: u64, text: &str) {
        self.block(
            PANIC.start * WORD,
            8 + text.len() as u64,
            &[&(second * SECOND).to_ne_bytes(), text.as_bytes()].concat(),
        );
    }

    pub(crate) fn resource(&mut self, resource: &[u8]) {
        self.block(RESOURCE * WORD, resource.len() as u64, resource);
    }

    /// A traced request that began at that second of the worker's clock.
    pub(crate) fn request(&mut self, path: &str, span: u64, second: u64, running: bool) {
        self.requests += 1;
        let head = u64::from_le_bytes([1 | 4, 0, 0, path.len() as u8, 0, 0, 0, 0]).to_ne_bytes();
        let ids = [&TRACE.to_le_bytes()[..], &span.to_le_bytes(), &[0; 8]].concat();
        let record = [&head[..], &(second * SECOND).to_le_bytes(), &ids, path.as_bytes()].concat();
        self.block(2 * PAGE - self.requests * REQUEST_WORDS * WORD, running.into(), &record);
    }

    pub(crate) fn open(&mut self, record: &[u8]) {
        self.cells += 1;
        self.block(3 * PAGE - self.cells * CELL_WORDS * WORD, record.len() as u64, record);
    }

    pub(crate) fn finished(&mut self, acknowledged: &[u8], waiting: &[u8]) {
        let (start, end) = (acknowledged.len() as u64, (acknowledged.len() + waiting.len()) as u64);
        self.block(3 * PAGE + WORD, start | end << 31, &[acknowledged, waiting].concat());
    }

    /// A copy with a few bytes changed, moved or cut off.
    pub(crate) fn damaged(&self, random: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for _ in 0..1 << random.u8(..5) {
            let [at, from] = [(); 2].map(|()| self.written[random.usize(..self.written.len())]);
            let len = random.usize(1..=64).min(bytes.len() - at.max(from));
            match random.u8(..6) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = random.u8(..),
                2 => bytes[at] = bytes[at].wrapping_add_signed(random.i8(-2..=2)),
                3 => bytes[at..at + len.min(8)].fill([0, 0x7f, 0x80, 0xff][random.usize(..4)]),
                4 => bytes.copy_within(from..from + len, at),
                _ => random.fill(&mut bytes[at..at + len]),
            }
        }
        bytes.truncate(if random.u8(..20) == 0 { random.usize(..bytes.len()) } else { usize::MAX });
        bytes
    }
}

/// As after a death at second 10 of the worker's clock.
pub(crate) fn read(bytes: &[u8], exit: &str) -> Result<Recovered, String> {
    let at = SystemTime::UNIX_EPOCH + Duration::from_secs(1010);
    recovery::read(bytes, &Death { exit: Some((exit.to_owned(), at)), ..Death::default() })
}

#[test]
fn each_record_becomes_a_note_and_the_running_ones_come_first() {
    let mut image = Image::new();
    image.request("/waits", 1, 2, false);
    image.request("/runs", 2, 7, true);

    let notes = read(&image.bytes, "SIGKILL").unwrap().notes;
    let facts =
        notes.iter().map(|it| (&*it.request.as_ref().unwrap().path, it.elapsed.as_secs(), it.blocked));
    assert_eq!(facts.collect::<Vec<_>>(), [("/runs", 3, true), ("/waits", 8, false)]);
    assert_eq!((notes[0].worker_index, notes[0].ids().unwrap().trace), (3, TRACE));
}

#[test]
fn request_that_was_answered_before_the_death_keeps_its_cause() {
    let mut image = Image::new();
    image.request("/late", 1, 2, false);
    image.bytes[2 * PAGE - REQUEST_WORDS * WORD + WORD + 5] = 1;

    let note = read(&image.bytes, "SIGKILL").unwrap().notes.remove(0);
    assert_eq!((note.cause, note.worker_exit.as_deref()), (crate::Cause::Timeout, Some("SIGKILL")));
}

#[test]
fn panic_is_told_only_after_an_abort_and_to_requests_that_ran_when_it_happened() {
    let mut image = Image::new();
    image.panic(5, "oh (at no) (at src/a.rs:12:3)");
    for (id, at, ran) in [(1, 2, true), (2, 7, true), (3, 2, false)] {
        image.request("/", id, at, ran);
    }
    let told = |exit| read(&image.bytes, exit).unwrap().notes.into_iter().filter(|note| note.panic.is_some());

    assert_eq!(told("SIGKILL").count(), 0);
    let [note] = &told("SIGABRT").collect::<Vec<_>>()[..] else { panic!("not exactly one") };
    let place = note.location().unwrap();
    assert_eq!(
        (note.ids().unwrap().span, place.file.as_deref(), place.line),
        (1, Some("src/a.rs"), Some(12))
    );
}

#[test]
fn fault_that_the_worker_survived_is_not_blamed_for_its_death() {
    let ending = |last_seen| {
        let mut image = Image::new();
        image.block(CRASH.start * WORD, 32, &[5 * SECOND, 11, 1, 0x1000].map(u64::to_ne_bytes).concat());
        image.block(LAST_SEEN * WORD, last_seen * SECOND, &[]);
        image.block(NEAR_LIMIT * WORD, 1, &[]);
        let left = recovery::read(&image.bytes[..], &Death::default()).unwrap();
        (left.exit, left.stacks)
    };
    assert_eq!(ending(5), ("SIGSEGV".to_owned(), vec![vec![vec![0x1000]]]));
    assert_eq!(ending(9), ("killed near the memory limit".to_owned(), vec![]));
}

#[test]
fn id_and_route_can_come_late_and_keep_each_other() {
    let (_, mut record) = super::requests::new_page().next().unwrap();
    record.set_request_id(&[b'x'; 100]);
    assert!(record.add_route("/users/{id}") && !record.add_route("/other"));
    record.set_request_id(b"generated");

    let request = record.request().unwrap();
    assert_eq!((request.id.as_deref(), request.route.as_deref()), (Some("generated"), Some("/users/{id}")));
}

#[test]
fn acknowledged_spans_are_left_out() {
    let mut image = Image::new();
    image.finished(&framed(b"scope", b"sent"), &framed(b"scope", b"waiting"));
    assert_eq!(read(&image.bytes, "SIGKILL").unwrap().finished, [(framed(b"scope", b"waiting"), false)]);
}

#[test]
fn untouched_memory_is_empty_and_another_layout_is_named() {
    assert!(read(&vec![0; 2 * PAGE], "SIGKILL").unwrap().notes.is_empty());
    let mut image = Image::new();
    image.block(0, MAGIC | 0xff, &[]);
    assert!(read(&image.bytes, "SIGKILL").unwrap_err().contains("version 255"));
    image.block(0, !MAGIC, &[]);
    assert!(read(&image.bytes, "SIGKILL").unwrap_err().contains("damaged"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn records_that_were_cut_anywhere_give_the_whole_ones_before_the_cut(
        spans in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..8),
        cut in 0..400usize,
    ) {
        let bytes: Vec<u8> = spans.iter().flat_map(|span| framed(b"scope", span)).collect();
        let mut end = 0;
        let whole = spans.iter().take_while(|span| {
            end += framed(b"scope", span).len();
            end <= cut
        });
        prop_assert!(spans::records(&bytes[..cut.min(bytes.len())]).map(|record| record.span).eq(whole));
    }
}
