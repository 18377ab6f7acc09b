//! The data of one open span.

use std::{
    borrow::Cow,
    time::{SystemTime, UNIX_EPOCH},
};

use opentelemetry::{
    KeyValue,
    trace::{Event, Link, Span as _, Status},
};
use opentelemetry_sdk::trace::{Span, SpanData};

use crate::{
    otel::{
        Processor,
        codec::{self, EncodedSpan},
        conventions::Attributes,
        noted,
    },
    recorder::spans::{CELL_ROOM, FRAMING, Record, SpanCell},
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
    /// Its flags say that it is sampled, as they must if it is ever exported.
    Own(EncodedSpan<'static>),
    /// A span that the provider's processors know of.
    Sdk(Box<Span>),
}

impl Recording {
    pub(super) fn apply(&mut self, change: Change) {
        match self {
            Self::Own(span) => match change {
                Change::Attribute(attribute) => span.set_attribute(&attribute),
                Change::Event(event) => span.add_event(&event),
                Change::Link(link) => span.add_link(&link),
                Change::Name(name) => span.set_name(&name),
                Change::Status(status) => span.set_status(status),
            },
            Self::Sdk(span) => match change {
                Change::Attribute(attribute) => span.set_attribute(attribute),
                Change::Event(event) => {
                    span.add_event_with_timestamp(event.name, event.timestamp, event.attributes)
                }
                Change::Link(link) => span.add_link(link.span_context, link.attributes),
                Change::Name(name) => span.update_name(name),
                Change::Status(status) => span.set_status(status),
            },
        }
    }

    /// Ends the span without queueing it. `None` if the provider has been shut down.
    #[inline]
    pub(super) fn end(self, at: SystemTime, processor: &Processor) -> Option<EncodedSpan<'static>> {
        match self {
            Self::Own(mut span) => {
                span.end(at);
                Some(span)
            }
            Self::Sdk(mut span) => {
                let mut span = Processor::intercept(|| span.end_with_timestamp(at))?;
                span.span_context = noted::sampled(&span.span_context);
                Some(EncodedSpan::of(&span, processor.limits()))
            }
        }
    }

    /// Ends a sampled span, and queues it as it is.
    #[inline]
    pub(super) fn export(self, at: SystemTime, processor: &Processor) {
        match self {
            Self::Own(mut span) => {
                span.end(at);
                processor.push(&span);
            }
            Self::Sdk(mut span) => span.end_with_timestamp(at),
        }
    }

    /// Ends a span that is not to be exported. The provider's other processors still see it.
    #[inline]
    pub(super) fn discard(self, at: SystemTime) {
        if let Self::Sdk(mut span) = self {
            Processor::intercept(|| span.end_with_timestamp(at));
        }
    }
}

impl Attributes for Recording {
    fn text(&mut self, key: &'static str, text: &str) {
        self.other(KeyValue::new(key, text.to_owned()));
    }

    fn other(&mut self, attribute: KeyValue) {
        self.apply(Change::Attribute(attribute));
    }
}

/// A span that has not ended.
#[derive(Debug)]
pub(super) struct Open {
    pub(super) recording: Recording,
    pub(super) sampled: bool,
    /// Dropped only after the span is queued, so that at every moment the recorder has it open or finished.
    pub(super) record: Option<SpanCell>,
}

impl Open {
    pub(super) fn ensure_recorded(&mut self, processor: &Processor) {
        if self.record.is_some() || !processor.records() {
            return;
        }
        self.record = match &self.recording {
            Recording::Own(span) => record(span, &[]),
            Recording::Sdk(span) => span.exported_data().and_then(|span| {
                // No end time is what marks it as open.
                record(&EncodedSpan::of(&SpanData { end_time: UNIX_EPOCH, ..span }, processor.limits()), &[])
            }),
        };
    }
}

/// Puts a span in the recorder as it is now. If it is too large, the attributes with the `redundant` keys go first.
#[inline]
pub(super) fn record(span: &EncodedSpan<'_>, redundant: &[&str]) -> Option<SpanCell> {
    let whole = span.record();
    if whole.len() <= CELL_ROOM {
        return SpanCell::new(whole);
    }
    let room = CELL_ROOM.saturating_sub(FRAMING + whole.scope.len());
    SpanCell::new(Record { span: &codec::shorten(whole.span, redundant, room), ..whole })
}
