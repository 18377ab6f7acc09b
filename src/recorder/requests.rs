//! A request's record: what a note needs to name it, in a fixed size and written without allocating.

use std::sync::atomic::AtomicU64;

use super::{Holds, PAGE_WORDS, WORD, read_block, stacks};
use crate::{
    note::{Cause, METHODS, RequestInfo, TraceIds},
    sys::{memory, memory::Block},
    util::clock::Nanos,
};

/// A word whose low half is the id of the thread that runs the request, then the block.
pub(super) const REQUEST_WORDS: usize = 32;
const BODY: usize = (REQUEST_WORDS - 2) * WORD;

// The body: the start time, the ids, and the request id, the path and the route end to end.
const IDS: usize = 8;
const TEXT: usize = IDS + 32;
const ROOM: usize = BODY - TEXT;
const LONGEST_ID: usize = 64;
const LONGEST_ROUTE: usize = 96;

/// A record has the place here of the cause that its request ended for, or 0 while it has not ended.
const CAUSES: [Cause; 9] = [
    Cause::WorkerDied,
    Cause::Timeout,
    Cause::Expired,
    Cause::Panic,
    Cause::Shutdown,
    Cause::Cancelled,
    Cause::Stalled,
    Cause::BodyError,
    Cause::Refused,
];

// The head, by byte: flags, the method, the lengths of the three texts, the cause, and in two bytes
// the number of the stack record.
const IN_USE: u8 = 1;
const GRPC: u8 = 2;
/// The ids are those of a server span.
const TRACED: u8 = 4;
/// The ids are the hex digits of a trace id, as a `traceparent` header had them.
const QUOTED: u8 = 8;
const JOB: u8 = 16;

#[derive(Debug)]
pub(crate) struct RequestRecord(Block);

/// A page of new records, each with its word for the running thread; shared while the recorder has room.
pub(crate) fn new_page() -> impl Iterator<Item = (&'static AtomicU64, RequestRecord)> {
    let page = super::page(Holds::Requests).unwrap_or_else(|| vec![0; PAGE_WORDS - 1].leak());
    // From the end, which puts records on cache lines of their own.
    let (_, records) = page.as_rchunks_mut::<REQUEST_WORDS>();
    records
        .iter_mut()
        .rev()
        .map(|[running, rest @ ..]| (memory::share(running), RequestRecord(Block::over(rest))))
}

/// Copies as much of `text` as fits, and returns how much that was.
fn put(text: &[u8], room: &mut [u8]) -> usize {
    let len = text.len().min(room.len());
    room[..len].copy_from_slice(&text[..len]);
    len
}

/// Writes the three texts, of which the path gives way to the others, and returns their lengths.
#[inline]
fn put_texts(id: &[u8], path: &[u8], route: &[u8], room: &mut [u8]) -> [u8; 3] {
    let route = &route[..route.len().min(LONGEST_ROUTE)];
    let id = put(id, &mut room[..LONGEST_ID]);
    let path = put(path, &mut room[id..ROOM - route.len()]);
    [id as u8, path as u8, put(route, &mut room[id + path..]) as u8]
}

/// What a record keeps of a request's head.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary<'a> {
    /// An index into [`METHODS`].
    pub(crate) method: usize,
    pub(crate) grpc: bool,
    pub(crate) job: bool,
    pub(crate) traceparent: &'a [u8],
    pub(crate) id: &'a [u8],
    pub(crate) path: &'a str,
    pub(crate) route: &'a str,
}

impl RequestRecord {
    #[inline]
    pub(crate) fn write(&mut self, started: Nanos, head: Summary<'_>, ids: Option<&TraceIds>) {
        let body = self.0.body_mut();
        body[..IDS].copy_from_slice(&started.to_le_bytes());
        let mut flags = IN_USE | if head.grpc { GRPC } else { 0 } | if head.job { JOB } else { 0 };
        if let Some(ids) = ids.filter(|ids| ids.trace != 0) {
            body[IDS..IDS + 16].copy_from_slice(&ids.trace.to_le_bytes());
            body[IDS + 16..IDS + 24].copy_from_slice(&ids.span.to_le_bytes());
            body[IDS + 24..TEXT].copy_from_slice(&ids.parent.to_le_bytes());
            flags |= TRACED;
        } else if let Some([_, _, b'-', digits @ .., b'-']) = head.traceparent.first_chunk::<36>() {
            body[IDS..TEXT].copy_from_slice(digits);
            flags |= QUOTED;
        }
        let [id, path, route] =
            put_texts(head.id, head.path.as_bytes(), head.route.as_bytes(), &mut body[TEXT..]);
        self.publish([flags, head.method as u8, id, path, route, 0, 0, 0]);
    }

    /// Adds the route to a record that has none, over the end of the path if need be.
    pub(crate) fn add_route(&mut self, route: &str) -> bool {
        let had_none = self.head()[4] == 0;
        if had_none {
            self.replace_texts(None, Some(route.as_bytes()));
        }
        had_none
    }

