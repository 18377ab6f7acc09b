#![doc = include_str!("../docs/crate.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Imports point down this list; docs/architecture.md has the tiers.
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "serve")]
mod server;
#[cfg(feature = "supervisor")]
mod supervisor;

#[cfg(feature = "serve")]
mod health;
mod notice;
#[cfg(feature = "serve")]
mod serve;
mod timeout;

#[cfg(feature = "otel")]
pub mod otel;

mod flight;
mod recorder;
mod reporter;
mod stack;
mod state;
mod watchdog;
mod worker;

mod budget;
mod clock;
mod config;
mod error;
mod head;
mod log;
mod note;
mod pool;
mod reply;
mod sync;
mod sys;

#[cfg(feature = "axum")]
pub use self::notice::watch;
pub use self::{
    config::Settings,
    error::{BoxError, Error},
    note::{Cause, Frame, Note, RequestInfo},
    notice::{Notice, UntilNotice, WATCH_PATH},
    state::{
        events::{RequestEvent, RequestState},
        phase::{Phase, Reason, Signal},
    },
    timeout::{
        Deadline, KeepBody, Limit, MeterBody, Metered, RequestBody, ResponseFuture, Timeout, TimeoutLayer,
    },
    worker::{Observation, Observer, Phases, Worker},
};
#[cfg(feature = "serve")]
pub use self::{
    serve::{App, Connection},
    server::{Handle, Server, serve},
};

/// Compiles every snippet of the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(#[doc = include_str!($path)] mod $name {})*};
    }
    pages! {
        readme: "../README.md",
        adopting: "../docs/adopting.md",
        budgets: "../docs/budgets.md",
        connector: "../docs/connector.md",
        migrating: "../docs/migrating.md",
        notice: "../docs/notice.md",
        running: "../docs/running.md",
        settings: "../docs/settings.md",
        telemetry: "../docs/telemetry.md",
    }
}

/// Makes a property test quick, and the same on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    Config { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
