//! A tracer around the SDK's, which puts the spans of a request into its [`RequestSpans`].

use std::{borrow::Cow, cell::Cell as Local, sync::Arc, time::SystemTime};

use opentelemetry::{
    Context, InstrumentationScope, KeyValue,
    trace::{self, Span as _, SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt},
};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::{
    request,
    request_spans::{Open, RequestSpans},
};
use crate::{
    otel::{Processor, codec, export, export::Scratch, noted},
    recorder::spans::{CELL_ROOM, Cell, FRAMING, Record},
};

thread_local! {
    /// The family whose server span is to stand for the next span that is built on this thread.
    pub(super) static HANDOFF: Local<Option<Arc<RequestSpans>>> = const { Local::new(None) };
}

#[derive(Debug)]
pub(crate) struct Provider(pub(crate) SdkTracerProvider, pub(crate) Processor);

impl trace::TracerProvider for Provider {
    type Tracer = Tracer;

    fn tracer_with_scope(&self, scope: InstrumentationScope) -> Tracer {
        let mut encoded = Vec::new();
        codec::encode_scope(&scope, &mut encoded);
        Tracer { sdk: self.0.tracer_with_scope(scope), scope: encoded.into(), processor: self.1.clone() }
    }
}

/// A tracer whose spans can be exported while they are open; see [`Telemetry::tracer`](crate::otel::Telemetry::tracer).
#[derive(Clone, Debug)]
pub struct Tracer {
    pub(super) sdk: SdkTracer,
    scope: Arc<[u8]>,
    processor: Processor,
}

impl Tracer {
    /// The first part of an open span's record. The SDK gives no cheap way to read a span back, so this
    /// is made before it gets the builder.
    #[inline]
    pub(super) fn opening(
        &self,
        name: &str,
        kind: &SpanKind,
        start: Option<SystemTime>,
        attributes: &[KeyValue],
        out: &mut Vec<u8>,
    ) {
        if self.processor.records() {
            let room = CELL_ROOM.saturating_sub(FRAMING + self.scope.len() + codec::IDS_LEN);
            codec::encode_opening(name, kind, start.unwrap_or_else(SystemTime::now), attributes, room, out);
        }
    }

    /// Completes the record that `opening` began.
    #[inline]
    pub(super) fn record(&self, open: &mut Open, parent: &SpanContext, opening: &mut Vec<u8>) {
        if open.span.span_context().is_sampled() && !opening.is_empty() {
            codec::encode_ids(open.span.span_context(), parent, opening);
            open.cell = Cell::new(Record { scope: &self.scope, span: opening });
        }
    }

    #[inline(always)]
    fn open(&self, builder: SpanBuilder, parent: &Context) -> Box<Open> {
        let mut opening = Scratch::take();
        let kind = builder.span_kind.as_ref().unwrap_or(&SpanKind::Internal);
        let attributes = builder.attributes.as_deref().unwrap_or_default();
        self.opening(&builder.name, kind, builder.start_time, attributes, &mut opening);
        let mut open = Open::start(&self.sdk, builder, parent);
        self.record(&mut open, parent.span().span_context(), &mut opening);
        open
    }

    #[inline(always)]
    fn child(&self, builder: SpanBuilder, parent: &Context, family: Arc<RequestSpans>) -> Span {
        let started = builder.start_time;
        let child = self.open(builder, parent);
        let context = child.span.span_context().clone();
        let added = family.members.lock().add(child);
        Span(match added {
            Ok(place) => Kind::Child { family, place, context },
            // A `tracing` span reaches the tracer when it is first entered or closed, which may be now.
            Err((child, at)) if started.is_some_and(|started| started < at) => {
                interrupt(child, at, &self.processor, false);
                Kind::Ended(context)
            }
            Err((child, _)) => Kind::Plain(Box::new(child.span)),
        })
    }
}

/// Ends a child span as one that was open when its request ended at `at`, and returns its name and start.
pub(super) fn interrupt(
    child: Box<Open>,
    at: SystemTime,
    processor: &Processor,
    forced: bool,
) -> Option<(SystemTime, String)> {
    let mut named = None;
    child.end_into(at, |span| {
        if let Some(mut span) = span.filter(|span| span.span_context.is_sampled()) {
            noted::interrupt(&mut span, at);
            processor.encode(processor.resource(), &span, forced);
            named = Some((span.start_time, span.name.into_owned()));
        }
    });
    named
}

impl trace::Tracer for Tracer {
    type Span = Span;