    /// For an id that middleware inside the layer has generated.
    pub(crate) fn set_request_id(&mut self, id: &[u8]) {
        self.replace_texts(Some(id), None);
    }

    fn replace_texts(&mut self, new_id: Option<&[u8]>, new_route: Option<&[u8]>) {
        let (mut head, mut old) = (self.head(), [0; ROOM]);
        old.copy_from_slice(&self.0.body()[TEXT..]);
        let (id, rest) = old.split_at(head[2].into());
        let (path, rest) = rest.split_at(head[3].into());
        let route = &rest[..head[4].into()];
        // A death in between leaves a request without texts, and never one with the wrong ones.
        head[2..5].fill(0);
        self.publish(head);
        let room = &mut self.0.body_mut()[TEXT..];
        head[2..5].copy_from_slice(&put_texts(new_id.unwrap_or(id), path, new_route.unwrap_or(route), room));
        self.publish(head);
    }

    /// Says why the request ended, in case the worker dies before the note is out.
    pub(crate) fn set_cause(&mut self, cause: Cause) {
        let mut head = self.head();
        head[5] = CAUSES.iter().position(|known| *known == cause).unwrap_or(0) as u8;
        self.publish(head);
    }

    /// Keeps the request's last known stack, innermost frame first, if the recorder has room.
    pub(crate) fn set_stack(&mut self, addresses: &[usize]) {
        let mut head = self.head();
        let number = stacks::write(u16::from_le_bytes([head[6], head[7]]), addresses);
        head[6..].copy_from_slice(&number.to_le_bytes());
        self.publish(head);
    }

    /// Hides the request from whoever recovers. This process can still read it.
    #[inline]
    pub(crate) fn clear(&mut self) {
        let [flags, method, id, path, route, cause, stack @ ..] = self.head();
        self.publish([flags & !IN_USE, method, id, path, route, cause, 0, 0]);
        if stack != [0, 0] {
            stacks::release(u16::from_le_bytes(stack));
        }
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

    /// Empty if it has none.
    pub(crate) fn request_id(&self) -> &[u8] {
        &self.0.body()[TEXT..][..self.head()[2].into()]
    }

    /// What tells its handler from others. A gRPC service is one route, with a path for each method.
    pub(crate) fn route_or_path(&self) -> &[u8] {
        let [flags, _, id, path, route, ..] = self.head();
        let (path, rest) = self.0.body()[TEXT + usize::from(id)..].split_at(path.into());
        if route == 0 || flags & GRPC != 0 { path } else { &rest[..route.into()] }
    }

    /// Whether `path` is the request's, as far as the record has room for that.
    pub(crate) fn has_path(&self, path: &str) -> bool {
        let [_, _, id, kept, route, ..] = self.head().map(usize::from);
        let own = &self.0.body()[TEXT + id..][..kept];
        own == path.as_bytes() || (id + kept + route == ROOM && path.as_bytes().starts_with(own))
    }

    pub(crate) fn request(&self) -> Option<RequestInfo> {
        read_info(self.head(), self.0.body())
    }
}

/// A request that was in flight when its worker died.
#[derive(Debug)]
pub(super) struct StoredRequest {
    pub(super) info: RequestInfo,
    pub(super) started: Nanos,
    pub(super) cause: Cause,
    /// The thread that ran it, or zero.
    pub(super) thread: u32,
    /// Its place among the stack records, from 0.
    pub(super) stack: Option<usize>,
}

/// `None` if the record, which may be any bytes, holds no request.
pub(super) fn read(record: &[u8]) -> Option<StoredRequest> {
    let (running, block) = read_block(record);
    let (head, body) = read_block(block);
    let head @ [flags, _, _, _, _, cause, stack @ ..] = head.to_le_bytes();
    if flags & IN_USE == 0 {
        return None;
    }
    Some(StoredRequest {
        info: read_info(head, body)?,
        started: Nanos::from_le_bytes(*body.first_chunk()?),
        // A cause that only a later release knows must not cost the request its note.
        cause: CAUSES.get(usize::from(cause)).copied().unwrap_or(Cause::WorkerDied),
        thread: running as u32,
        stack: usize::from(u16::from_le_bytes(stack)).checked_sub(1),
    })
}

fn read_info([flags, method, id, path, route, ..]: [u8; 8], body: &[u8]) -> Option<RequestInfo> {
    let (ids, mut rest) = body.get(IDS..)?.split_first_chunk::<32>()?;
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
    Some(RequestInfo {
        method: METHODS.get(usize::from(method))?,
        route: Some(route).filter(|route| !route.is_empty()),
        path,
        id: Some(id).filter(|id| !id.is_empty()),
        grpc: flags & GRPC != 0,
        job: flags & JOB != 0,
        ids: ids.filter(|ids| ids.trace != 0),
    })
}
