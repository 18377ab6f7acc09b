//! Which spans the telemetry's layer takes, beside a layer that wants them all.

use std::sync::{Arc, Mutex};

use lastwords::otel::{Processor, Telemetry};
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use tracing::{Instrument, Subscriber, span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, layer::Context, prelude::*};

#[derive(Clone, Debug, Default)]
struct Exported(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Exported {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Targets(Arc<Mutex<Vec<&'static str>>>);

impl<S: Subscriber> Layer<S> for Targets {
    fn on_new_span(&self, span: &span::Attributes<'_>, _: &span::Id, _: Context<'_, S>) {
        self.0.lock().unwrap().push(span.metadata().target());
    }
}

#[tokio::test]
async fn applications_debug_spans_are_exported_and_a_librarys_are_not() {
    let (exported, seen) = (Exported::default(), Targets::default());
    let processor = Processor::new(exported.clone()).unwrap();
    let provider = SdkTracerProvider::builder().with_span_processor(processor.clone()).build();
    let telemetry = Telemetry::new(provider.clone(), processor, TraceContextPropagator::new(), None).unwrap();
    tracing_subscriber::registry().with(telemetry.layer()).with(seen.clone()).init();

    let outer = tracing::debug_span!("outer");
    let outer_id = outer.context().span().span_context().span_id();
    let work = async {
        // h2 enters and closes spans below INFO.
        let (client, _server) = tokio::io::duplex(1024);
        drop(h2::client::handshake(client).await.unwrap());
        tracing::trace_span!("inner").in_scope(|| ());
    };
    work.instrument(outer).await;
    provider.force_flush().unwrap();

    assert!(seen.0.lock().unwrap().iter().any(|target| target.starts_with("h2::")));
    let spans = exported.0.lock().unwrap();
    assert_eq!(spans.iter().map(|span| &*span.name).collect::<Vec<_>>(), ["inner", "outer"]);
    assert_eq!(spans[0].parent_span_id, outer_id);
}