    fn build_with_context(&self, builder: SpanBuilder, parent: &Context) -> Span {
        if let Some(family) = HANDOFF.try_with(Local::take).ok().flatten() {
            return Span(Kind::Server { family, owner: None, renames: true });
        }
        if export::is_exporting() {
            return Span(Kind::Ended(SpanContext::NONE));
        }
        if builder.span_kind == Some(SpanKind::Server) {
            return Span(match request::current_family() {
                // Instrumentation inside the layer shares the span that the request has.
                Some(family) => {
                    let mut members = family.members.lock();
                    members.merged = true;
                    let attributes = builder.attributes.into_iter().flatten();
                    members
                        .server
                        .iter_mut()
                        .for_each(|server| server.span.set_attributes(attributes.clone()));
                    drop(members);
                    Kind::Server { family, owner: None, renames: false }
                }
                // Instrumentation outside it keeps its span, and the layer adopts that.
                None => {
                    let family =
                        RequestSpans::new(self.open(builder, parent), parent.span().span_context().span_id());
                    family.offer();
                    Kind::Server { family, owner: Some(self.processor.clone()), renames: true }
                }
            });
        }
        let parent_span = parent.span();
        let parent_context = parent_span.span_context();
        let family = parent_context
            .is_sampled()
            .then(|| parent.get::<Arc<RequestSpans>>().cloned().or_else(request::current_family));
        match family.flatten().filter(|family| family.context.trace_id() == parent_context.trace_id()) {
            Some(family) => self.child(builder, parent, family),
            None => match builder.start_with_context(&self.sdk, parent) {
                span if span.is_recording() => Span(Kind::Plain(Box::new(span))),
                span => Span(Kind::Ended(span.span_context().clone())),
            },
        }
    }
}

/// A span of a [`Tracer`].
#[derive(Debug)]
pub struct Span(Kind);

#[derive(Debug)]
enum Kind {
    /// Not part of a request.
    Plain(Box<opentelemetry_sdk::trace::Span>),
    /// Records nothing.
    Ended(SpanContext),
    Child {
        family: Arc<RequestSpans>,
        place: usize,
        context: SpanContext,
    },
    /// A request's server span. Only its `owner` ends it from here.
    Server {
        family: Arc<RequestSpans>,
        owner: Option<Processor>,
        renames: bool,
    },
}

impl Span {
    pub(super) fn of_server(family: Arc<RequestSpans>) -> Self {
        Self(Kind::Server { family, owner: None, renames: true })
    }

    fn with(&mut self, change: impl FnOnce(&mut opentelemetry_sdk::trace::Span)) {
        match &mut self.0 {
            Kind::Plain(span) => change(span),
            Kind::Ended(_) => {}
            Kind::Child { family, place, .. } => {
                if let Some(open) = family.members.lock().child(*place) {
                    change(&mut open.span);
                }
            }
            Kind::Server { family, .. } => {
                if let Some(open) = &mut family.members.lock().server {
                    change(&mut open.span);
                }
            }
        }
    }
}

impl trace::Span for Span {
    fn add_event_with_timestamp<T: Into<Cow<'static, str>>>(
        &mut self,
        name: T,
        at: SystemTime,
        attributes: Vec<KeyValue>,
    ) {
        self.with(|span| span.add_event_with_timestamp(name, at, attributes));
    }

    fn span_context(&self) -> &SpanContext {
        match &self.0 {
            Kind::Plain(span) => span.span_context(),
            Kind::Ended(context) | Kind::Child { context, .. } => context,
            Kind::Server { family, .. } => &family.context,
        }
    }

    fn is_recording(&self) -> bool {
        match &self.0 {
            Kind::Plain(span) => span.is_recording(),
            Kind::Ended(_) => false,
            Kind::Child { family, place, .. } => {
                family.members.lock().child(*place).is_some_and(|open| open.span.is_recording())
            }
            Kind::Server { family, .. } => {
                family.members.lock().server.as_ref().is_some_and(|open| open.span.is_recording())
            }
        }
    }

    fn set_attribute(&mut self, attribute: KeyValue) {
        self.with(|span| span.set_attribute(attribute));
    }

    fn set_status(&mut self, status: Status) {
        self.with(|span| span.set_status(status));
    }

    fn update_name<T: Into<Cow<'static, str>>>(&mut self, name: T) {
        if !matches!(self.0, Kind::Server { renames: false, .. }) {
            self.with(|span| span.update_name(name));
        }
    }

    fn add_link(&mut self, context: SpanContext, attributes: Vec<KeyValue>) {
        self.with(|span| span.add_link(context, attributes));
    }

    fn end(&mut self) {
        if !matches!(self.0, Kind::Ended(_) | Kind::Server { owner: None, .. }) {
            self.end_with_timestamp(SystemTime::now());
        }
    }

    fn end_with_timestamp(&mut self, at: SystemTime) {
        match &mut self.0 {
            Kind::Plain(span) => span.end_with_timestamp(at),
            Kind::Ended(_) | Kind::Server { owner: None, .. } => {}
            Kind::Child { family, place, context } => {
                // A panic closes a handler's spans on its way to the layer, before there is a note.
                let unwinding = std::thread::panicking()
                    && request::current_family().is_some_and(|it| Arc::ptr_eq(&it, family));
                let child = (!unwinding).then(|| family.members.lock().remove(*place)).flatten();
                if unwinding {
                    family.members.lock().unwound.push((*place, at));
                }
                child.into_iter().for_each(|child| child.end(at));
                self.0 = Kind::Ended(context.clone());
            }
            Kind::Server { family, owner, .. } => {
                RequestSpans::claim(family.context.span_id());
                owner.take().iter().for_each(|processor| family.end_server(at, processor, |_| {}));
            }
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.end();
    }
}
