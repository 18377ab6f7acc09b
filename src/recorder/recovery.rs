//! Reads what a worker left in its recorder. Nothing in there is trusted.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use super::{Holds, MAGIC, PAGE_WORDS, PANIC_WORDS, WORD, requests};
use crate::note::{Cause, Frame, Note};

const PAGE: usize = PAGE_WORDS * WORD;

/// What a worker had not finished or delivered.
#[derive(Debug)]
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
pub(crate) struct Recovered {
    /// When it died.
    pub(crate) at: SystemTime,
    /// A note for each request in flight, those that were running on a thread first.
    pub(crate) notes: Vec<Note>,
    pub(crate) resource: Vec<u8>,
    /// The record of each open span.
    pub(crate) open: Vec<Vec<u8>>,
    /// Runs of records of finished spans, and whether they belong to notes.
    pub(crate) finished: Vec<(Vec<u8>, bool)>,
}

/// Who died, how and when.
#[derive(Clone, Debug)]
pub(crate) struct Death {
    pub(crate) index: usize,
    pub(crate) exit: String,
    pub(crate) at: SystemTime,
}

/// A block's head and body.
fn block(bytes: &[u8]) -> (u64, &[u8]) {
    bytes.split_first_chunk().map_or((0, &[]), |(head, body)| (u64::from_ne_bytes(*head), body))
}

/// The content of a block whose head is its length.
fn filled(bytes: &[u8]) -> &[u8] {
    let (len, body) = block(bytes);
    usize::try_from(len).ok().and_then(|len| body.get(..len)).unwrap_or_default()
}

/// Reads `memory` up to its first unused page. The error says why it cannot be read at all.
pub(crate) fn read(mut memory: impl Read, death: &Death) -> Result<Recovered, String> {
    let mut page = vec![0; PAGE];
    memory.read_exact(&mut page).map_err(|error| error.to_string())?;
    let mut remains =
        Recovered { at: death.at, notes: vec![], resource: vec![], open: vec![], finished: vec![] };
    let (magic, rest) = block(&page);
    match magic {
        MAGIC => {}
        0 => return Ok(remains),
        _ if magic >> 8 == MAGIC >> 8 => {
            return Err(format!(
                "its layout has version {}, and this supervisor reads {}",
                magic as u8, MAGIC as u8
            ));
        }
        _ => return Err("its header is damaged".to_owned()),
    }
    let (clock_offset, rest) = block(rest);
    let (panic, resource) = rest.split_at(PANIC_WORDS * WORD);
    // A process that ended in any other way had survived its last panic.
    let (panicked_at, panic) = block(if death.exit == "SIGABRT" { filled(panic) } else { &[] });
    let panic = String::from_utf8_lossy(panic).into_owned();
    let panic = (panicked_at, &*panic);
    remains.resource = filled(resource).to_vec();

    while memory.read_exact(&mut page).is_ok() {
        match block(&page) {
            (0, _) => break,
            (holds, cards) if holds == Holds::Cards as u64 => {
                let cards = cards.rchunks_exact(requests::CARD_WORDS * WORD);
                remains.notes.extend(cards.filter_map(|card| note(card, clock_offset, panic, death)));
            }
            #[cfg(feature = "otel")]
            (holds, cells) if holds == Holds::Cells as u64 => {
                let cells = cells.rchunks_exact(super::spans::CELL_WORDS * WORD).map(filled);
                remains.open.extend(cells.filter(|record| !record.is_empty()).map(<[u8]>::to_vec));
            }
            #[cfg(feature = "otel")]
            (holds, spans) if holds == Holds::Spans as u64 => {
                let (head, body) = block(spans);
                let (start, end, notes) = super::spans::read_page_head(head);
                let records = body.get(start..end).filter(|records| !records.is_empty());
                remains.finished.extend(records.map(|records| (records.to_vec(), notes)));
            }
            _ => {}
        }
    }
    remains.notes.sort_by_key(|note| !note.blocked);
    Ok(remains)
}

fn note(card: &[u8], clock_offset: u64, (panicked_at, panic): (u64, &str), death: &Death) -> Option<Note> {
    let (running, rest) = block(card);
    let (head, body) = block(rest);
    let (started, cause, request) = requests::read(head, body)?;
    let saw_panic = !panic.is_empty() && started <= panicked_at;
    let started = SystemTime::UNIX_EPOCH + Duration::from_nanos(started.wrapping_add(clock_offset));
    let mut note = Note::new(cause, Some(request), death.at.duration_since(started).unwrap_or_default());
    note.at = death.at;
    note.no_stack = (cause != Cause::WorkerDied).then_some("the worker died before it had written this note");
    note.blocked = running != 0;
    note.worker_index = death.index;
    note.worker_exit = Some(death.exit.clone());
    if note.blocked && saw_panic {
        note.panic = Some(panic.to_owned());
        note.stacks.extend(panic_location(panic).map(|frame| vec![frame]));
    }
    Some(note)
}

/// The place in a panic's text, which ends in `(at file:line:column)`.
fn panic_location(text: &str) -> Option<Frame> {
    let (_, place) = text.rsplit_once(" (at ")?;
    let (file, line) = place.rsplit_once(':')?.0.rsplit_once(':')?;
    Some(Frame {
        function: String::new(),
        file: Some(file.to_owned()),
        line: line.parse().ok(),
        application: true,
    })
}
