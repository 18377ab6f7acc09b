//! A request's card: what a note needs to name it, in a fixed size and written without allocating.

use std::sync::atomic::AtomicU64;

use super::{Holds, PAGE_WORDS, WORD};
use crate::{
    note::{Cause, METHODS, RequestInfo, TraceIds},
    request::head::Head,
    sys::{memory, memory::FixedBlock},
    util::clock::Nanos,
};

/// A word that says which thread runs the request, then the block.
pub(super) const CARD_WORDS: usize = 32;
const BODY: usize = (CARD_WORDS - 2) * WORD;

// The body: the start time, the ids, and the request id, the path and the route end to end.
const IDS: usize = 8;
const TEXT: usize = IDS + 32;
const ROOM: usize = BODY - TEXT;
const LONGEST_ID: usize = 64;
const LONGEST_ROUTE: usize = 96;

/// What a request can have been answered for. A card has its place here, or 0 while it has no answer.
const ANSWERS: [Cause; 6] =
    [Cause::WorkerDied, Cause::Timeout, Cause::Expired, Cause::Panic, Cause::Shutdown, Cause::Cancelled];

// The head, by byte: flags, the method, the lengths of the three texts, and the answer.
const IN_USE: u8 = 1;
const GRPC: u8 = 2;
/// The ids are those of a server span.
const TRACED: u8 = 4;
/// The ids are the hex digits of a trace id, as a `traceparent` header had them.
const QUOTED: u8 = 8;
const JOB: u8 = 16;

#[derive(Debug)]
pub(crate) struct RequestRecord(FixedBlock<{ CARD_WORDS - 1 }>);

/// A page of new cards, each with its word for the running thread; shared while the recorder has room.
pub(crate) fn new_page() -> impl Iterator<Item = (&'static AtomicU64, RequestRecord)> {
    let page = super::page(Holds::Cards).unwrap_or_else(|| vec![0; PAGE_WORDS - 1].leak());
    // From the end, which puts cards on cache lines of their own.
    let (_, cards) = page.as_rchunks_mut::<CARD_WORDS>();
    cards
        .iter_mut()
        .rev()
        .map(|[running, rest @ ..]| (memory::share(running), RequestRecord(FixedBlock::over(rest))))
}

/// Copies as much of `text` as fits, and returns how much that was.
#[inline(always)]
fn put(text: &[u8], room: &mut [u8]) -> usize {
    let len = text.len().min(room.len());
    if len > 0 {
        room[..len].copy_from_slice(&text[..len]);
    }
    len
}

impl RequestRecord {
    #[inline(always)]
    pub(crate) fn write(&mut self, started: Nanos, head: &Head<'_>, ids: Option<&TraceIds>) {
        let body = self.0.body_mut();
        body[..IDS].copy_from_slice(&started.to_le_bytes());
        let mut flags = IN_USE | if head.known.grpc { GRPC } else { 0 } | if head.is_job() { JOB } else { 0 };
        if let Some(ids) = ids.filter(|ids| ids.trace != 0) {
            body[IDS..IDS + 16].copy_from_slice(&ids.trace.to_le_bytes());
            body[IDS + 16..IDS + 24].copy_from_slice(&ids.span.to_le_bytes());
            body[IDS + 24..TEXT].copy_from_slice(&ids.parent.to_le_bytes());
            flags |= TRACED;
        } else if let Some([_, _, b'-', digits @ .., b'-']) =
            head.known.traceparent.and_then(|value| value.as_bytes().first_chunk::<36>())
        {
            body[IDS..TEXT].copy_from_slice(digits);
            flags |= QUOTED;
        }
        let (text, route) = (&mut body[TEXT..], head.route.len().min(LONGEST_ROUTE));
        let id = put(head.request_id(), &mut text[..LONGEST_ID]);
        let path = put(head.uri.path().as_bytes(), &mut text[id..ROOM - route]);
        put(&head.route.as_bytes()[..route], &mut text[id + path..]);
        self.publish([flags, head.method_index() as u8, id as u8, path as u8, route as u8, 0, 0, 0]);
    }

    /// Adds the route to a card that has none, over the end of the path if need be.
    pub(crate) fn add_route(&mut self, route: &str) -> bool {
        let [flags, method, id, path, 0, ..] = self.head() else { return false };
        let route = &route.as_bytes()[..route.len().min(LONGEST_ROUTE)];
        let path = usize::from(path).min(ROOM - usize::from(id) - route.len());
        put(route, &mut self.0.body_mut()[TEXT + usize::from(id) + path..]);
        self.publish([flags, method, id, path as u8, route.len() as u8, 0, 0, 0]);
        true
    }

    /// Says why the request ended, in case the worker dies before the note is out.
    pub(crate) fn set_cause(&mut self, cause: Cause) {
        let mut head = self.head();
        head[5] = ANSWERS.iter().position(|answer| *answer == cause).unwrap_or(0) as u8;
        self.publish(head);
    }

    /// Takes the request from the supervisor's sight. This process can still read it.
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.0.publish(self.0.head() & !u64::from(IN_USE));
    }

    #[inline]
    fn head(&self) -> [u8; 8] {
        self.0.head().to_le_bytes()
    }

    #[inline]
    fn publish(&mut self, head: [u8; 8]) {
        self.0.publish(u64::from_le_bytes(head));
    }

    #[cfg(feature = "otel")]
    pub(crate) fn method(&self) -> usize {
        self.head()[1].into()
    }

    #[inline]
    pub(crate) fn is_grpc(&self) -> bool {
        self.head()[0] & GRPC != 0
    }

    pub(crate) fn request(&self) -> Option<RequestInfo> {
        read(self.0.head() | u64::from(IN_USE), self.0.body()).map(|(_, _, request)| request)
    }
}

/// The start time, the cause of its note and the request, from a head and a body that may be any bytes.
pub(super) fn read(head: u64, body: &[u8]) -> Option<(Nanos, Cause, RequestInfo)> {
    let [flags, method, id, path, route, answer, 0, 0] = head.to_le_bytes() else { return None };
    (flags & IN_USE != 0).then_some(())?;
    let (started, rest) = body.split_first_chunk::<IDS>()?;
    let (ids, mut rest) = rest.split_first_chunk::<32>()?;
    let mut text =
        |len: u8| rest.split_off(..usize::from(len)).map(|text| String::from_utf8_lossy(text).into_owned());
    let (id, path, route) = (text(id)?, text(path)?, text(route)?);
    let ids = if flags & TRACED != 0 {
        Some(TraceIds {
            trace: u128::from_le_bytes(*ids.first_chunk()?),
            span: u64::from_le_bytes(*ids[16..].first_chunk()?),
            parent: u64::from_le_bytes(*ids.last_chunk()?),
        })
    } else {
        let digits =
            str::from_utf8(ids).ok().filter(|_| flags & QUOTED != 0 && ids.iter().all(u8::is_ascii_hexdigit));
        digits.and_then(|hex| u128::from_str_radix(hex, 16).ok()).map(|trace| TraceIds {
            trace,
            span: 0,
            parent: 0,
        })
    };
    let request = RequestInfo {
        method: METHODS.get(usize::from(method))?,
        route: Some(route).filter(|route| !route.is_empty()),
        path,
        id: Some(id).filter(|id| !id.is_empty()),
        grpc: flags & GRPC != 0,
        job: flags & JOB != 0,
        ids: ids.filter(|ids| ids.trace != 0),
    };
    Some((Nanos::from_le_bytes(*started), *ANSWERS.get(usize::from(answer))?, request))
}
