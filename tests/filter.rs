//! The telemetry's layer beside a log layer that has a filter of its own.

use std::sync::{Arc, Mutex};

use lastwords::otel::{Processor, Telemetry};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{EnvFilter, Layer, layer::Context, prelude::*};

#[derive(Clone, Debug, Default)]
struct Exported(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Exported {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Events(Arc<Mutex<usize>>);

impl<S: Subscriber> Layer<S> for Events {
    fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
        *self.0.lock().unwrap() += 1;
    }
}

#[test]
fn check_for_debug_output_loses_nothing_and_debug_output_is_not_exported() {
    let (exported, events) = (Exported::default(), Events::default());
    let processor = Processor::new(exported.clone()).unwrap();
    let provider = SdkTracerProvider::builder().with_span_processor(processor.clone()).build();
    let telemetry = Telemetry::new(provider.clone(), processor, TraceContextPropagator::new(), None).unwrap();
    let log = events.clone().with_filter(EnvFilter::new("info,filter=debug"));
    tracing_subscriber::registry().with(telemetry.layer()).with(log).init();

    // What sqlx does after each query.
    let check = || tracing::enabled!(target: "sqlx::query", Level::DEBUG);
    for _ in 0..30 {
        check();
        tracing::error!("payment declined");
        check();
        tracing::info_span!("refunding").in_scope(|| {
            // The inner span is made between the filters' answer for the outer one and its delivery.
            let card = || tracing::info_span!("reading").in_scope(|| 4111);
            tracing::debug_span!("private", card = card()).in_scope(|| tracing::debug!(card = card()));
        });
    }
    provider.force_flush().unwrap();

    assert_eq!(*events.0.lock().unwrap(), 60);
    let spans = exported.0.lock().unwrap();
    let names: Vec<_> = spans.iter().map(|span| &*span.name).collect();
    assert_eq!(names, ["reading", "reading", "refunding"].repeat(30));
    assert!(spans.iter().all(|span| span.events.is_empty()));
}
