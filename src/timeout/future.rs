use std::{
    any::Any,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use http::Response;
use pin_project::{pin_project, pinned_drop};

use crate::{
    note::{
        Cause,
        stack::{CAPPED, Capture},
    },
    request::{
        Flight, Landing, RequestHandle,
        entry::{Entry, PollAction},
        events::RequestState,
        panic, reply, reporter,
        sink::{Outcome, Trace},
    },
};

/// A client that leaves a request older than this has probably given up on a hang.
const WORTH_A_NOTE: Duration = Duration::from_secs(1);

/// The future of a [`Timeout`](super::Timeout) service.
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F: Future> {
    /// `None` if the request was failed before the service gave a future.
    #[pin]
    inner: Option<F>,
    /// `None` once the request is answered, and when an outer layer has it.
    flight: Option<Flight>,
    trace: Option<Arc<dyn Trace>>,
}

impl<F: Future> ResponseFuture<F> {
    #[inline]
    pub(super) fn new(inner: Option<F>, flight: Flight, trace: Option<Arc<dyn Trace>>) -> Self {
        Self { inner, flight: Some(flight), trace }
    }

    pub(super) fn joined(inner: F) -> Self {
        Self { inner: Some(inner), flight: None, trace: None }
    }
}

#[inline]
fn poll_inner<F: Future>(inner: Pin<&mut Option<F>>, cx: &mut Context<'_>) -> Poll<F::Output> {
    inner.as_pin_mut().expect("a ResponseFuture was polled after it completed").poll(cx)
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Default + 'static,
{
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(outer) = RequestHandle::current().filter(|_| this.flight.is_some()) {
            join_late(outer, this.flight, this.trace);
        }
        let trace = this.trace.as_deref();
        let Some(flight) = this.flight.as_ref() else { return poll_inner(this.inner, cx) };
        // The response is written here once and left alone, because moving it costs as much as the rest.
        let mut polled = Poll::Pending;
        loop {
            let ran = match flight.errand() {
                None => flight.run(trace, || polled = poll_inner(this.inner.as_mut(), cx)),
                Some(PollAction::Poll { cause, stack }) => {
                    poll_for_note(flight, trace, this.inner.as_mut(), cx, cause, stack).map(|it| polled = it)
                }
                Some(PollAction::Reply) => break,
            };
            if let Err(payload) = ran {
                report_panic(flight, payload);
            } else if polled.is_ready() {
                break;
            } else if flight.park(cx.waker()) {
                return Poll::Pending;
            }
        }
        if let Some(flight) = this.flight.take().and_then(Flight::land) {
            conclude(flight, this.trace, &mut polled);
        }
        polled
    }
}

/// For a request whose end must be recorded, or which was failed before the service had answered.
#[inline(never)]
fn conclude<B: Default + 'static, E>(
    flight: Flight,
    trace: &mut Option<Arc<dyn Trace>>,
    polled: &mut Poll<Result<Response<B>, E>>,
) {
    if let (Some(landing), Poll::Ready(answer)) = (flight.landing(), &*polled) {
        return finish(flight, landing, trace.take(), outcome(answer));
    }
    let reply = flight.reply().expect("a request that did not land has a verdict");
    *polled = Poll::Ready(Ok(reply.map(reply::body)));
}

#[pinned_drop]
impl<F: Future> PinnedDrop for ResponseFuture<F> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        let this = self.project();
        if let Some(flight) = this.flight {
            client_left(flight, this.trace.as_deref(), this.inner);
        }
    }
}

/// Polls once, noting where the service waits, and opens a case for `cause` if it is not ready.
#[cold]
fn poll_for_note<F: Future>(
    flight: &Flight,
    trace: Option<&dyn Trace>,
    inner: Pin<&mut Option<F>>,
    cx: &mut Context<'_>,
    cause: Cause,
    stack: bool,
) -> thread::Result<Poll<F::Output>> {
    let (polled, capture) = flight.run(trace, || match stack {
        true => Capture::awaiting(cx.waker(), |cx| poll_inner(inner, cx)),
        false => (poll_inner(inner, cx), Capture::Missing(CAPPED)),
    })?;
    if !(polled.is_ready() || (cause == Cause::Timeout && flight.resume_if_extended())) {
        report(flight, cause, capture);
    }
    Ok(polled)
}

