//! A future's side of the state machine: the one way in which a handler, a body, a job or a task is polled.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use bytes::Bytes;
use http::{Response, StatusCode};

use super::{
    RequestHandle, blocking,
    blocking::Admission,
    entry::{Entry, Start},
    events::RequestState,
    panic,
    reply::Protocol,
    report::PendingNote,
    sampling,
    sink::{Outcome, Trace},
    state::{Action, Event, Probe},
    table::{self, Slot, Usage},
    tasks,
    threads::Running,
};
use crate::{
    note::{
        Cause, reporter,
        stack::{self, CAPPED, Capture},
    },
    sys::probe,
};

/// Why a poll gave no output.
#[derive(Debug)]
pub(crate) enum Failed {
    /// The request has its verdict, and its note is on the way.
    Noted,
    /// A task panicked, which is for its owner to hear.
    TaskPanic(Box<dyn Any + Send>),
}

/// The future's hold on a slot.
pub(crate) struct InFlight {
    slot: &'static Slot,
    trace: Option<Arc<dyn Trace>>,
    polled: bool,
    /// The last poll was pending or a probe, so the state machine wants to hear of the next frame.
    waited: bool,
}

impl InFlight {
    /// Starts a request or a job, with its span.
    #[inline]
    pub(crate) fn start(start: Start<'_>) -> Self {
        let group = start.group;
        group.adopt_runtime();
        let peer = start.responder.as_ref().map(|responder| responder.peer());
        let trace = group.sink().map(|sink| sink.start(start.head, peer));
        let slot = table::take(Usage::Requests);
        slot.with(|entry| entry.start(start, trace.as_ref()));
        Self { slot, trace, polled: false, waited: false }
    }

    pub(super) fn of_task(slot: &'static Slot) -> Self {
        Self { slot, trace: None, polled: false, waited: false }
    }

    #[inline]
    pub(crate) fn handle(&self) -> RequestHandle {
        RequestHandle::of(self.slot)
    }

    /// Runs the application's code as this entry's, where the watchdog can see which thread has it.
    #[inline]
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T, Failed> {
        let ran = if blocking::applies_to(self.slot) {
            blocking::run(self.slot, |off_runtime| self.run_here(off_runtime, work))
        } else {
            self.run_here(false, work)
        };
        ran.map_err(|payload| self.panicked(payload))
    }

    /// Runs code of our own as this entry's, which needs neither its span nor a thread to block.
    #[inline]
    pub(crate) fn run_own<T>(&self, work: impl FnOnce() -> T) -> T {
        let _running = Running::enter(self.slot, false);
        work()
    }

    /// Like `run`, on a thread that is meant to block.
    pub(crate) fn run_blocking<T>(&self, work: impl FnOnce() -> T) -> thread::Result<T> {
        self.run_here(true, work)
    }

    #[inline(always)]
    fn run_here<T>(&self, off_runtime: bool, work: impl FnOnce() -> T) -> thread::Result<T> {
        let running = Running::enter(self.slot, off_runtime);
        // Unwind safety: after a panic the application's future is only dropped.
        catch_unwind(AssertUnwindSafe(|| {
            let _entered = self.trace.as_deref().map(Entered::new);
            if running.is_outermost() { stack::request_boundary(work) } else { work() }
        }))
    }

    /// Polls the application's future through `inner`, and does what the watchdog has asked for.
    #[inline]
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut inner: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Failed>> {
        if !self.slot.is_alerted() && !blocking::applies_to(self.slot) {
            self.polled = true;
            match self.run_here(false, || inner(cx)) {
                Ok(Poll::Ready(output)) => return Poll::Ready(Ok(output)),
                Err(payload) => return Poll::Ready(Err(self.panicked(payload))),
                Ok(Poll::Pending) if self.park(cx.waker(), false) => return Poll::Pending,
                Ok(Poll::Pending) => {}
            }
        }
        self.poll_alerted(cx, &mut inner)
    }

