//! An application that can be slow in every way, configured by `LASTWORDS_*` and `OTEL_*` variables.
//!
//! ```sh
//! LASTWORDS_SERVICE_TIMEOUT=1 LASTWORDS_TERM_ON_TIMEOUT=1 cargo run --release --example sleepy
//! curl -i 'localhost:3000/sleepy?nap_seconds=60'
//! ```

mod routes;

use std::{io::IsTerminal, process::ExitCode};

use tracing_subscriber::{EnvFilter, filter::LevelFilter, fmt, prelude::*};

fn main() -> Result<ExitCode, lastwords::Error> {
    let telemetry = lastwords::otel::from_env()?;
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let log = fmt::layer().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry().with(telemetry.layer()).with(log.with_filter(filter)).init();

    lastwords::Server::new().with_env()?.telemetry(telemetry).run(async |_worker| Ok(routes::router()))
}
