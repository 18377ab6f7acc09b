//! A tracer that puts the spans of a request into its [`RequestSpans`].

use std::{borrow::Cow, cell::Cell, sync::Arc, time::SystemTime};

use opentelemetry::{
    Context, InstrumentationScope,
    trace::{self, Span as _, SpanBuilder, SpanContext, SpanKind, TraceContextExt, Tracer as _},
};
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, Sampler, SamplingDecision, SdkTracer, SdkTracerProvider, ShouldSample,
};

use super::{
    Span,
    recording::{self, Change, Open, Recording},
    request,
    request_spans::RequestSpans,
    span::Role,
};
use crate::otel::{
    Processor,
    codec::{self, EncodedSpan},
    conventions::{Description, IDENTITY_KEYS},
    export,
};

thread_local! {
    /// The request whose server span is to stand for the next span that is built on this thread.
    pub(super) static HANDOFF: Cell<Option<Arc<RequestSpans>>> = const { Cell::new(None) };
}

#[derive(Debug)]
pub(crate) struct Provider(pub(crate) SdkTracerProvider, pub(crate) Processor);

impl trace::TracerProvider for Provider {
    type Tracer = Tracer;

    fn tracer_with_scope(&self, scope: InstrumentationScope) -> Tracer {
        let encoded = codec::encode_scope(&scope).into();
        Tracer {
            sdk: self.0.tracer_with_scope(scope),
            scope: encoded,
            sampler: None,
            processor: self.1.clone(),
        }
    }
}

/// A tracer whose spans can be exported while they are open; see [`Telemetry::tracer`](crate::otel::Telemetry::tracer).
#[derive(Clone, Debug)]
pub struct Tracer {
    sdk: SdkTracer,
    /// Encoded.
    scope: Arc<[u8]>,
    /// The sampler of a provider whose only processor is ours. With it the tracer can do without the SDK's spans,
    /// which cannot be read while they are open and keep nothing when they are unsampled.
    sampler: Option<Sampler>,
    processor: Processor,
}

/// What a span is to a request.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    /// With what describes it beside its builder, unless other instrumentation has started it.
    Server(Option<&'a Description<'a>>),
    Child,
    None,
}

impl Purpose<'_> {
    /// Whether the span has its data even if it is not sampled. A child that the sampler drops from a
    /// sampled trace is not wanted in a note either.
    fn is_kept(self, parent: &SpanContext) -> bool {
        match self {
            Self::Server(_) => true,
            Self::Child => !parent.is_sampled(),
            Self::None => false,
        }
    }

    /// If the span goes in the recorder when it is sampled: the keys that the request's own record has too.
    fn redundant_keys(self) -> Option<&'static [&'static str]> {
        match self {
            Self::Server(Some(_)) => Some(&IDENTITY_KEYS),
            Self::Server(None) | Self::Child => Some(&[]),
            Self::None => None,
        }
    }
}

impl Tracer {
    pub(super) fn with_sampler(self, sampler: Option<Sampler>) -> Self {
        Self { sampler, ..self }
    }

    /// Asks the sampler, and starts the span.
    #[inline(always)]
    pub(super) fn begin(
        &self,
        builder: SpanBuilder,
        parent: &Context,
        purpose: Purpose<'_>,
    ) -> (SpanContext, Option<Open>) {
        let Some(sampler) = &self.sampler else { return self.begin_in_sdk(builder, parent, purpose) };
        if parent.is_telemetry_suppressed() {
            return (SpanContext::NONE, None);
        }
        let (parent_span, no_parent) = (parent.span(), SpanContext::NONE);
        let above = Some(parent_span.span_context()).filter(|it| it.is_valid()).unwrap_or(&no_parent);
        let random = RandomIdGenerator::default();
        let trace_id = if above.is_valid() { above.trace_id() } else { random.new_trace_id() };
        // The samplers that the variables can name go by the parent and the trace id alone, and add no attributes.
        let result = sampler.should_sample(Some(parent), trace_id, "", &SpanKind::Internal, &[], &[]);
        let sampled = result.decision == SamplingDecision::RecordAndSample;
        let flags = above.trace_flags().with_sampled(sampled);
        let context = SpanContext::new(trace_id, random.new_span_id(), flags, false, result.trace_state);
        if !sampled && !purpose.is_kept(above) {
            return (context, None);
        }
        let mut span = self.encode(&builder);
        if let Purpose::Server(Some(description)) = purpose {
            description.add_attributes(&mut span);
        }
        span.set_ids(&context, true, above.span_id(), above.is_remote());
        let redundant = purpose.redundant_keys().filter(|_| sampled && self.processor.records());
        let record = redundant.and_then(|keys| recording::record(&span, keys));
        (context, Some(Open { recording: Recording::Own(span), sampled, record }))
    }

    /// The SDK takes the builder and gives nothing of it back, so what may be needed is encoded beforehand.
    fn begin_in_sdk(
        &self,
        mut builder: SpanBuilder,
        parent: &Context,
        purpose: Purpose<'_>,
    ) -> (SpanContext, Option<Open>) {
        if let Purpose::Server(Some(description)) = purpose {
            description.add_attributes(builder.attributes.get_or_insert_default());
        }
        let parent_span = parent.span();
        let above = parent_span.span_context();
        let (is_kept, redundant) =
            (purpose.is_kept(above), purpose.redundant_keys().filter(|_| self.processor.records()));
        let mut copy = (is_kept || redundant.is_some()).then(|| self.encode(&builder));

        let span = self.sdk.build_with_context(builder, parent);
        let context = span.span_context().clone();
        let sampled = context.is_sampled();
        if let Some(copy) = &mut copy {
            copy.set_ids(&context, true, above.span_id(), above.is_remote());
        }
        let record = redundant.filter(|_| sampled).and_then(|keys| recording::record(copy.as_ref()?, keys));
        let recording = match copy {
            _ if span.is_recording() => Recording::Sdk(Box::new(span)),
            Some(copy) if is_kept && context.is_valid() => Recording::Own(copy),
            _ => return (context, None),
        };
        (context, Some(Open { recording, sampled, record }))
    }

    #[inline]
    fn encode(&self, builder: &SpanBuilder) -> EncodedSpan<'static> {
        let kind = builder.span_kind.clone().unwrap_or(SpanKind::Internal);
        let start = builder.start_time.unwrap_or_else(SystemTime::now);
        let mut span = EncodedSpan::new(&self.scope, &builder.name, kind, start, self.processor.limits());
        for attribute in builder.attributes.as_deref().unwrap_or_default() {
            span.set_attribute(attribute);
        }
        for event in builder.events.as_deref().unwrap_or_default() {
            span.add_event(event);
        }
        for link in builder.links.as_deref().unwrap_or_default() {
            span.add_link(link);
        }
        span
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
        let (context, server) = self.begin(builder, parent, Purpose::Server(None));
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
