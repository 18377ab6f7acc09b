//! A tracer that puts the spans of a request into its [`RequestSpans`].

use std::{borrow::Cow, cell::Cell, sync::Arc};

use opentelemetry::{
    Context, InstrumentationScope,
    trace::{self, Span as _, SpanBuilder, SpanContext, SpanKind, TraceContextExt, Tracer as _},
};
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, SamplingDecision, SdkTracer, SdkTracerProvider, ShouldSample, SpanLimits,
};

use super::{
    Span,
    recording::{Change, Recording},
    request,
    request_spans::{Open, RequestSpans},
    span::Role,
};
use crate::otel::{Processor, export};

thread_local! {
    /// The request whose server span is to stand for the next span that is built on this thread.
    pub(super) static HANDOFF: Cell<Option<Arc<RequestSpans>>> = const { Cell::new(None) };
}

#[derive(Debug)]
pub(crate) struct Provider(pub(crate) SdkTracerProvider, pub(crate) Processor);

impl trace::TracerProvider for Provider {
    type Tracer = Tracer;

    fn tracer_with_scope(&self, scope: InstrumentationScope) -> Tracer {
        let sdk = self.0.tracer_with_scope(scope.clone());
        Tracer { sdk, scope, sampling: None, processor: self.1.clone() }
    }
}

/// The settings of a provider whose only processor is ours. With them a tracer can do without the SDK's
/// spans, which cannot be read while they are open and keep nothing when they are unsampled.
#[derive(Debug)]
pub(crate) struct Sampling {
    pub(crate) sampler: Box<dyn ShouldSample>,
    pub(crate) limits: SpanLimits,
}

/// A tracer whose spans can be exported while they are open; see [`Telemetry::tracer`](crate::otel::Telemetry::tracer).
#[derive(Clone, Debug)]
pub struct Tracer {
    sdk: SdkTracer,
    scope: InstrumentationScope,
    sampling: Option<Arc<Sampling>>,
    processor: Processor,
}

impl Tracer {
    pub(super) fn with_sampling(self, sampling: Option<Sampling>) -> Self {
        Self { sampling: sampling.map(Arc::new), ..self }
    }

    /// Asks the sampler, and starts the span. If `keep`, it is recorded even though it is not sampled.
    #[inline(always)]
    pub(super) fn begin(
        &self,
        mut builder: SpanBuilder,
        parent: &Context,
        keep: bool,
    ) -> (SpanContext, Option<Recording>) {
        let Some(Sampling { sampler, limits }) = self.sampling.as_deref() else {
            return self.begin_in_sdk(builder, parent, keep);
        };
        if parent.is_telemetry_suppressed() {
            return (SpanContext::NONE, None);
        }
        let (parent_span, no_parent) = (parent.span(), SpanContext::NONE);
        let above = Some(parent_span.span_context()).filter(|it| it.is_valid()).unwrap_or(&no_parent);
        let random = RandomIdGenerator::default();
        let trace_id = if above.is_valid() { above.trace_id() } else { random.new_trace_id() };
        let result = sampler.should_sample(
            Some(parent),
            trace_id,
            &builder.name,
            builder.span_kind.as_ref().unwrap_or(&SpanKind::Internal),
            builder.attributes.as_deref().unwrap_or_default(),
            builder.links.as_deref().unwrap_or_default(),
        );
        if !result.attributes.is_empty() {
            builder.attributes.get_or_insert_default().extend(result.attributes);
        }
        let sampled = result.decision == SamplingDecision::RecordAndSample;
        let flags = above.trace_flags().with_sampled(sampled);
        let context = SpanContext::new(trace_id, random.new_span_id(), flags, false, result.trace_state);
        if !sampled && !keep {
            return (context, None);
        }
        let recording = Recording::own(builder, &context, above, &self.scope, *limits);
        (context, Some(recording))
    }

    fn begin_in_sdk(
        &self,
        builder: SpanBuilder,
        parent: &Context,
        keep: bool,
    ) -> (SpanContext, Option<Recording>) {
        let copy = keep.then(|| builder.clone());
        let span = self.sdk.build_with_context(builder, parent);
        let context = span.span_context().clone();
        let recording = match copy {
            _ if span.is_recording() => Some(Recording::Sdk(Box::new(span))),
            Some(copy) if context.is_valid() => {
                let limits = SpanLimits::default();
                Some(Recording::own(copy, &context, parent.span().span_context(), &self.scope, limits))
            }
            _ => None,
        };
        (context, recording)
    }

    /// A server span of other instrumentation.
    fn server(&self, builder: SpanBuilder, parent: &Context) -> Span {
        // Inside the layer, it shares the span that the request has.
        if let Some(spans) = request::entered().filter(|spans| !spans.is_job() && spans.is_open()) {
            spans.change_server(|server| {
                for attribute in builder.attributes.into_iter().flatten() {
                    server.apply(Change::Attribute(attribute));
                }
            });
            return Span::server(spans, Role::Guest);
        }
        // Outside, it keeps its span, and the layer adopts that.
        let (context, recording) = self.begin(builder, parent, true);
        let server = recording.map(|it| Open::new(it, context.is_sampled(), 0, &self.processor));
        let parent = parent.span().span_context().span_id();
        let spans = RequestSpans::new(context, parent, server, Cow::Owned(self.processor.clone()), false);
        spans.offer();
        Span::server(spans, Role::Owner)
    }
}

impl trace::Tracer for Tracer {
    type Span = Span;

    fn build_with_context(&self, builder: SpanBuilder, parent: &Context) -> Span {
        if let Some(spans) = HANDOFF.try_with(Cell::take).ok().flatten() {
            return Span::server(spans, Role::Handler);
        }
        if export::is_exporting() {
            return Span::ended(SpanContext::NONE);
        }
        if builder.span_kind == Some(SpanKind::Server) {
            return self.server(builder, parent);
        }
        let parent_span = parent.span();
        let above = parent_span.span_context();
        let spans = parent.get::<Arc<RequestSpans>>().cloned().or_else(request::entered);
        let spans = spans.filter(|spans| spans.context().trace_id() == above.trace_id());
        let started = builder.start_time;
        // A span that the sampler drops from a sampled trace is not wanted in a note either.
        let (context, recording) = self.begin(builder, parent, spans.is_some() && !above.is_sampled());
        let Some(recording) = recording else { return Span::ended(context) };
        let Some(spans) = spans else { return Span::alone(context, recording, self.processor.clone()) };

        let child = Open::new(recording, context.is_sampled(), 0, spans.processor());
        match spans.add_child(child, started) {
            Ok(index) => Span::child(context, spans, index),
            Err(Some(recording)) => Span::alone(context, *recording, self.processor.clone()),
            Err(None) => Span::ended(context),
        }
    }
}
