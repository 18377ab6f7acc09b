//! The data of one open span.

use std::{borrow::Cow, time::SystemTime};

use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{Event, Link, Span as _, SpanBuilder, SpanContext, SpanKind, Status},
};
use opentelemetry_sdk::trace::{Span, SpanData, SpanLimits};

use crate::{
    otel::{Processor, codec, export::Scratch, noted},
    recorder::spans::{CELL_ROOM, Cell, FRAMING, Record},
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
#[expect(clippy::large_enum_variant, reason = "the large one is the common one")]
pub(super) enum Recording {
    /// Its context says that it is sampled, as it must if it is ever exported.
    Own(SpanData, SpanLimits),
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
        let span = SpanData {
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
        };
        let mut recording = Self::Own(span, limits);
        for event in builder.events.into_iter().flatten() {
            recording.apply(Change::Event(event));
        }
        for link in builder.links.into_iter().flatten() {
            recording.apply(Change::Link(link));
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
    pub(super) fn end(self, at: SystemTime) -> Option<SpanData> {
        match self {
            Self::Own(mut span, _) => {
                span.end_time = at;
                Some(span)
            }
            Self::Sdk(mut span) => {
                let mut span = Processor::intercept(|| span.end_with_timestamp(at))?;
                span.span_context = noted::sampled(&span.span_context);
                Some(span)
            }
        }
    }

    /// Puts the span in the recorder as it is now, without its first `skipped` attributes.
    pub(super) fn record(&self, skipped: usize, processor: &Processor) -> Option<Cell> {
        if !processor.records() {
            return None;
        }
        let copy;
        let span = match self {
            Self::Own(span, _) => span,
            Self::Sdk(span) => {
                copy = span.exported_data()?;
                &copy
            }
        };
        let mut attributes = Cow::Borrowed(span.attributes.get(skipped..).unwrap_or_default());
        if let Some(limit) = processor.value_limit() {
            noted::cut_values(attributes.to_mut(), limit);
        }
        let mut bytes = Scratch::take();
        codec::encode_scope(&span.instrumentation_scope, &mut bytes);
        let scope_len = bytes.len();
        codec::encode_ids(&span.span_context, span.parent_span_id, span.parent_span_is_remote, &mut bytes);
        let room = CELL_ROOM.saturating_sub(FRAMING + bytes.len());
        codec::encode_opening(&span.name, &span.span_kind, span.start_time, &attributes, room, &mut bytes);
        let (scope, span) = bytes.split_at(scope_len);
        Cell::new(Record { scope, span })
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
