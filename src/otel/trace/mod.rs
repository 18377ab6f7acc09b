//! A request's spans while they are open.

mod request;
mod request_spans;
mod tracer;

use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
pub(super) use request::start;
pub(super) use tracer::Provider;
pub use tracer::{Span, Tracer};

use super::{Processor, conventions, metrics::Metrics};

/// What every traced request uses.
pub(super) struct Tracing {
    pub(super) provider: SdkTracerProvider,
    pub(super) processor: Processor,
    pub(super) metrics: Option<Metrics>,
    pub(super) tracer: Tracer,
    propagator: Box<dyn TextMapPropagator + Send + Sync>,
}

impl Tracing {
    /// Kept for the life of the process, like the global provider that shares its parts. That saves
    /// each request from writing to a reference count that every thread shares.
    pub(super) fn new(
        provider: SdkTracerProvider,
        processor: Processor,
        propagator: impl TextMapPropagator + Send + Sync + 'static,
        metrics: Option<Metrics>,
    ) -> &'static Self {
        let tracer = Provider(provider.clone(), processor.clone()).tracer_with_scope(conventions::scope());
        Box::leak(Box::new(Self { provider, processor, metrics, tracer, propagator: Box::new(propagator) }))
    }
}
