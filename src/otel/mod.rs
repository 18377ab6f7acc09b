//! OpenTelemetry: the server span, the open spans, the export queue and the flush.
//!
//! ```no_run
//! use tracing_subscriber::prelude::*;
//!
//! # fn main() -> Result<(), lastwords::Error> {
//! let telemetry = lastwords::otel::from_env()?;
//! tracing_subscriber::registry().with(telemetry.layer()).init();
//!
//! // Under `serve` and `run`, this is `Server::telemetry`.
//! let worker = lastwords::Worker::new(lastwords::Settings::new());
//! telemetry.attach(&worker);
//! # Ok(())
//! # }
//! ```

mod codec;
mod conventions;
mod env;
mod export;
mod layer;
mod logs;
mod metrics;
mod noted;
mod otlp;
mod recovery;
mod telemetry;
mod trace;

pub use export::Processor;
pub use telemetry::{Telemetry, from_env};
pub use trace::{Span, Tracer};
