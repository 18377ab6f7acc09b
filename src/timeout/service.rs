use std::{
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use tower_service::Service;

use super::{
    MeterBody, ResponseFuture,
    body::{Meter, Mode},
    future,
    layer::Shared,
};
use crate::{
    note::Cause,
    request::{
        Answerer, Flight, RequestHandle, Start,
        budget::Budget,
        events::RequestState,
        head,
        head::{Head, Known},
        reporter,
        sink::Trace,
    },
    sys::held::Held,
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
    M: Mode<B>,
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
    M: Mode<B>,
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
    #[inline(always)]
    pub(crate) fn serve<B, F: Future>(
        &self,
        request: Request<B>,
        answerer: Arc<dyn Answerer>,
        call: impl FnOnce(Request<M::Body>) -> F,
    ) -> ResponseFuture<F>
    where
        M: Mode<B>,
    {
        self.shared.call::<M, _, _>(request, Some(answerer), call)
    }
}

impl Shared {
    #[inline(always)]
    fn call<M: Mode<B>, B, F: Future>(
        &self,
        request: Request<B>,
        answerer: Option<Arc<dyn Answerer>>,
        call: impl FnOnce(Request<M::Body>) -> F,
    ) -> ResponseFuture<F> {
        let mut held = Held::new(request);
        let request = held.get();
        let limit = self.rules.limit_of(request);
        if let Some(outer) = RequestHandle::current() {
            self.join(outer, limit, head::route(request));
            return ResponseFuture::joined(call(M::wrap(held.take(), Meter::of(None))));
        }
        let has_body = M::is_pending(request.body());
        // Our own server calls an axum route, which runs nothing yet and so needs no span entered.
        let enters = answerer.is_none();
        let (flight, trace, admitted) =
            self.start(Head::of(request, &mut Known::default()), limit, has_body, M::METERS, answerer);
        if !admitted {
            return ResponseFuture::new(None, flight, trace);
        }
        let ticket = has_body.then(|| flight.ticket());
        if let Some(ticket) = ticket {
            M::meter(request.body_mut(), Meter::of(Some(ticket)));
        }
        let scope = trace.as_deref().filter(|_| enters);
        let called = flight.run(scope, || call(M::wrap(held.take(), Meter::of(ticket))));
        let inner = called.map_err(|payload| future::report_panic(&flight, payload)).ok();
        ResponseFuture::new(inner, flight, trace)
    }

    /// Puts the request in flight, and says whether it is admitted or has expired.
    #[inline(always)]
    fn start(
        &self,
        head: Head<'_>,
        limit: Option<Nanos>,
        has_body: bool,
        metered: bool,
        answerer: Option<Arc<dyn Answerer>>,
    ) -> (Flight, Option<Arc<dyn Trace>>, bool) {
        let worker = self.worker.group();
        let started = worker.now();
        let wait = (worker.live().wait_timeout.get() != NEVER).then(|| head.queued()).flatten();
        let left = wait.map_or(Some(NEVER), |wait| worker.live().after_waiting(wait, has_body));
        let granted = limit.unwrap_or_else(|| worker.live().service_timeout.get());
        let mut budget =
            Budget::new(started, granted, left.unwrap_or(0).min(head.grpc_timeout().unwrap_or(NEVER)));
        if has_body && !metered {
            budget.suspect_upload();
        }
        // The sink gets a copy, which lets `head` stay in registers when there is no sink.
        let trace = worker.sink().map(|sink| sink.start(&{ head }, answerer.as_ref().map(|it| it.peer())));
        worker.adopt_runtime();
        worker.count_request();
        let start = Start {
            worker,
            budget,
            own_budget: limit.is_some(),
            wait,
            head: &head,
            response: self.rules.response.as_ref(),
        };
        let flight = Flight::start(start, answerer, trace.as_ref());
        if left.is_none() {
            flight.open_case(Cause::Expired).into_iter().for_each(reporter::submit);
        } else if worker.is_observed() {
            flight.announce(RequestState::Started, Duration::ZERO);
        }
        (flight, trace, left.is_some())
    }

    /// Applies this layer to the request that an outer one is running.
    fn join(&self, outer: RequestHandle, limit: Option<Nanos>, route: &str) {
        // Around a layer that has a worker, one made by `TimeoutLayer::new` must not take the count.
        let worker = self.rules.limit.is_none().then_some(self.worker.group());
        let joined = outer.change(|entry| {
            let replaced = entry.adopt(limit, self.rules.response.as_ref(), worker);
            let routed = !route.is_empty() && entry.is_open() && entry.card.add_route(route);
            (replaced, entry.trace.as_ref().filter(|_| routed).cloned())
        });
        if let Some((_, Some(trace))) = joined {
            trace.set_route(route);
        }
    }
}
