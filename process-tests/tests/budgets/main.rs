//! Budgets, queue time, gRPC, observers and metrics: in this process on a paused clock, and from outside.

use process_tests as support;

mod clients;
mod fit;
mod grpc;
mod live;
mod nesting;
mod observers;
mod paused;
mod queueing;
mod responses;
mod routes;
mod signals;

use std::time::{Duration, SystemTime};

/// The fixture, served by `host`.
fn fixture(host: &str) -> support::Launch {
    support::Launch::example("fixture-streams").env("HOST", host)
}

/// An `X-Request-Start` as Heroku writes it.
fn stamp(ago: Duration) -> String {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap() - ago).as_millis().to_string()
}
