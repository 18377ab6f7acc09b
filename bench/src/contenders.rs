//! The layers that are compared, each around the same handler.

use std::time::Duration;

use axum::extract::Request;
use http::StatusCode;
use lastwords::{Settings, TimeoutLayer, Worker};
use tokio::runtime::{Builder, Runtime};
use tower::{Layer, Service, service_fn};

use crate::ring::Handler;

pub const BARE: &str = "bare";
pub const OURS: &str = "lastwords";
pub const PEERS: [&str; 3] = ["tower", "tower-http", "pingora"];

const BUDGET: Duration = Duration::from_secs(15);

pub trait Contender: Service<Request> + Clone + Send {}
impl<S: Service<Request> + Clone + Send> Contender for S {}

/// A closure that is generic over the service, so that nothing is boxed.
pub trait Visitor {
    fn visit(&mut self, name: &str, service: impl Contender);
}

pub fn each(mut handler: Handler, visitor: &mut impl Visitor) {
    let [tower, tower_http, pingora] = PEERS;
    let worker = Worker::new(Settings::new().service_timeout(BUDGET));
    let unavailable = StatusCode::SERVICE_UNAVAILABLE;
    visitor.visit(BARE, handler);
    visitor.visit(OURS, TimeoutLayer::for_worker(&worker).layer(handler));
    visitor.visit(tower, tower::timeout::Timeout::new(handler, BUDGET));
    visitor.visit(tower_http, tower_http::timeout::Timeout::with_status_code(handler, unavailable, BUDGET));
    visitor
        .visit(pingora, service_fn(move |request| pingora_timeout::timeout(BUDGET, handler.call(request))));
}

/// The runtime for the peers' timers.
///
/// Like a real server's it has an earlier timer pending. Without one, each new timer would wake the
/// timer's thread with a system call, and tower would look slower than it is.
pub fn runtime() -> Runtime {
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("a runtime");
    runtime.spawn(async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    runtime
}
