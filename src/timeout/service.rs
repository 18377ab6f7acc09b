use std::{
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use tower_service::Service;

use super::{
    Limit, MeterBody, ResponseFuture,
    body::{Meter, Mode},
    future, handoff,
    head::{self, Scan},
    layer::Shared,
};
use crate::{
    budget::Budget,
    flight::{Flight, Start, Ticket},
    note::Cause,
    reporter,
    state::{
        events::RequestState,
        sink::{Head, Trace},
    },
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
        self.shared.call::<M, _, _>(request, |request| self.inner.call(request))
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
        self.shared.call::<M, _, _>(request, |request| self.inner.call(request))
    }
}

impl Shared {
    /// A request is 240 bytes, so it stays where it is until the service takes it.
    #[inline]
    fn call<M: Mode<B>, B, F: Future>(
        &self,
        mut request: Request<B>,
        call: impl FnOnce(Request<M::Body>) -> F,
    ) -> ResponseFuture<F> {
        let limit = self.rules.limit_of(&mut request);
        if let Some(outer) = Ticket::current() {
            self.join(outer, limit, head::route(&request));
            return ResponseFuture::joined(call(M::wrap(request, Meter::OFF)));
        }
        let has_body = M::is_pending(request.body());
        let (flight, trace, admitted) = self.start(&request, limit, has_body, M::METERS);
        if !admitted {
            return ResponseFuture::new(None, flight, trace);
        }
        let request = M::wrap(request, if has_body { Meter::of(flight.ticket()) } else { Meter::OFF });
        let called = flight.run(trace.as_deref().filter(|_| !self.rules.calls_lazily), || call(request));
        let inner = called.map_err(|payload| future::report_panic(&flight, payload)).ok();
        ResponseFuture::new(inner, flight, trace)
    }

    /// Puts the request in flight, and says whether it is admitted or has expired.
    #[inline]
    fn start<B>(
        &self,
        request: &Request<B>,
        limit: Limit,
        has_body: bool,
        metered: bool,
    ) -> (Flight, Option<Arc<dyn Trace>>, bool) {
        let worker = &self.worker.state;
        let started = worker.now();
        let answerer = handoff::take();
        let mut scan = Scan::of(request);
        let claims = scan.claims(&worker.live, has_body);
        let granted = limit.nanos().unwrap_or_else(|| worker.live.service_timeout.get());
        let mut budget = Budget::new(started, granted, claims.ceiling.unwrap_or(0));
        if has_body && !metered {
            budget.suspect_upload();
        }
        let trace = worker.sink.get().map(|sink| {
            sink.start(&Head {
                method: request.method(),
                uri: request.uri(),
                version: request.version(),
                headers: request.headers(),
                facts: scan.facts,
                peer: answerer.as_ref().map(|answerer| answerer.peer()),
            })
        });
        if let Some(trace) = &trace {
            scan.facts.ids = trace.ids();
        }
        worker.begin_request();
        let start = Start {
            worker,
            budget,
            own_budget: limit != Limit::Default,
            wait: claims.wait,
            facts: &scan.facts,
            response: self.rules.response.as_ref(),
        };
        let flight = Flight::start(start, answerer, trace.as_ref());
        if claims.ceiling.is_none() {
            flight.open_case(Cause::Expired).into_iter().for_each(reporter::submit);
        } else if worker.events.get().is_some() {
            flight.announce(RequestState::Started, Duration::ZERO);
        }
        (flight, trace, claims.ceiling.is_some())
    }

    /// Applies this layer to the request that an outer one is running.
    fn join(&self, outer: Ticket, limit: Limit, route: &str) {
        // Around a layer that has a worker, one made by `TimeoutLayer::new` must not take the count.
        let worker = (self.rules.limit == Limit::Default).then_some(&self.worker.state);
        let joined = outer.change(|entry| {
            let replaced = entry.adopt(limit.nanos(), self.rules.response.as_ref(), worker);
            let routed = !route.is_empty() && entry.is_open() && entry.card.add_route(route);
            (replaced, entry.trace.as_ref().filter(|_| routed).cloned())
        });
        if let Some((_, Some(trace))) = joined {
            trace.set_route(route);
        }
    }
}
