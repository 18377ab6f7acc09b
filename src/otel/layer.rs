//! The `tracing` layer for spans.

use tracing::Subscriber;
use tracing_subscriber::{Layer, filter::LevelFilter, registry::LookupSpan};

use super::Telemetry;

impl Telemetry {
    /// The `tracing` layer that turns the application's spans and events into OpenTelemetry's.
    ///
    /// It is `tracing-opentelemetry`'s, without the attributes for location, thread, target and idle
    /// time. It takes INFO and above. For other choices, build that layer
    /// around [`tracer`](Self::tracer).
    pub fn layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        // Without a level hint, a library's check for DEBUG reaches the per-layer filters, which then
        // drop the next event or span for every layer.
        let filter = LevelFilter::INFO;
        self.tracer().map(|tracer| {
            tracing_opentelemetry::layer()
                .with_tracer(tracer)
                .with_location(false)
                .with_threads(false)
                .with_target(false)
                .with_tracked_inactivity(false)
                .with_filter(filter)
        })
    }
}
