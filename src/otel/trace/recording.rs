//! The data of one open span.

use std::{borrow::Cow, time::SystemTime};

use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{Event, Link, Span as _, SpanBuilder, SpanContext, SpanId, SpanKind, Status},
};
use opentelemetry_sdk::trace::{Span, SpanData, SpanLimits};

use crate::{
    otel::{Processor, codec, export::Scratch, noted},
    recorder::spans::{CELL_ROOM, FRAMING, OpenSpan, Record},
};

/// What can be done to an open span.
pub(super) enum Change {
    Attribute(KeyValue),
    Event(Event),
    Link(Link),
    Name(Cow<'static, str>),
    Status(Status),
}

#[derive(Debug)]
pub(super) enum Recording {
    /// Its context says that it is sampled, as it must if it is ever exported.
    /// Boxed, because it is some 350 bytes and would be moved half a dozen times.
    Own(Box<SpanData>, SpanLimits),
    /// A span that the provider's processors know of.
    Sdk(Box<Span>),
}

impl Recording {
    #[inline(always)]
    pub(super) fn own(
        builder: SpanBuilder,
        context: &SpanContext,
        parent: &SpanContext,
        scope: &InstrumentationScope,
        limits: SpanLimits,
    ) -> Self {
        let start_time = builder.start_time.unwrap_or_else(SystemTime::now);
        let mut attributes = builder.attributes.unwrap_or_default();
        let dropped_attributes_count = truncate(&mut attributes, limits.max_attributes_per_span);
        let span = Box::new(SpanData {
            span_context: noted::sampled(context),
            parent_span_id: parent.span_id(),
            parent_span_is_remote: parent.is_remote(),
            span_kind: builder.span_kind.unwrap_or(SpanKind::Internal),
            name: builder.name,
            start_time,
            end_time: start_time,
            attributes,
            dropped_attributes_count,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: scope.clone(),
        });
        let mut recording = Self::Own(span, limits);
        if builder.events.is_some() || builder.links.is_some() {
            let events = builder.events.into_iter().flatten().map(Change::Event);
            for change in events.chain(builder.links.into_iter().flatten().map(Change::Link)) {
                recording.apply(change);
            }
        }
        recording
    }

    pub(super) fn apply(&mut self, change: Change) {
        match (self, change) {
            (Self::Own(span, limits), change) => apply(change, span, limits),
            (Self::Sdk(span), Change::Attribute(attribute)) => span.set_attribute(attribute),
            (Self::Sdk(span), Change::Event(event)) => {
                span.add_event_with_timestamp(event.name, event.timestamp, event.attributes);
            }
            (Self::Sdk(span), Change::Link(link)) => span.add_link(link.span_context, link.attributes),
            (Self::Sdk(span), Change::Name(name)) => span.update_name(name),
            (Self::Sdk(span), Change::Status(status)) => span.set_status(status),
        }
    }

    /// `None` if the provider has been shut down.
    #[inline(always)]
    pub(super) fn end(self, at: SystemTime) -> Option<Box<SpanData>> {
        match self {
            Self::Own(mut span, _) => {
                span.end_time = at;
                Some(span)
            }
            Self::Sdk(mut span) => {
                let mut span = Processor::intercept(|| span.end_with_timestamp(at))?;
                span.span_context = noted::sampled(&span.span_context);
                Some(Box::new(span))
            }
        }
    }

    /// Ends a sampled span, and queues it as it is.
    #[inline]
    pub(super) fn export(self, at: SystemTime, processor: &Processor) {
        match self {
            Self::Own(mut span, _) => {
                span.end_time = at;
                processor.push(&span);
            }
            Self::Sdk(mut span) => span.end_with_timestamp(at),
        }
    }

