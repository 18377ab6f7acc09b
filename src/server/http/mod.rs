//! Connections, and their drain.

mod bursts;
mod closing;
mod conn_state;
mod connection;
mod detached;
mod exchange;
mod response;
mod routes;
pub(super) mod task;

use std::{any::Any, convert::Infallible, pin::pin, sync::Arc};

use axum::{Router, extract::Request, response::IntoResponse};
pub use conn_state::Connection;
pub(crate) use connection::Wrap;
use tower_service::Service;

use self::{connection::Shared, routes::Routes};
use crate::{
    TimeoutLayer, Worker,
    lifecycle::{Event, phase::Phase},
    request::group::RequestGroup,
    timeout::Rules,
    util::socket::Listener,
};

/// What `serve` and `run` can serve: an axum `Router`, tonic's routes as one, or any tower service
/// that takes axum's request and cannot fail.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an application that lastwords can serve",
    note = "pass an axum `Router` whose state has been given with `with_state`, without `into_make_service`",
    note = "for tonic, pass `Routes::new(service).into_axum_router()`"
)]
pub trait App {
    #[doc(hidden)]
    fn into_router(self) -> Router;
}

#[diagnostic::do_not_recommend]
impl<S> App for S
where
    S: Service<Request, Error = Infallible, Response: IntoResponse, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    fn into_router(self) -> Router {
        // A router stays one, so that the layer goes on each route, where the route is known.
        let router = (&self as &dyn Any).downcast_ref::<Router>().cloned();
        router.unwrap_or_else(|| Router::new().fallback_service(self))
    }
}

/// The most connections taken from the kernel's queue when the whole server stops.
const LAST_ACCEPTS: usize = 4096;

/// A listener, and what is served on it.
pub(crate) struct Endpoint {
    pub(crate) listener: Listener,
    pub(crate) app: Router,
    pub(crate) wrap: Option<Wrap>,
}

/// Accepts on every endpoint until the drain begins. The connections then finish by themselves.
pub(crate) async fn serve(endpoints: Vec<Endpoint>, worker: Worker, rules: Rules) {
    let (group, lifecycle) = (worker.group().clone(), worker.lifecycle().clone());
    let layer = TimeoutLayer::with_rules(worker, rules);
    let mut loops = Vec::new();
    for Endpoint { listener, app, wrap } in endpoints {
        let routes = Routes::of(app, layer.clone(), group.settings().generate_request_id);
        let shared = Arc::new(Shared::new(group.clone(), routes, wrap));
        loops.push(accept(listener, shared, group.clone()));
    }
    lifecycle.handle(Event::Booted);
    for accepting in loops.into_iter().map(task::spawn_vital).collect::<Vec<_>>() {
        let _ = accepting.await;
    }
    lifecycle.handle(Event::Drained);
}

async fn accept(listener: Listener, shared: Arc<Shared>, group: Arc<RequestGroup>) {
    let _backlog = shared.answer_backlog_of(&listener);
    let mut draining = pin!(group.lifecycle().reached(Phase::Draining));
    loop {
        tokio::select! {
            biased;
            _ = &mut draining => break,
            (stream, peer) = listener.accept() => connection::start(&shared, stream, peer),
        }
    }
    // With no successor to accept them, the connections that the kernel has completed would be reset.
    let state = group.lifecycle().state();
    if !state.is_relieved() && (!group.is_supervised() || state.stop().is_some()) {
        for (stream, peer) in listener.into_waiting().take(LAST_ACCEPTS) {
            connection::start(&shared, stream, peer);
        }
    }
}
