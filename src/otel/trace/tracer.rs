//! A tracer that puts the spans of a request into its [`RequestSpans`].

use std::{borrow::Cow, cell::Cell, sync::Arc, time::SystemTime};

use opentelemetry::{
    Context, InstrumentationScope,
    trace::{self, Span as _, SpanBuilder, SpanContext, SpanKind, TraceContextExt, Tracer as _},
};
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, SamplingDecision, SdkTracer, SdkTracerProvider, ShouldSample, SpanLimits,
};

use super::{
    Span,
    recording::{Change, Open, Opening, Recording},
    request,
    request_spans::RequestSpans,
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
pub(super) struct Sampling {
    pub(super) sampler: Box<dyn ShouldSample>,
    pub(super) limits: SpanLimits,
}

/// A tracer whose spans can be exported while they are open; see [`Telemetry::tracer`](crate::otel::Telemetry::tracer).
#[derive(Clone, Debug)]
pub struct Tracer {
    sdk: SdkTracer,
    scope: InstrumentationScope,
    sampling: Option<Arc<Sampling>>,
    processor: Processor,
}

/// What a span is to a request.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The span's record leaves out this many of its first attributes, which the request's own record has.
    Server {
        recorded_elsewhere: usize,
    },
    Child,
    None,
}

impl Purpose {
    /// Whether the span has its data even if it is not sampled. A child that the sampler drops from a
    /// sampled trace is not wanted in a note either.
    fn is_kept(self, parent: &SpanContext) -> bool {
        match self {
            Self::Server { .. } => true,
            Self::Child => !parent.is_sampled(),
            Self::None => false,
        }
    }

    /// How many attributes its record skips, if it goes in the recorder when it is sampled.
    fn recorded_from(self) -> Option<usize> {
        match self {
            Self::Server { recorded_elsewhere } => Some(recorded_elsewhere),
            Self::Child => Some(0),
            Self::None => None,
        }
    }
}

impl Tracer {
    pub(super) fn with_sampling(self, sampling: Option<Sampling>) -> Self {
        Self { sampling: sampling.map(Arc::new), ..self }
    }

    /// Asks the sampler, and starts the span.
    #[inline(always)]
    pub(super) fn begin(
        &self,
        mut builder: SpanBuilder,
        parent: &Context,
        purpose: Purpose,
    ) -> (SpanContext, Option<Open>) {
        let Some(Sampling { sampler, limits }) = self.sampling.as_deref() else {
            return self.begin_in_sdk(builder, parent, purpose);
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
        if !sampled && !purpose.is_kept(above) {
            return (context, None);
        }
        let recording = Recording::own(builder, &context, above, &self.scope, *limits);
        let skipped = purpose.recorded_from().filter(|_| sampled);
        let record = skipped.and_then(|skipped| recording.record(skipped, &self.processor));
        (context, Some(Open { recording, sampled, record }))
    }

    /// The SDK takes the builder and gives nothing of it back, so what may be needed is made beforehand.
    fn begin_in_sdk(
        &self,
        builder: SpanBuilder,
        parent: &Context,
        purpose: Purpose,
    ) -> (SpanContext, Option<Open>) {
        let parent_span = parent.span();
        let above = parent_span.span_context();
        let copy = purpose.is_kept(above).then(|| builder.clone());
        let skipped = purpose.recorded_from().filter(|_| self.processor.records());
        let opening = skipped.filter(|_| copy.is_none()).map(|skipped| self.opening(&builder, skipped));

        let span = self.sdk.build_with_context(builder, parent);
        let context = span.span_context().clone();
        let sampled = context.is_sampled();
        let record = skipped.filter(|_| sampled).and_then(|skipped| {
            let mut opening = opening.or_else(|| Some(self.opening(copy.as_ref()?, skipped)))?;
            opening.record(&context, above.span_id(), above.is_remote())
        });
        let recording = match copy {
            _ if span.is_recording() => Recording::Sdk(Box::new(span)),
            Some(copy) if context.is_valid() => {
                Recording::own(copy, &context, above, &self.scope, SpanLimits::default())
            }
            _ => return (context, None),
        };
        (context, Some(Open { recording, sampled, record }))
    }

    fn opening(&self, builder: &SpanBuilder, skipped: usize) -> Opening {
        let kind = builder.span_kind.as_ref().unwrap_or(&SpanKind::Internal);
        let start = builder.start_time.unwrap_or_else(SystemTime::now);
        let attributes = builder.attributes.as_ref().and_then(|all| all.get(skipped..)).unwrap_or_default();
        Opening::new(&self.scope, &builder.name, kind, start, attributes, &self.processor)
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
        let (context, server) = self.begin(builder, parent, Purpose::Server { recorded_elsewhere: 0 });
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
        let purpose = if spans.is_some() { Purpose::Child } else { Purpose::None };
        let (context, child) = self.begin(builder, parent, purpose);
        let Some(child) = child else { return Span::ended(context) };
        let Some(spans) = spans else { return Span::alone(context, child.recording, self.processor.clone()) };
        match spans.add_child(child, started) {
            Ok(index) => Span::child(context, spans, index),
            Err(Some(recording)) => Span::alone(context, recording, self.processor.clone()),
            Err(None) => Span::ended(context),
        }
    }
}
