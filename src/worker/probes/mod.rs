//! `/livez`, `/readyz` and `/status`.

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

use self::status::Status;
use crate::{
    Error, Settings, Worker,
    lifecycle::{life::Life, phase::Phase},
    util::{log, socket::Bound},
};

/// How often the application's readiness check runs, and how long it may take.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_WITHIN: Duration = Duration::from_secs(2);
/// How long a worker waits for its supervisor's view before it gives its own.
const SUPERVISOR_WAIT: Duration = Duration::from_secs(1);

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

impl Source for Worker {
    /// Being replaced is not a reason to take the server out of rotation.
    fn is_ready(&self) -> bool {
        let stopping = |life: &Life| {
            life.stop.is_some() || (self.state.index.is_none() && life.status.phase > Phase::Serving)
        };
        self.state.read(|life| life.booted && life.failing_checks == 0 && !stopping(life))
    }

    async fn status(&self) -> String {
        if self.state.index.is_some() {
            let mut answers = self.parts.cluster_status.subscribe();
            self.state.update(|life| life.status_wanted += 1);
            if matches!(tokio::time::timeout(SUPERVISOR_WAIT, answers.changed()).await, Ok(Ok(()))) {
                return answers.borrow().clone();
            }
        }
        Status::of_worker(self, self.is_ready()).to_json()
    }
}

impl Worker {
    /// `/livez`, `/readyz` and `/status`, to merge into the application's own router. There they need
    /// a free thread; on `health_listen` they do not.
    pub fn health_routes<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        routes(self.clone(), self.state.settings.status_public)
    }

    /// Makes readiness depend on `check`, which runs now and then every second. It has failed if it
    /// panics, or takes more than two seconds.
    pub async fn ready_when<F>(&self, check: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let (state, mut failing) = (self.state.clone(), false);
        let mut record = move |passed: bool| {
            if std::mem::replace(&mut failing, !passed) == passed {
                state.update(|life| {
                    life.failing_checks =
                        if passed { life.failing_checks - 1 } else { life.failing_checks + 1 }
                });
            }
        };
        let check = Arc::new(check);
        let mut run = async move || {
            let check = check.clone();
            let mut running = tokio::spawn(async move { check().await });
            let outcome = tokio::time::timeout(CHECK_WITHIN, &mut running).await;
            record(matches!(outcome, Ok(Ok(true))));
            running.abort();
            running.abort_handle()
        };
        let (state, mut last) = (self.state.clone(), run().await);
        tokio::spawn(async move {
            while tokio::time::timeout(CHECK_EVERY, state.reached(Phase::Draining)).await.is_err() {
                // A check that blocks cannot be aborted, and must not take a second thread.
                if last.is_finished() {
                    last = run().await;
                }
            }
        });
    }
}