    /// For an entry that the watchdog wants something of, or whose route blocks.
    #[cold]
    fn poll_alerted<T>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Failed>> {
        if blocking::applies_to(self.slot) {
            match blocking::admit(self.slot, !self.polled, cx.waker()) {
                Admission::Poll => {}
                Admission::Refuse => self.fail(Cause::Refused, None),
                Admission::Wait => return Poll::Pending,
            }
        }
        self.polled = true;
        loop {
            let (action, may_take_stack) = self.slot.with(|entry| Self::ask(entry, Event::Poll));
            let polled = match action {
                Action::Reply => Err(Failed::Noted),
                Action::Probe(probe) => self.probe(probe, may_take_stack, cx.waker(), inner),
                _ => self.run(|| inner(cx)),
            };
            match polled {
                Ok(Poll::Ready(output)) => return Poll::Ready(Ok(output)),
                Err(failed) => return Poll::Ready(Err(failed)),
                Ok(Poll::Pending) if self.park(cx.waker(), action != Action::None) => return Poll::Pending,
                Ok(Poll::Pending) => {}
            }
        }
    }

    /// Gives the machine `event`. With its action comes whether the cap allows the stack that a probe would take.
    fn ask(entry: &mut Entry, event: Event) -> (Action, bool) {
        let now = entry.group().now();
        match entry.handle_at(event, now) {
            action @ Action::Probe(Probe::Note(cause)) => {
                (action, PendingNote::may_take_stack(entry, cause, false, now))
            }
            action => (action, true),
        }
    }

    /// After a pending poll. False if the future must be polled again.
    #[inline]
    fn park(&mut self, waker: &Waker, probed: bool) -> bool {
        self.waited = true;
        self.slot.with(|entry| entry.park(probe::real(waker), probed || probe::is_probe(waker)))
    }

