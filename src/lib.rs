#![doc = include_str!("../docs/crate.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(all(feature = "serve", not(unix)))]
compile_error!(
    "the features `serve` and `supervisor` need Unix: set `default-features = false` for lastwords"
);

// Imports point down this list; docs/architecture.md has the tiers.
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "serve")]
mod server;
#[cfg(feature = "supervisor")]
mod supervisor;

#[cfg(feature = "otel")]
pub mod otel;
mod timeout;

mod worker;

mod request;

mod lifecycle;
#[cfg_attr(not(unix), allow(dead_code, reason = "a recorder is only created on Unix"))]
mod recorder;

mod note;

mod config;
#[cfg_attr(not(unix), allow(dead_code, unused_variables, reason = "much of it serves the recorder"))]
mod sys;
mod util;

#[cfg(feature = "serve")]
pub use self::server::{
    Handle, Server,
    http::{App, Connection},
    serve,
};
#[cfg(feature = "axum")]
pub use self::worker::notice::watch;
pub use self::{
    config::{MemoryLimit, Settings},
    lifecycle::phase::{Phase, Reason, Signal},
    note::{Cause, Frame, Neighbours, Note, RequestInfo, Wait, WaitingOn},
    request::events::{RequestEvent, RequestState},
    timeout::{
        BodyMode, Deadline, Follow, KeepBody, Limit, MeterBody, Metered, RequestBody, ResponseFuture,
        Timeout, TimeoutLayer, follow, spawn, spawn_blocking,
    },
    util::error::{BoxError, Error},
    worker::{
        JobError, Observation, Observer, Phases, Worker,
        notice::{Notice, UntilNotice, WATCH_PATH},
    },
};

/// Compiles the snippets of the manual. Those of `notes.md` and `sqlx.md` quote the shop, whose tests check them.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(#[doc = include_str!($path)] mod $name {})*};
    }
    pages! {
        readme: "../README.md",
        adopting: "../docs/adopting.md",
        bodies: "../docs/bodies.md",
        budgets: "../docs/budgets.md",
        connector: "../docs/connector.md",
        jobs: "../docs/jobs.md",
        migrating: "../docs/migrating.md",
        notice: "../docs/notice.md",
        recipes: "../docs/recipes.md",
        running: "../docs/running.md",
        settings: "../docs/settings.md",
        spans: "../docs/spans.md",
        telemetry: "../docs/telemetry.md",
    }
}

/// Makes a property test quick, and the same on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    Config { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
