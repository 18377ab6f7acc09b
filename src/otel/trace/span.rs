//! The handle by which the application changes and ends a span.

use std::{borrow::Cow, mem, sync::Arc, time::SystemTime};

use opentelemetry::{
    KeyValue,
    trace::{self, Event, Link, Span as _, SpanContext, Status},
};

use super::{
    recording::{Change, Recording},
    request,
    request_spans::RequestSpans,
};
use crate::otel::Processor;

/// A span of a [`Tracer`](super::Tracer).
#[derive(Debug)]
pub struct Span {
    context: SpanContext,
    place: Place,
}

/// Where the span's data is.
#[derive(Debug)]
enum Place {
    /// It has ended, or never recorded anything.
    Nowhere,
    /// It is not part of a request.
    Alone(Recording, Processor),
    Child(Arc<RequestSpans>, usize),
    Server(Arc<RequestSpans>, Role),
}

/// Who holds a handle to a request's server span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Instrumentation outside the layer, which started the span and ends it.
    Owner,
    /// The request's own code.
    Handler,
    /// Instrumentation inside the layer, which may not rename the span.
    Guest,
}

impl Span {
    pub(super) fn ended(context: SpanContext) -> Self {
        Self { context, place: Place::Nowhere }
    }

    pub(super) fn alone(context: SpanContext, recording: Recording, processor: Processor) -> Self {
        Self { context, place: Place::Alone(recording, processor) }
    }

    pub(super) fn child(context: SpanContext, spans: Arc<RequestSpans>, index: usize) -> Self {
        Self { context, place: Place::Child(spans, index) }
    }

    pub(super) fn server(spans: Arc<RequestSpans>, role: Role) -> Self {
        Self { context: spans.context().clone(), place: Place::Server(spans, role) }
    }

    fn apply(&mut self, change: Change) {
        match &mut self.place {
            Place::Nowhere => {}
            Place::Alone(recording, _) => recording.apply(change),
            Place::Child(spans, index) => _ = spans.change_child(*index, |child| child.apply(change)),
            Place::Server(spans, _) => spans.change_server(|server| server.apply(change)),
        }
    }

    /// Whether ending this handle ends a span.
    fn is_owner(&self) -> bool {
        !matches!(self.place, Place::Nowhere | Place::Server(_, Role::Handler | Role::Guest))
    }
}

impl trace::Span for Span {
    fn add_event_with_timestamp<T: Into<Cow<'static, str>>>(
        &mut self,
        name: T,
        at: SystemTime,
        attributes: Vec<KeyValue>,
    ) {
        self.apply(Change::Event(Event::new(name, at, attributes, 0)));
    }

    fn span_context(&self) -> &SpanContext {
        &self.context
    }

    fn is_recording(&self) -> bool {
        match &self.place {
            Place::Nowhere => false,
            Place::Alone(..) => true,
            Place::Child(spans, index) => spans.change_child(*index, |_| ()),
            Place::Server(spans, _) => spans.is_open(),
        }
    }

    fn set_attribute(&mut self, attribute: KeyValue) {
        self.apply(Change::Attribute(attribute));
    }

    fn set_status(&mut self, status: Status) {
        // `tracing-opentelemetry` sets this on every span, which would cost each a lock.
        if status != Status::Unset {
            self.apply(Change::Status(status));
        }
    }

    fn update_name<T: Into<Cow<'static, str>>>(&mut self, name: T) {
        if !matches!(self.place, Place::Server(_, Role::Guest)) {
            self.apply(Change::Name(name.into()));
        }
    }

    fn add_link(&mut self, context: SpanContext, attributes: Vec<KeyValue>) {
        self.apply(Change::Link(Link::new(context, attributes, 0)));
    }

    fn end(&mut self) {
        if self.is_owner() {
            self.end_with_timestamp(SystemTime::now());
        }
    }

    fn end_with_timestamp(&mut self, at: SystemTime) {
        if !self.is_owner() {
            return;
        }
        match mem::replace(&mut self.place, Place::Nowhere) {
            Place::Nowhere => {}
            Place::Alone(recording, processor) if self.context.is_sampled() => {
                recording.export(at, &processor)
            }
            Place::Alone(recording, _) => recording.discard(at),
            Place::Child(spans, index) => {
                // A panic closes a handler's spans on its way to the layer, before there is a note.
                if std::thread::panicking() && request::entered().is_some_and(|it| Arc::ptr_eq(&it, &spans)) {
                    spans.unwind_child(index, at);
                } else {
                    spans.end_child(index, at);
                }
            }
            Place::Server(spans, _) => spans.release(at),
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.end();
    }
}