    /// Polls with a waker that notes where the future waits, if that is `allowed`.
    #[cold]
    fn probe<T>(
        &mut self,
        probe: Probe,
        allowed: bool,
        waker: &Waker,
        inner: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Result<Poll<T>, Failed> {
        self.waited = true;
        // Before the poll, because the other side of a deadlock may time out too, and be gone right after it.
        let census = (allowed && probe != Probe::Sample).then(|| PendingNote::census(self.slot));
        // First, so that this poll also reaches the children that share its task.
        let children = allowed.then(|| sampling::ask_children(self.handle(), waker)).flatten();
        let (polled, capture) = self.run(|| match allowed {
            true => Capture::awaiting(waker, inner),
            false => (inner(&mut Context::from_waker(waker)), Capture::Missing(CAPPED)),
        })?;
        if polled.is_pending() {
            match probe {
                Probe::Sample => sampling::record(self.handle(), capture.into_position(), children),
                Probe::Note(_) => self.report(Event::Probed(probe), |note| {
                    note.with_census(census).with_stack(capture, children)
                }),
            }
        }
        Ok(polled)
    }

    /// Gives the machine `event`, and writes the note if that calls for one.
    fn report(&self, event: Event, complete: impl FnOnce(PendingNote) -> PendingNote) {
        let opened = self.slot.with(|entry| {
            let now = entry.group().now();
            let Action::Report(cause) = entry.handle_at(event, now) else { return None };
            Some(PendingNote::open(self.slot, entry, cause, false, now))
        });
        if let Some(note) = opened {
            complete(note).submit();
        }
    }

    /// Ends the request with a note that has no stack, unless it has ended already.
    #[cold]
    pub(crate) fn fail(&self, cause: Cause, error: Option<String>) {
        self.report(Event::Fail(cause), |note| note.with_error(error));
    }

    #[cold]
    fn panicked(&self, payload: Box<dyn Any + Send>) -> Failed {
        let (message, capture) = panic::caught(&*payload);
        if self.slot.with(|entry| entry.state().kind().is_task()) {
            return Failed::TaskPanic(payload);
        }
        self.report(Event::Fail(Cause::Panic), |note| note.with_panic(message, capture));
        Failed::Noted
    }

    /// The response head is ready, and a body follows. `None` if the request has failed first.
    pub(crate) fn begin_body(&mut self, status: StatusCode) -> Option<Protocol> {
        self.waited = false;
        self.slot.with(|entry| entry.begin_body(status).then(|| entry.state().protocol()))
    }

    /// The body has produced a frame.
    #[inline]
    pub(crate) fn progress(&mut self) {
        if std::mem::take(&mut self.waited) {
            self.report(Event::Progress, |note| {
                note.with_stack(Capture::Missing("the body was still producing"), None)
            });
        }
    }

    /// Ends the request with the application's own result. It comes back if it has failed first.
    #[inline]
    pub(crate) fn complete(self, outcome: impl FnOnce() -> Outcome) -> Result<(), Self> {
        enum Next {
            Freed,
            Failed,
            Finish(Duration, bool),
        }
        let next = self.slot.with(|entry| {
            if !entry.complete() {
                Next::Failed
            } else if self.trace.is_some() || entry.group().is_observed() || entry.links().has_children() {
                Next::Finish(entry.elapsed(), entry.has_pending_notes())
            } else {
                entry.future_dropped();
                Next::Freed
            }
        });
        match next {
            Next::Failed => return Err(self),
            // It has no trace, and has just given up its slot.
            Next::Freed => std::mem::forget(self),
            Next::Finish(elapsed, after_note) => {
                let outcome = Outcome { elapsed, ..outcome() };
                // A note that it was slow must reach the span before that ends.
                if after_note { reporter::run(move |_| self.finish(outcome)) } else { self.finish(outcome) }
            }
        }
        Ok(())
    }

    /// The span ends before the slot is freed, so a kill in between finds one or the other.
    fn finish(self, outcome: Outcome) {
        if let Some(trace) = &self.trace {
            trace.finish(outcome);
        }
        self.announce(RequestState::Completed, outcome.elapsed);
    }

    /// Tells observers of a step that makes no note.
    pub(crate) fn announce(&self, state: RequestState, service: Duration) {
        let observed = |entry: &mut Entry| {
            let group = Some(entry.group()).filter(|group| group.is_observed())?;
            Some((group.clone(), entry.event(state, service)?))
        };
        if let Some((group, event)) = self.slot.with(observed) {
            group.announce(event);
        }
    }

    /// The future is being dropped before its end. If that is worth a note, `inner` gets a last poll.
    #[cold]
    pub(crate) fn cancel(&mut self, mut inner: impl FnMut(&mut Context<'_>) -> Poll<()>) {
        let (action, may_take_stack, quiet) = self.slot.with(|entry| {
            let by_drain = entry.responder().is_some_and(|responder| responder.is_closed_by_drain());
            let (action, may_take_stack) = Self::ask(entry, Event::Dropped { by_drain });
            let quiet = (action == Action::ReportQuietly).then(|| entry.group().now());
            (
                action,
                may_take_stack,
                quiet.map(|now| PendingNote::open(self.slot, entry, Cause::Cancelled, false, now)),
            )
        });
        if let Some(note) = quiet {
            note.submit_quietly();
        } else if let Action::Probe(probe) = action {
            // A future may need its runtime, and a second panic while unwinding would abort.
            let why = if thread::panicking() || tokio::runtime::Handle::try_current().is_err() {
                "it was dropped where it cannot be polled"
            } else {
                let _ = self.probe(probe, may_take_stack, Waker::noop(), &mut inner);
                "it went on as it was dropped"
            };
            self.report(Event::Probed(probe), |note| note.with_stack(Capture::Missing(why), None));
        }
    }

    /// Gives up the slot without a span or a note, because an outer layer speaks for this request.
    pub(crate) fn discard(self) {
        if let Some(trace) = &self.trace {
            trace.discard();
        }
    }

    /// Why it failed.
    pub(crate) fn cause(&self) -> Option<Cause> {
        self.slot.with(|entry| Some(entry.state().verdict()?.cause))
    }

    /// The response of a request that has failed.
    pub(crate) fn reply(&self) -> Response<Bytes> {
        self.slot.with(|entry| entry.reply()).expect("a request that has failed has a verdict")()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let remaining = self.slot.with(|entry| {
            entry.future_dropped();
            tasks::RemainingTasks::of(entry)
        });
        if let Some(remaining) = remaining {
            remaining.set_origin();
        }
    }
}

/// Makes a request's span the current one, until it is dropped.
struct Entered<'a>(&'a dyn Trace);

impl<'a> Entered<'a> {
    #[inline]
    fn new(trace: &'a dyn Trace) -> Self {
        trace.enter();
        Self(trace)
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.exit();
    }
}
