//! What a slot holds: a request's state machine, and all that goes with the request. Always used under the
//! slot's lock.

use std::{fmt, sync::Arc, task::Waker, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};

use super::{
    Responder,
    events::{RequestEvent, RequestState},
    group::RequestGroup,
    head::{Head, Identity},
    sampling::Samples,
    sink::Trace,
    state::{Action, Event, Kind, State, Terms},
    tasks::TaskLinks,
};
use crate::{
    note::{Cause, RequestInfo},
    recorder::requests::RequestRecord,
    util::clock::{self, NEVER, Nanos},
};

/// What a request or a job starts with.
pub(crate) struct Start<'a> {
    pub(crate) group: &'a Arc<RequestGroup>,
    pub(crate) terms: Terms,
    pub(crate) head: &'a Head<'a>,
    /// How long it has queued.
    pub(crate) wait: Option<Nanos>,
    pub(crate) timeout_response: Option<&'a Arc<Response<Bytes>>>,
    pub(crate) responder: Option<Arc<dyn Responder>>,
}

/// What a layer inside another changes of the request.
#[derive(Default)]
pub(crate) struct Overrides {
    pub(crate) granted: Option<Nanos>,
    pub(crate) stall_timeout: Option<Nanos>,
    pub(crate) timeout_response: Option<Arc<Response<Bytes>>>,
    pub(crate) group: Option<Arc<RequestGroup>>,
}

pub(crate) struct Entry {
    state: State,
    /// Whether the future still exists.
    held: bool,
    /// Notes on their way to the reporter.
    pending_notes: u8,
    /// Polls since the last sample that were not made for one.
    wakes: u32,
    /// [`NEVER`] if it is not known to have queued.
    wait: Nanos,
    identity: Identity,
    /// The status of the response head, while the body streams.
    status: Option<StatusCode>,
    /// `None` in the slots that are for tasks.
    record: Option<RequestRecord>,
    waker: Option<Waker>,
    responder: Option<Arc<dyn Responder>>,
    trace: Option<Arc<dyn Trace>>,
    samples: Option<Box<Samples>>,
    links: TaskLinks,
    // These two stay when the slot is freed. The next request nearly always has the same, which saves
    // it from writing to reference counts that every thread shares.
    group: Option<Arc<RequestGroup>>,
    timeout_response: Option<Arc<Response<Bytes>>>,
}

/// Keeps `new` in `kept`. Dropping a group or a response runs no code of the application's that could block.
#[inline]
fn keep<T>(kept: &mut Option<Arc<T>>, new: Option<&Arc<T>>) {
    if kept.as_ref().map(Arc::as_ptr) != new.map(Arc::as_ptr) {
        *kept = new.cloned();
    }
}

impl Entry {
    pub(super) fn new(record: Option<RequestRecord>) -> Self {
        Self {
            state: State::idle(),
            held: false,
            pending_notes: 0,
            wakes: 0,
            wait: NEVER,
            identity: Identity::default(),
            status: None,
            record,
            waker: None,
            responder: None,
            trace: None,
            samples: None,
            links: TaskLinks::default(),
            group: None,
            timeout_response: None,
        }
    }

    #[inline]
    pub(super) fn start(&mut self, start: Start<'_>, trace: Option<&Arc<dyn Trace>>) {
        self.occupy(start.group, start.terms);
        keep(&mut self.timeout_response, start.timeout_response);
        if let Some(record) = &mut self.record {
            record.write(start.terms.budget.started(), start.head.summary(), trace.map(|trace| trace.ids()));
        }
        self.wait = start.wait.unwrap_or(NEVER);
        self.identity = start.head.identity();
        self.responder = start.responder;
        self.trace = trace.cloned();
    }

    pub(super) fn start_task(&mut self, group: &Arc<RequestGroup>, terms: Terms, links: TaskLinks) {
        self.occupy(group, terms);
        self.links = links;
    }

