//! The `tracing` layer for spans, and its filter.

use tracing::{Level, Metadata, Subscriber, subscriber::Interest};
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    layer::{Context, Filter},
    registry::LookupSpan,
};

use super::Telemetry;
use crate::sys::layer::{FilteredAtStart, Guarded};

/// `axum-tracing-opentelemetry` and its relatives make their spans under this target, at TRACE.
const INSTRUMENTATION: &str = "otel::tracing";

impl Telemetry {
    /// The `tracing` layer that turns the application's spans and events into OpenTelemetry's.
    ///
    /// It takes INFO and above, because debug output may hold queries and private values; for more, see
    /// [`layer_with`](Self::layer_with). It is `tracing-opentelemetry`'s layer, without the attributes for
    /// location, thread, target and idle time.
    pub fn layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        self.layer_with(Targets::new().with_default(Level::INFO))
    }

    /// Like [`layer`](Self::layer), but takes the spans and events that `targets` enables.
    ///
    /// ```no_run
    /// use tracing_subscriber::prelude::*;
    ///
    /// let telemetry = lastwords::otel::from_env()?;
    /// tracing_subscriber::registry().with(telemetry.layer_with("info,shop=debug".parse()?)).init();
    /// # Ok::<_, lastwords::BoxError>(())
    /// ```
    pub fn layer_with<S>(&self, targets: Targets) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let tracer = self.tracer();
        let filter = Wanted(tracer.is_some().then_some(targets));
        let layer = tracer.map(|tracer| {
            let inner = tracing_opentelemetry::layer()
                .with_tracer(tracer)
                .with_location(false)
                .with_threads(false)
                .with_target(false)
                .with_tracked_inactivity(false);
            // A per-layer filter forgets its answer if the fields of a span or an event log something
            // themselves, so it is asked again. Records of the `log` crate all have one target by then.
            let filter = filter.clone();
            Guarded { inner, wanted: move |it: &Metadata<'_>| filter.wants(it) || it.target() == "log" }
        });
        // Also when there is no layer, because one without a filter would enable every callsite.
        FilteredAtStart(layer.with_filter(filter))
    }
}

/// `None` wants nothing.
#[derive(Clone)]
struct Wanted(Option<Targets>);

impl Wanted {
    fn wants(&self, metadata: &Metadata<'_>) -> bool {
        let Some(targets) = &self.0 else { return false };
        targets.would_enable(metadata.target(), metadata.level())
            || (metadata.is_span() && matches!(metadata.target(), "lastwords" | INSTRUMENTATION))
    }
}

impl<S> Filter<S> for Wanted {
    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        self.wants(metadata)
    }

    /// Never `always`. Per-layer filters leave their answers in a thread-local, and a check that no event
    /// follows (`enabled!`, `log_enabled!`) leaves its refusals there. A callsite that every filter always
    /// wants would skip the filters and be dropped by those. This way each callsite asks all of them afresh.
    fn callsite_enabled(&self, metadata: &'static Metadata<'static>) -> Interest {
        if self.wants(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if self.0.is_some() { LevelFilter::TRACE } else { LevelFilter::OFF })
    }
}
