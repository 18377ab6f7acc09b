//! A request's spans, from their start until they are queued or dropped.
//!
//! A sampled span is queued when it ends. An unsampled one is kept with its request, and is queued only
//! if the request gets a note.

mod headers;
mod kept;
mod recording;
mod request;
mod request_spans;
mod span;
#[cfg(test)]
mod tests;
mod tracer;

use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
pub(super) use request::start;
pub use span::Span;
pub(super) use tracer::Provider;
pub use tracer::Tracer;

use super::{
    Processor, conventions,
    env::{self, Vars},
    metrics::Metrics,
};

/// What every traced request uses.
pub(super) struct Tracing {
    pub(super) provider: SdkTracerProvider,
    pub(super) processor: Processor,
    pub(super) metrics: Option<Metrics>,
    pub(super) tracer: Tracer,
    propagator: Box<dyn TextMapPropagator + Send + Sync>,
}

impl Tracing {
    /// For a provider that may have other processors, and so must see every span.
    pub(super) fn new(
        provider: SdkTracerProvider,
        processor: Processor,
        propagator: impl TextMapPropagator + Send + Sync + 'static,
        metrics: Option<Metrics>,
    ) -> &'static Self {
        Self::with_sampler(provider, processor, propagator, metrics, None)
    }

    /// For the provider that `vars` configure, whose only processor is ours.
    pub(super) fn from_vars(
        provider: SdkTracerProvider,
        processor: Processor,
        vars: &Vars,
        metrics: Option<Metrics>,
    ) -> &'static Self {
        Self::with_sampler(provider, processor, env::propagator(vars), metrics, Some(env::sampler(vars)))
    }

    /// Kept for the life of the process, like the global provider that shares its parts. That saves
    /// each request from writing to a reference count that every thread shares.
    fn with_sampler(
        provider: SdkTracerProvider,
        processor: Processor,
        propagator: impl TextMapPropagator + Send + Sync + 'static,
        metrics: Option<Metrics>,
        sampler: Option<Sampler>,
    ) -> &'static Self {
        let tracer = Provider(provider.clone(), processor.clone())
            .tracer_with_scope(conventions::scope())
            .with_sampler(sampler);
        Box::leak(Box::new(Self { provider, processor, metrics, tracer, propagator: Box::new(propagator) }))
    }
}