    #[inline]
    fn occupy(&mut self, group: &Arc<RequestGroup>, terms: Terms) {
        keep(&mut self.group, Some(group));
        self.state = State::new(terms);
        self.held = true;
        self.wakes = 0;
        self.status = None;
    }

    #[inline]
    pub(crate) fn handle(&mut self, event: Event) -> Action {
        let now = self.group().now();
        self.handle_at(event, now)
    }

    #[inline]
    pub(super) fn handle_at(&mut self, event: Event, now: Nanos) -> Action {
        self.state.handle(event, now)
    }

    #[inline]
    pub(super) fn complete(&mut self) -> bool {
        self.state.complete()
    }

    /// False if it has failed first.
    pub(super) fn begin_body(&mut self, status: StatusCode) -> bool {
        self.handle(Event::BeginBody);
        let open = self.state.is_open();
        if open {
            self.status = Some(status);
            self.samples = None;
        }
        open
    }

    /// Leaves the waker for the watchdog after a pending poll. False if the future must be polled again.
    #[inline]
    pub(super) fn park(&mut self, waker: &Waker, probed: bool) -> bool {
        match &mut self.waker {
            Some(parked) => parked.clone_from(waker),
            None => self.waker = Some(waker.clone()),
        }
        self.wakes = self.wakes.saturating_add(u32::from(!probed));
        let now = if self.state.times_pending_polls() { self.group().now() } else { 0 };
        self.handle_at(Event::Pending, now) == Action::None
    }

    pub(super) fn take_waker(&mut self) -> Option<Waker> {
        self.waker.take()
    }

    /// Takes what an inner layer asks for.
    pub(crate) fn apply(&mut self, overrides: Overrides) {
        if !self.state.is_open() {
            return;
        }
        if let Some(granted) = overrides.granted {
            self.handle(Event::Grant(granted));
        }
        if let Some(limit) = overrides.stall_timeout {
            self.handle(Event::StallTimeout(limit));
        }
        if let Some(response) = overrides.timeout_response {
            self.timeout_response = Some(response);
        }
        // Our own server's worker stays, and so does one whose clock is another.
        let movable = self.responder.is_none() && !self.group().follows_tokio_clock();
        if let Some(group) = overrides.group.filter(|group| movable && !group.follows_tokio_clock()) {
            self.group = Some(group);
        }
    }

    /// Fills in a route and a request id that were not known at the start, and says which were new.
    pub(crate) fn learn(&mut self, route: &str, id: &[u8]) -> (bool, bool) {
        let Some(record) = self.record.as_mut().filter(|_| self.state.is_open()) else {
            return (false, false);
        };
        let new_id = !id.is_empty() && record.request_id() != id;
        if new_id {
            record.set_request_id(id);
        }
        (!route.is_empty() && record.add_route(route), new_id)
    }

    /// Keeps the slot until the note is delivered, so that a kill meanwhile still leaves one.
    pub(super) fn add_note(&mut self, cause: Cause) {
        self.pending_notes += 1;
        if cause != Cause::Slow {
            if let Some(record) = &mut self.record {
                record.set_cause(cause);
            }
            if let Some(trace) = &self.trace {
                trace.interrupt();
            }
        }
    }

    pub(super) fn note_delivered(&mut self) {
        self.pending_notes -= 1;
        // Its thread may never come back, and the supervisor must not write a second note.
        if let Some(record) = &mut self.record
            && self.pending_notes == 0
            && self.state.verdict().is_some()
        {
            record.clear();
        }
    }

    #[inline]
    pub(super) fn future_dropped(&mut self) {
        self.held = false;
        self.state.release();
    }

    /// Empties a slot that is no longer in use. What it referred to may run any code when it is
    /// dropped, so that is returned, to be dropped outside the lock.
    #[inline]
    pub(super) fn clear(&mut self) -> impl Sized + use<> {
        if let Some(record) = &mut self.record {
            record.clear();
        }
        (self.waker.take(), self.responder.take(), self.trace.take(), self.samples.take(), self.links.take())
    }

