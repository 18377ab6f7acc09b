//! The application under lastwords, configured by `LASTWORDS_*` and `OTEL_*` variables.

use std::process::ExitCode;

use tracing_subscriber::prelude::*;

use crate::app::router;

pub fn run() -> Result<ExitCode, lastwords::Error> {
    let telemetry = lastwords::otel::from_env()?;
    tracing_subscriber::registry().with(telemetry.layer()).init();
    lastwords::Server::new().with_env()?.telemetry(telemetry).run(|_worker| async move { Ok(router()) })
}
