//! The layer on each of a router's routes, which is the only place where the route is known.
//!
//! axum clones a route's whole stack for each request, and a layer's call clones what is under it
//! again. So the router gets only a number for each route, and every thread keeps the routes it uses.

use std::{
    cell::RefCell,
    convert::Infallible,
    mem,
    sync::{Arc, LazyLock},
    task::{Context, Poll},
};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    response::Response,
    routing::{Route, future::RouteFuture},
};
use http::{Extensions, HeaderValue, Version};
use thread_local::ThreadLocal;
use tower_layer::layer_fn;
use tower_service::Service;

use super::bursts::Routed;
use crate::{
    request::{RequestHandle, Responder, reply::REQUEST_ID},
    timeout::{ResponseFuture, TimeoutLayer},
    util::sync::Mutex,
};

/// The router's future.
pub(super) type Handler = RouteFuture<Infallible>;

/// Empty, with room for ours and axum's. A clone keeps that room, which saves each request from growing its map.
static ROOMY: LazyLock<Extensions> = LazyLock::new(|| {
    let mut extensions = Extensions::new();
    let _ = (
        extensions.insert(0_u8),
        extensions.insert(0_u16),
        extensions.insert(0_u32),
        extensions.insert(0_u64),
    );
    extensions.clear();
    extensions
});

pub(super) struct Routes {
    /// Has only a number for each route.
    router: Router,
    layer: TimeoutLayer,
    generates_ids: bool,
    all: Vec<Route>,
    own: ThreadLocal<OwnRoutes>,
}

/// One thread's clones, because calling a router or a route takes `&mut`.
struct OwnRoutes {
    router: RefCell<Router>,
    used: RefCell<Vec<Option<Route>>>,
}

/// The outer count is the connection's, so that requests do not write to one that every thread shares.
pub(super) type ConnectionRoutes = Arc<Arc<Routes>>;

/// What a route needs to start a request, which brings it through the router as an extension.
#[derive(Clone)]
struct Dispatch {
    routes: ConnectionRoutes,
    responder: Arc<dyn Responder>,
}

/// Finds the request's route. Nothing of the application's runs before the result is polled.
#[inline]
pub(super) fn route(
    routes: &ConnectionRoutes,
    mut request: Request,
    responder: Arc<dyn Responder>,
) -> Handler {
    let extensions = request.extensions_mut();
    if extensions.is_empty() {
        *extensions = ROOMY.clone();
    }
    if let Some(address) = responder.peer().address {
        extensions.insert(ConnectInfo(address));
    }
    extensions.insert(Dispatch { routes: routes.clone(), responder });
    routes.own().router.borrow_mut().call(request)
}

impl Routes {
    /// Takes the routes out of `app`.
    pub(super) fn of(app: Router, layer: TimeoutLayer, generates_ids: bool) -> Self {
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
        Self { router, layer, generates_ids, all, own: ThreadLocal::new() }
    }

    #[inline]
    fn own(&self) -> &OwnRoutes {
        self.own.get_or(|| OwnRoutes {
            router: self.router.clone().into(),
            used: vec![None; self.all.len()].into(),
        })
    }

    pub(super) fn layer(&self) -> &TimeoutLayer {
        &self.layer
    }

    #[inline]
    fn call(&self, number: usize, mut request: Request) -> Routed {
        if self.generates_ids {
            give_id(&mut request);
        }
        let mut used = self.own().used.borrow_mut();
        let is_http2 = request.version() == Version::HTTP_2;
        Routed {
            future: used[number].get_or_insert_with(|| self.all[number].clone()).call(request),
            is_http2,
        }
    }
}

/// Gives a request that has no id a random UUID. An id that middleware further in made up could not be seen
/// from here, while such middleware keeps one that is there.
fn give_id(request: &mut Request) {
    if let http::header::Entry::Vacant(header) = request.headers_mut().entry(REQUEST_ID) {
        let mut text = [0; uuid::fmt::Hyphenated::LENGTH];
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid();
        let id = id.hyphenated().encode_lower(&mut text);
        header.insert(HeaderValue::from_str(id).expect("a UUID is a valid header value"));
        if let Some(running) = RequestHandle::innermost() {
            running.with(|entry| entry.learn("", id.as_bytes()));
        }
    }
}

#[derive(Clone, Copy)]
struct Numbered(usize);

impl Service<Request> for Numbered {
    type Response = Response;
    type Error = Infallible;
    type Future = ResponseFuture<Routed>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, mut request: Request) -> Self::Future {
        let Dispatch { routes, responder } =
            request.extensions_mut().remove().expect("`route` gives every request its dispatch");
        routes.layer.serve(request, responder, |request| routes.call(self.0, request))
    }
}