fn report(flight: &Flight, cause: Cause, capture: Capture) {
    if let Some(mut case) = flight.open_case(cause) {
        case.capture = capture;
        reporter::submit(case);
    }
}

#[cold]
pub(super) fn report_panic(flight: &Flight, payload: Box<dyn Any + Send>) {
    let (message, capture) = panic::caught(&*payload);
    if let Some(mut case) = flight.open_case(Cause::Panic) {
        (case.note.panic, case.capture) = (Some(message), capture);
        reporter::submit(case);
    }
}

/// The future is dropped before it has answered.
#[cold]
fn client_left<F: Future>(flight: &Flight, trace: Option<&dyn Trace>, inner: Pin<&mut Option<F>>) {
    let open = flight.ticket().with(|entry| {
        let news = !entry.is_exempt() && entry.elapsed() >= WORTH_A_NOTE;
        entry.is_open().then(|| news.then(|| entry.may_take_stack(Cause::Cancelled)))
    });
    match open.flatten() {
        None => {}
        Some(None) => flight.open_case(Cause::Cancelled).into_iter().for_each(reporter::submit_quietly),
        Some(Some(stack)) => {
            // A future may need its runtime, and a second panic while unwinding would abort.
            let may_poll = stack && !thread::panicking() && tokio::runtime::Handle::try_current().is_ok();
            let last_poll = || Capture::awaiting(Waker::noop(), |cx| poll_inner(inner, cx).is_ready());
            let capture = match may_poll.then(|| flight.run(trace, last_poll)) {
                Some(Ok((false, capture))) => capture,
                Some(Ok((true, _))) => Capture::Missing("the handler finished as its client left"),
                Some(Err(payload)) => return report_panic(flight, payload),
                None if stack => Capture::Missing("the request was dropped where it cannot be polled"),
                None => Capture::Missing(CAPPED),
            };
            report(flight, Cause::Cancelled, capture);
        }
    }
}

/// This layer was called on another task than the outer one, as behind a `Buffer`, and so learns
/// only now that the request has a deadline already.
#[cold]
fn join_late(outer: RequestHandle, flight: &mut Option<Flight>, trace: &mut Option<Arc<dyn Trace>>) {
    let terms = |entry: &mut Entry| {
        let granted = entry.own_budget.then_some(entry.budget.granted);
        entry.is_open().then(|| (granted, entry.response.clone(), entry.worker().clone()))
    };
    if let Some((granted, response, worker)) =
        flight.as_ref().and_then(|flight| flight.ticket().with(terms)?)
    {
        outer.change(|entry| entry.adopt(granted, response.as_ref(), granted.is_none().then_some(&worker)));
        trace.take().into_iter().for_each(|trace| trace.discard());
        *flight = None;
    }
}

fn outcome<B, E>(result: &Result<Response<B>, E>) -> Outcome {
    let response = result.as_ref().ok();
    let grpc_status = response.and_then(|response| {
        let (_, status) = response.headers().iter().find(|(name, _)| name.as_str() == "grpc-status")?;
        status.to_str().ok()?.parse().ok()
    });
    Outcome {
        status: response.map(Response::status),
        grpc_status,
        failed: result.is_err(),
        ..Outcome::default()
    }
}

/// The span ends before the slot is freed, so a kill in between finds one or the other.
fn finish(flight: Flight, landing: Landing, trace: Option<Arc<dyn Trace>>, mut outcome: Outcome) {
    let Landing { elapsed, reported, observed } = landing;
    outcome.elapsed = elapsed;
    let finish = move || {
        trace.iter().for_each(|trace| trace.finish(outcome));
        if observed {
            flight.announce(RequestState::Completed, elapsed);
        }
        drop(flight);
    };
    if reported { reporter::run(|_| finish()) } else { finish() }
}

impl<F: Future> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
