//! `/livez`, `/readyz` and `/status`.

mod readiness;
pub(crate) mod status;

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tower_service::Service;

pub(super) use self::readiness::Readiness;
use crate::{
    config::Settings,
    util::{error::Error, log, socket::Bound},
};

/// Past this many connections to the probes the oldest is closed, so that clients cannot use up the
/// descriptors that a supervisor needs to start workers.
const MOST_CONNECTIONS: usize = 64;

/// What the probes speak for: a supervisor, or a worker.
pub(crate) trait Source: Send + Sync + 'static {
    fn is_ready(&self) -> bool;
    /// As JSON.
    fn status(&self) -> impl Future<Output = String> + Send;
}

/// Marks a request on a Unix socket of the probes' own, whose peer is on this machine.
#[derive(Clone, Copy)]
struct Local;

pub(crate) fn routes<S: Clone + Send + Sync + 'static>(source: impl Source, public: bool) -> Router<S> {
    let source = Arc::new(source);
    let asked = source.clone();
    let readyz = async move || match asked.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    let status = async move |request: Request| -> Response {
        if !public && !is_local(&request) {
            return (StatusCode::FORBIDDEN, "/status is for loopback peers, unless status_public is on\n")
                .into_response();
        }
        let headers =
            [(header::CONTENT_TYPE, "application/json"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        (headers, source.status().await).into_response()
    };
    Router::new()
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(readyz))
        .route("/status", get(status))
}

/// A proxy on this machine makes every client look local, and says so in a header.
fn is_local(request: &Request) -> bool {
    let forwarded = ["forwarded", "x-forwarded-for", "x-real-ip", "via"]
        .iter()
        .any(|name| request.headers().contains_key(*name));
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let loopback = peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback());
    !forwarded && (loopback || request.extensions().get::<Local>().is_some())
}

/// Listens on `health_listen`, if that is on.
pub(crate) fn bind(settings: &Settings) -> Result<Option<Bound>, Error> {
    let bound =
        settings.health_listen.as_ref().map(|address| Bound::to("health_listen", address)).transpose()?;
    Ok(bound.inspect(|bound| log::info(format!("probes on {bound}"))))
}

/// Serves `routes` on the calling runtime, for ever.
pub(crate) async fn serve(probes: Option<Bound>, routes: Router) {
    let listener = match probes.map(Bound::register) {
        Some(Ok(listener)) => listener,
        Some(Err(error)) => return log::error(format!("the probes are not served: {error}")),
        None => return,
    };
    let mut connections = VecDeque::<tokio::task::JoinHandle<_>>::new();
    loop {
        connections.retain(|connection| !connection.is_finished());
        if connections.len() > MOST_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            // It may be one of a burst, with its request not read yet.
            tokio::task::yield_now().await;
            oldest.abort();
            let _ = oldest.await;
        }
        let ((stream, peer), routes) = (listener.accept().await, routes.clone());
        let service = service_fn(move |mut request: Request<hyper::body::Incoming>| {
            match peer {
                Some(peer) => drop(request.extensions_mut().insert(ConnectInfo(peer))),
                None => drop(request.extensions_mut().insert(Local)),
            }
            routes.clone().call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(10)).max_buf_size(16 << 10);
        connections.push_back(tokio::spawn(http.serve_connection(TokioIo::new(stream), service)));
    }
}