    /// Puts the span in the recorder as it is now, without its first `skipped` attributes.
    pub(super) fn record(&self, skipped: usize, processor: &Processor) -> Option<OpenSpan> {
        if !processor.records() {
            return None;
        }
        let copy;
        let span = match self {
            Self::Own(span, _) => &**span,
            Self::Sdk(span) => {
                copy = span.exported_data()?;
                &copy
            }
        };
        let attributes = span.attributes.get(skipped..).unwrap_or_default();
        let scope = &span.instrumentation_scope;
        let mut opening =
            Opening::new(scope, &span.name, &span.span_kind, span.start_time, attributes, processor);
        opening.record(&span.span_context, span.parent_span_id, span.parent_span_is_remote)
    }
}

/// A span that has not ended.
#[derive(Debug)]
pub(super) struct Open {
    pub(super) recording: Recording,
    pub(super) sampled: bool,
    /// Dropped only after the span is queued, so that at every moment the recorder has it open or finished.
    pub(super) record: Option<OpenSpan>,
}

impl Open {
    pub(super) fn ensure_recorded(&mut self, processor: &Processor) {
        if self.record.is_none() {
            self.record = self.recording.record(0, processor);
        }
    }
}

/// An open span's record, before it has its ids.
pub(super) struct Opening {
    bytes: Scratch,
    scope_len: usize,
}

impl Opening {
    #[inline]
    pub(super) fn new(
        scope: &InstrumentationScope,
        name: &str,
        kind: &SpanKind,
        start: SystemTime,
        attributes: &[KeyValue],
        processor: &Processor,
    ) -> Self {
        let mut attributes = Cow::Borrowed(attributes);
        if let Some(limit) = processor.value_limit() {
            noted::cut_values(attributes.to_mut(), limit);
        }
        let mut bytes = Scratch::take();
        codec::encode_scope(scope, &mut bytes);
        let scope_len = bytes.len();
        let room = CELL_ROOM.saturating_sub(FRAMING + scope_len + codec::IDS_LEN);
        codec::encode_opening(name, kind, start, &attributes, room, &mut bytes);
        Self { bytes, scope_len }
    }

    #[inline]
    pub(super) fn record(
        &mut self,
        context: &SpanContext,
        parent: SpanId,
        parent_is_remote: bool,
    ) -> Option<OpenSpan> {
        codec::encode_ids(context, parent, parent_is_remote, &mut self.bytes);
        let (scope, span) = self.bytes.split_at(self.scope_len);
        OpenSpan::new(Record { scope, span })
    }
}

fn apply(change: Change, span: &mut SpanData, limits: &SpanLimits) {
    match change {
        Change::Attribute(attribute) => {
            // The encoder drops repeated keys, so they need to be looked for only at the limit.
            if span.attributes.len() >= limits.max_attributes_per_span as usize {
                codec::drop_repeats(&mut span.attributes);
                span.attributes.retain(|other| other.key != attribute.key);
            }
            span.attributes.push(attribute);
            span.dropped_attributes_count += truncate(&mut span.attributes, limits.max_attributes_per_span);
        }
        Change::Event(mut event) => {
            event.dropped_attributes_count +=
                truncate(&mut event.attributes, limits.max_attributes_per_event);
            span.events.events.push(event);
            span.events.dropped_count += truncate(&mut span.events.events, limits.max_events_per_span);
        }
        Change::Link(mut link) => {
            link.dropped_attributes_count += truncate(&mut link.attributes, limits.max_attributes_per_link);
            span.links.links.push(link);
            span.links.dropped_count += truncate(&mut span.links.links, limits.max_links_per_span);
        }
        Change::Name(name) => span.name = name,
        // The specification orders them: `Ok` is final, and `Unset` changes nothing.
        Change::Status(status) if status > span.status => span.status = status,
        Change::Status(_) => {}
    }
}

/// Returns how many items were dropped.
#[inline]
fn truncate<T>(items: &mut Vec<T>, most: u32) -> u32 {
    let dropped = items.len().saturating_sub(most as usize);
    items.truncate(most as usize);
    dropped as u32
}
