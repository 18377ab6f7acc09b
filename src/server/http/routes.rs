//! The layer on each of a router's routes, which is the only place where the route is known.
//!
//! axum clones a route's whole stack for each request, and a layer's call clones what is under it
//! again. So the router gets only a number for each route, and every thread keeps the routes it uses.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum::{
    Router,
    extract::Request,
    response::Response,
    routing::{Route, future::RouteFuture},
};
use thread_local::ThreadLocal;
use tower_layer::layer_fn;
use tower_service::Service;

use super::exchange::Exchange;
use crate::{ResponseFuture, TimeoutLayer, util::sync::Mutex};

pub(super) struct Routes {
    layer: TimeoutLayer,
    all: Vec<Route>,
    /// Calling a route takes `&mut`.
    used: ThreadLocal<RefCell<Vec<Option<Route>>>>,
}

impl Routes {
    /// Takes the routes out of `app`. The router that is left must be polled through a [`Handler`].
    pub(super) fn of(app: Router, layer: TimeoutLayer) -> (Router, Self) {
        let all = Arc::new(Mutex::new(Vec::new()));
        let numbered = all.clone();
        let number = layer_fn(move |route: Route| {
            let mut all = numbered.lock();
            all.push(route);
            Numbered(all.len() - 1)
        });
        // `with_state` makes axum build every route now, and not for each request.
        let router = app.layer(number).with_state(());
        let all = mem::take(&mut *all.lock());
        (router, Self { layer, all, used: ThreadLocal::new() })
    }

    #[inline]
    fn call(&self, number: usize, request: Request) -> RouteFuture<Infallible> {
        let mut used = self.used.get_or(|| vec![None; self.all.len()].into()).borrow_mut();
        used[number].get_or_insert_with(|| self.all[number].clone()).call(request)
    }
}

/// A connection's share in the routes, so that its requests do not write to a count that every thread shares.
pub(super) type Lease = Arc<Arc<Routes>>;

thread_local! {
    /// What a route needs to start a request. A request extension would cost an allocation.
    static STARTING: Cell<Option<(Lease, Arc<Exchange>)>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Numbered(usize);

impl Service<Request> for Numbered {
    type Response = Response;
    type Error = Infallible;
    type Future = ResponseFuture<RouteFuture<Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request) -> Self::Future {
        let (routes, exchange) =
            STARTING.take().expect("a router calls one route, in its future's first poll");
        routes.layer.serve(request, exchange, |request| routes.call(self.0, request))
    }
}

/// The router's future.
pub(super) struct Handler {
    pub(super) route: RouteFuture<Infallible>,
    /// Until the first poll.
    pub(super) start: Option<(Lease, Arc<Exchange>)>,
}

impl Future for Handler {
    type Output = Result<Response, Infallible>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some(start) = this.start.take() {
            STARTING.set(Some(start));
        }
        Pin::new(&mut this.route).poll(cx)
    }
}
