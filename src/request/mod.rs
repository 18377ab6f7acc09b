//! The requests in flight, and who may answer each.
//!
//! A request has a slot in the table from its start until its future and every note about it are
//! done with it. The slot's lock decides each race: whoever moves it out of flight answers.

pub(crate) mod budget;
pub(crate) mod cap;
pub(crate) mod entry;
pub(crate) mod events;
pub(crate) mod group;
mod handle;
pub(crate) mod head;
pub(crate) mod live;
pub(crate) mod panic;
pub(crate) mod reply;
pub(crate) mod report;
pub(crate) mod reporter;
pub(crate) mod sink;
pub(crate) mod table;
pub(crate) mod tally;
pub(crate) mod threads;
pub(crate) mod watchdog;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering},
    task::Waker,
    thread,
    time::Duration,
};

use bytes::Bytes;
pub(crate) use handle::RequestHandle;
use http::Response;

use self::{
    entry::{Entry, PollAction, Stage},
    report::PendingNote,
    table::Slot,
};
use crate::{
    note::Cause,
    request::{
        budget::Budget,
        events::{RequestEvent, RequestState},
        group::RequestGroup,
        head::Head,
        sink::{Peer, Trace},
    },
    util::clock::Nanos,
};

/// A server's way to answer a request whose own thread cannot. None of these may block.
pub(crate) trait Answerer: Send + Sync {
    fn peer(&self) -> &Peer;
    /// Sends `response`, unless another has been begun.
    fn answer(&self, response: Response<Bytes>);
    /// Closes the connection if no thread has been free to send that response.
    fn close_if_unanswered(&self);
    /// The drain is not to wait for this request's thread any longer.
    fn abandon(&self);
    /// The response listens for the shutdown notice; if `watching`, on behalf of its connection.
    fn subscribe(&self, watching: bool);
}

/// What a request starts with.
#[derive(Clone, Copy)]
pub(crate) struct Start<'a> {
    pub(crate) worker: &'a Arc<RequestGroup>,
    pub(crate) budget: Budget,
    /// The budget is the layer's own, and not the worker's `service_timeout`.
    pub(crate) own_budget: bool,
    pub(crate) wait: Option<Nanos>,
    pub(crate) head: &'a Head<'a>,
    pub(crate) response: Option<&'a Arc<Response<Bytes>>>,
}

/// The future's hold on a slot.
#[derive(Debug)]
pub(crate) struct Flight(&'static Slot);

impl Flight {
    #[inline(always)]
    pub(crate) fn start(
        start: Start<'_>,
        answerer: Option<Arc<dyn Answerer>>,
        trace: Option<&Arc<dyn Trace>>,
    ) -> Self {
        let slot = table::take();
        let mut entry = slot.entry.lock();
        if !entry.has_terms(start.worker, start.response) {
            let replaced = entry.replace_terms(start.worker, start.response);
            drop(entry);
            drop(replaced);
            entry = slot.entry.lock();
        }
        // A free slot has neither.
        if answerer.is_some() {
            entry.answerer = answerer;
        }
        if trace.is_some() {
            entry.trace = trace.cloned();
        }
        entry.start(start);
        slot.generation.store(slot.generation.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        let due = entry.due;
        drop(entry);
        RequestHandle::of(slot).schedule(due, start.worker);
        Self(slot)
    }

    #[inline]
    pub(crate) fn ticket(&self) -> RequestHandle {
        RequestHandle::of(self.0)
    }

    /// Runs the service's code as this request's, where the watchdog can see which thread has it.
    #[inline]
    pub(crate) fn run<T>(&self, trace: Option<&dyn Trace>, work: impl FnOnce() -> T) -> thread::Result<T> {
        let _running = threads::enter(self.0);
        // Unwind safety: after a panic the service's future is only dropped.
        catch_unwind(AssertUnwindSafe(|| {
            let _scope = trace.map(Scope::enter);
            work()
        }))
    }

    /// What the watchdog wants of the next poll, if anything.
    #[inline]
    pub(crate) fn errand(&self) -> Option<PollAction> {
        self.0.is_alerted().then(|| self.0.with(Entry::begin_errand)).flatten()
    }

    /// Leaves the waker for the watchdog. False if there is an errand already.
    #[inline]
    pub(crate) fn park(&self, waker: &Waker) -> bool {
        let mut entry = self.0.entry.lock();
        // tonic's server keeps `grpc-timeout` too, and answers CANCELLED if this poll leaves the
        // request to the watchdog.
        if entry.card.is_grpc() && entry.worker().now() >= entry.deadline() {
            drop(entry);
            self.0.with(|entry| entry.ring(entry.worker().now()));
            return false;
        }
        match &mut entry.waker {
            Some(parked) => parked.clone_from(waker),
            none => *none = Some(waker.clone()),
        }
        !entry.has_errand()
    }

    /// Claims the request for the service's own response, and frees its slot. The flight comes back if
    /// it has been failed first, or if its end has still to be recorded: `landing` tells which.
    #[inline]
    pub(crate) fn land(self) -> Option<Self> {
        let slot = self.0;
        let mut entry = slot.entry.lock();
        if entry.verdict().is_some() {
            return Some(self);
        }
        if entry.trace.is_some() || entry.worker().is_observed() {
            entry.stage = Stage::Landed;
            return Some(self);
        }
        std::mem::forget(self);
        entry.held = false;
        table::release(slot, entry);
        None
    }

    /// `None` unless the request has landed.
    #[inline]
    pub(crate) fn landing(&self) -> Option<Landing> {
        let entry = self.0.entry.lock();
        let observed = entry.worker().is_observed();
        (entry.stage == Stage::Landed).then(|| Landing {
            elapsed: entry.elapsed(),
            reported: entry.cases > 0,
            observed,
        })
    }

    /// Opens a case, unless the request has been failed first. Every cause but slowness ends it.
    pub(crate) fn open_case(&self, cause: Cause) -> Option<PendingNote> {
        let slot = self.0;
        slot.with(|entry| entry.verdict().is_none().then(|| PendingNote::open(slot, entry, cause)))
    }

    /// Goes on after a last poll in which the handler extended its budget.
    pub(crate) fn resume_if_extended(&self) -> bool {
        self.ticket().change(Entry::resume_if_extended).unwrap_or(false)
    }

    /// The response for a request that has been failed.
    pub(crate) fn reply(&self) -> Option<Response<Bytes>> {
        let (verdict, custom) = self.0.with(|entry| (entry.verdict(), entry.response.clone()));
        Some(verdict?.response(custom.as_deref()))
    }

    /// Tells observers of a step that makes no note.
    pub(crate) fn announce(&self, state: RequestState, service: Duration) {
        let Some((events, event)) = self.0.with(|entry| {
            let events = entry.worker().clone();
            let request = entry.card.request()?;
            let (wait, budget) = (entry.wait(), entry.allowed());
            Some((events, RequestEvent { state, request, wait, budget, service, note: None }))
        }) else {
            return;
        };
        events.announce(event);
    }
}

struct Scope<'a>(&'a dyn Trace);

impl<'a> Scope<'a> {
    #[inline]
    fn enter(trace: &'a dyn Trace) -> Self {
        trace.enter();
        Self(trace)
    }
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.exit();
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut entry = self.0.entry.lock();
        entry.held = false;
        table::release(self.0, entry);
    }
}

/// A request that was answered, and whose span and observers do not know yet.
#[derive(Debug)]
pub(crate) struct Landing {
    pub(crate) elapsed: Duration,
    /// The reporter still has a note that must reach the span before it ends.
    pub(crate) reported: bool,
    pub(crate) observed: bool,
}
