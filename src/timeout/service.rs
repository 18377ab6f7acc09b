use std::{
    borrow::Cow,
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use tower_service::Service;

use super::{BodyMode, MeterBody, ResponseFuture, layer::Shared, request_body::Meter};
use crate::{
    note::Cause,
    request::{
        InFlight, RequestHandle, Responder,
        budget::Budget,
        entry::{Overrides, Start},
        events::RequestState,
        head::{Head, Known},
        state::{Kind, Terms},
    },
    util::clock::{NEVER, Nanos},
};

/// The service that [`TimeoutLayer`](super::TimeoutLayer) makes.
///
/// It is a tower service around a tower service, and a hyper service around a hyper service.
#[derive(Clone, Debug)]
pub struct Timeout<S, M = MeterBody> {
    inner: S,
    shared: Arc<Shared>,
    mode: PhantomData<M>,
}

impl<S, M> Timeout<S, M> {
    pub(super) fn new(inner: S, shared: Arc<Shared>) -> Self {
        Self { inner, shared, mode: PhantomData }
    }
}

impl<S, M, B, ResBody> Service<Request<B>> for Timeout<S, M>
where
    M: BodyMode<B>,
    S: Service<Request<M::Body>, Response = Response<ResBody>>,
    ResBody: Default + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.shared.call::<M, _, _>(request, None, |request| self.inner.call(request))
    }
}

#[cfg(feature = "hyper")]
impl<S, M, B, ResBody> hyper::service::Service<Request<B>> for Timeout<S, M>
where
    M: BodyMode<B>,
    S: hyper::service::Service<Request<M::Body>, Response = Response<ResBody>>,
    ResBody: Default + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn call(&self, request: Request<B>) -> Self::Future {
        self.shared.call::<M, _, _>(request, None, |request| self.inner.call(request))
    }
}

#[cfg(any(feature = "serve", all(test, lastwords_loom)))]
impl<M> super::TimeoutLayer<M> {
    /// Applies the layer to one request of our own server's.
    #[inline]
    pub(crate) fn serve<B, F: Future>(
        &self,
        request: Request<B>,
        responder: Arc<dyn Responder>,
        call: impl FnOnce(Request<M::Body>) -> F,
    ) -> ResponseFuture<F>
    where
        M: BodyMode<B>,
    {
        self.shared.call::<M, _, _>(request, Some(responder), call)
    }
}

impl Shared {
    #[inline]
    fn call<M: BodyMode<B>, B, F: Future>(
        &self,
        mut request: Request<B>,
        responder: Option<Arc<dyn Responder>>,
        call: impl FnOnce(Request<M::Body>) -> F,
    ) -> ResponseFuture<F> {
        let limit = self.rules.limit_of(&mut request);
        let timeout_response = self.rules.response_for(&mut request);
        let has_body = M::is_pending(request.body());
        let mut known = Known::default();
        let head = &Head::of(&request, &mut known);
        let group = self.worker.group();

        let outer =
            RequestHandle::current().filter(|outer| outer.is_same_request(head.identity(), head.uri.path()));
        if let Some(outer) = outer {
            let overrides = Overrides {
                granted: limit,
                stall_timeout: self.rules.stall_timeout(),
                timeout_response: timeout_response.map(Cow::into_owned),
                group: self.has_worker.then(|| group.clone()),
            };
            outer.join(overrides, head.route, head.request_id());
            return ResponseFuture::joined(call(M::wrap(request, Meter::of(None))));
        }

        let wait = if group.live().wait_timeout.get() == NEVER { None } else { head.queued() };
        let left = wait.map_or(Some(NEVER), |wait| group.live().after_waiting(wait, has_body));
        let mut terms = self.terms(head, limit, left.unwrap_or(0));
        if has_body && !M::METERS {
            terms.budget.suspect_upload();
        }
        let timeout_response = timeout_response.as_deref();
        let own_server = responder.is_some();
        let in_flight = InFlight::start(Start { group, terms, head, wait, timeout_response, responder });
        group.count_request();
        if left.is_none() {
            in_flight.fail(Cause::Expired, None);
            return ResponseFuture::new(None, in_flight, limit.is_some());
        }
        if group.is_observed() {
            in_flight.announce(RequestState::Started, Duration::ZERO);
        }
        let metered = has_body.then(|| in_flight.handle());
        if metered.is_some() {
            M::meter(request.body_mut(), Meter::of(metered));
        }
        // Lent, because a closure that owned the request would be copied at each step.
        let mut request = Some(request);
        let call = || call(M::wrap(request.take().expect("it is called once"), Meter::of(metered)));
        // Our own server calls an axum route, which runs nothing before its first poll.
        let inner = if own_server { Some(in_flight.run_own(call)) } else { in_flight.run(call).ok() };
        ResponseFuture::new(inner, in_flight, limit.is_some())
    }

    /// `left` is what its time in a queue leaves the request.
    #[inline]
    fn terms(&self, head: &Head<'_>, limit: Option<Nanos>, left: Nanos) -> Terms {
        let (group, live) = (self.worker.group(), self.worker.group().live());
        let service_timeout = live.service_timeout.get();
        let ceiling = left.min(head.grpc_timeout().unwrap_or(NEVER));
        Terms {
            kind: Kind::Request,
            protocol: head.known.protocol,
            budget: Budget::new(group.now(), limit.unwrap_or(service_timeout), ceiling),
            exempt: limit == Some(NEVER),
            service_timeout,
            slow_after: live.slow_after.get(),
            stall_timeout: self.rules.stall_timeout().unwrap_or(live.stall_timeout.get()),
        }
    }
}