    /// Lets go of a group that a free slot has kept.
    pub(super) fn forget_group(&mut self, group: &RequestGroup) {
        if !self.is_in_use() && self.is_of(group) {
            self.group = None;
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.held || self.pending_notes > 0
    }

    /// Whether it is a request whose response has not ended.
    #[cfg(feature = "otel")]
    pub(crate) fn is_open_request(&self) -> bool {
        self.state.is_open() && matches!(self.state.kind(), Kind::Request | Kind::Body)
    }

    /// Whether the drain waits for it.
    pub(crate) fn holds_drain(&self) -> bool {
        self.held && self.state.kind() != Kind::Task && !self.state.is_abandoned()
    }

    pub(crate) fn timeout_response(&self) -> Option<&Arc<Response<Bytes>>> {
        self.timeout_response.as_ref()
    }

    pub(super) fn is_held(&self) -> bool {
        self.held
    }

    #[inline]
    pub(crate) fn has_pending_notes(&self) -> bool {
        self.pending_notes > 0
    }

    #[inline]
    pub(crate) fn group(&self) -> &Arc<RequestGroup> {
        self.group.as_ref().expect("a slot in use has a group")
    }

    pub(super) fn is_of(&self, group: &RequestGroup) -> bool {
        self.group.as_deref().is_some_and(|own| std::ptr::eq(own, group))
    }

    pub(crate) fn trace(&self) -> Option<&Arc<dyn Trace>> {
        self.trace.as_ref()
    }

    pub(crate) fn responder(&self) -> Option<&Arc<dyn Responder>> {
        self.responder.as_ref()
    }

    pub(crate) fn record(&self) -> Option<&RequestRecord> {
        self.record.as_ref()
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    /// `None` for a task.
    pub(crate) fn request(&self) -> Option<RequestInfo> {
        self.record.as_ref()?.request()
    }

    #[inline]
    pub(super) fn links(&self) -> &TaskLinks {
        &self.links
    }

    pub(super) fn links_mut(&mut self) -> &mut TaskLinks {
        &mut self.links
    }

    pub(super) fn samples(&self) -> Option<&Samples> {
        self.samples.as_deref()
    }

    pub(super) fn samples_mut(&mut self) -> &mut Samples {
        let started = self.state.budget().started();
        self.samples.get_or_insert_with(|| Box::new(Samples::new(started)))
    }

    /// Puts its last known stack in the recorder.
    pub(super) fn record_stack(&mut self, stack: &[usize]) {
        if let Some(record) = &mut self.record {
            record.set_stack(stack);
        }
    }

    pub(super) fn wakes(&self) -> u32 {
        self.wakes
    }

    pub(super) fn take_wakes(&mut self) -> u32 {
        std::mem::take(&mut self.wakes)
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.state.elapsed(self.group().now()))
    }

    pub(super) fn wait(&self) -> Option<Duration> {
        clock::duration(self.wait)
    }

    pub(super) fn allowed(&self) -> Option<Duration> {
        clock::duration(self.state.budget().allowed())
    }

    /// The status that the client has been given, or is about to be.
    pub(super) fn status(&self) -> Option<StatusCode> {
        let verdict = self.state.verdict().filter(|verdict| verdict.cause != Cause::Cancelled);
        self.status.or(verdict.map(|verdict| verdict.status(self.timeout_response.as_deref())))
    }

    /// Makes the response of a request that has failed, when it is called outside the lock.
    pub(super) fn reply(&self) -> Option<impl FnOnce() -> Response<Bytes> + use<>> {
        let (verdict, custom) = (self.state.verdict()?, self.timeout_response.clone());
        let id = self.record.as_ref().map(|record| record.request_id().to_vec()).unwrap_or_default();
        Some(move || verdict.response(custom.as_deref(), &id))
    }

    /// For the observers, of a step that makes no note.
    pub(super) fn event(&self, state: RequestState, service: Duration) -> Option<RequestEvent> {
        let request = self.request()?;
        Some(RequestEvent { state, request, wait: self.wait(), budget: self.allowed(), service, note: None })
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry").field("state", &self.state).finish_non_exhaustive()
    }
}
