use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::Response;
use pin_project::{pin_project, pinned_drop};

use super::response_body;
use crate::request::{InFlight, RequestHandle, entry::Overrides, reply, sink::Outcome};

/// The future of a [`Timeout`](super::Timeout) service.
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F: Future> {
    /// `None` once the request has failed, which may be before the service gave a future.
    #[pin]
    inner: Option<F>,
    /// `None` once the request is answered, and when an outer layer has it.
    in_flight: Option<InFlight>,
    /// Until the first poll: whether the budget is the layer's own, and not the worker's.
    own_budget: Option<bool>,
}

impl<F: Future> ResponseFuture<F> {
    #[inline]
    pub(super) fn new(inner: Option<F>, in_flight: InFlight, own_budget: bool) -> Self {
        Self { inner, in_flight: Some(in_flight), own_budget: Some(own_budget) }
    }

    pub(super) fn joined(inner: F) -> Self {
        Self { inner: Some(inner), in_flight: None, own_budget: None }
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
        if let Some(own_budget) = this.own_budget.take()
            && let Some(outer) = RequestHandle::current()
        {
            join_late(outer, this.in_flight, own_budget);
        }
        let Some(in_flight) = this.in_flight.as_mut() else { return poll_inner(this.inner, cx) };
        // A response is large, so it is written here and not passed up as the poll's result.
        let mut output = Poll::Pending;
        let streams = ready!(in_flight.poll(cx, |cx| {
            output = poll_inner(this.inner.as_mut(), cx);
            let Poll::Ready(result) = &mut output else { return Poll::Pending };
            Poll::Ready(result.as_mut().is_ok_and(|response| response_body::streams(response.body_mut(), cx)))
        }));

        let in_flight = this.in_flight.take().expect("it was just polled");
        let answered = match (streams, &mut output) {
            (Ok(true), Poll::Ready(Ok(response))) => response_body::watch(response, in_flight),
            (Ok(_), Poll::Ready(result)) => in_flight.complete(|| outcome(result)),
            _ => Err(in_flight),
        };
        let Err(failed) = answered else { return output };
        drop(output);
        // As the request's code, so that the watchdog answers for a destructor that blocks.
        let _ = failed.run(|| this.inner.set(None));
        Poll::Ready(Ok(failed.reply().map(reply::body)))
    }
}

#[pinned_drop]
impl<F: Future> PinnedDrop for ResponseFuture<F> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        let mut this = self.project();
        if let Some(in_flight) = this.in_flight {
            in_flight.cancel(|cx| poll_inner(this.inner.as_mut(), cx).map(drop));
            let _ = in_flight.run(|| this.inner.set(None));
        }
    }
}

/// This layer was called on another task than the outer one, as behind a `Buffer`, and so learns
/// only now that the request has a deadline already.
#[cold]
fn join_late(outer: RequestHandle, in_flight: &mut Option<InFlight>, own_budget: bool) {
    let seen = in_flight.as_ref().and_then(|own| {
        own.handle().with(|entry| {
            let overrides = Overrides {
                granted: own_budget.then(|| entry.state().budget().granted()),
                stall_timeout: Some(entry.state().stall_timeout())
                    .filter(|it| *it != entry.group().live().stall_timeout.get()),
                timeout_response: entry.timeout_response().cloned(),
                group: (!own_budget).then(|| entry.group().clone()),
            };
            Some((overrides, entry.identity(), entry.request().filter(|_| entry.state().is_open())?))
        })?
    });
    if let Some((overrides, identity, request)) = seen
        && outer.is_same_request(identity, &request.path)
        && let Some(own) = in_flight.take()
    {
        outer.join(
            overrides,
            request.route.as_deref().unwrap_or_default(),
            request.id.unwrap_or_default().as_bytes(),
        );
        own.discard();
    }
}

fn outcome<B, E>(result: &Result<Response<B>, E>) -> Outcome {
    let response = result.as_ref().ok();
    Outcome {
        status: response.map(Response::status),
        grpc_status: response.and_then(|response| reply::grpc_status(response.headers())),
        failed: result.is_err(),
        ..Outcome::default()
    }
}

impl<F: Future> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
