//! A span that is encoded as it grows. Field numbers are those of `trace.proto`.

use std::time::SystemTime;

use opentelemetry::{
    KeyValue, SpanId,
    trace::{Event, Link, SpanContext, SpanKind, Status, TraceState},
};
use opentelemetry_proto::tonic::trace::v1::{SpanFlags, span, status::StatusCode};
use opentelemetry_sdk::trace::{SpanData, SpanLimits};

use super::{
    decode_span, encode_scope,
    fields::{self, Limit},
};
use crate::recorder::spans::Record;

pub(super) const NAME: u8 = 5;
pub(super) const ATTRIBUTE: u8 = 9;
pub(super) const DROPPED_ATTRIBUTES: u8 = 10;

/// Enough for most spans, and small enough for the allocator's fastest path.
const FIRST_ROOM: usize = 640;

/// How large a span may grow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) counts: SpanLimits,
    /// The most characters of a string value.
    pub(crate) value: Option<usize>,
}

impl Limits {
    pub(crate) const NONE: Self = Self::of_values(None);

    pub(crate) const fn of_values(value: Option<usize>) -> Self {
        let counts = SpanLimits {
            max_events_per_span: u32::MAX,
            max_attributes_per_span: u32::MAX,
            max_links_per_span: u32::MAX,
            max_attributes_per_event: u32::MAX,
            max_attributes_per_link: u32::MAX,
        };
        Self { counts, value }
    }

    #[inline]
    fn of_text(&self) -> Limit {
        self.value.map_or(Limit::None, Limit::Chars)
    }
}

/// A scope and the fields of a `Span`, end to end.
#[derive(Debug)]
pub(crate) struct EncodedSpan<'l> {
    bytes: Vec<u8>,
    scope_len: u32,
    /// Its events and links, apart until its end so that looking for an attribute need not pass them.
    later: Vec<u8>,
    limits: &'l Limits,
    /// A bit for each attribute's key, so that a key is looked for only where it may be.
    keys: u64,
    // These three include what was past the limit.
    attributes: u32,
    events: u32,
    links: u32,
    /// `None` while it is unset.
    status: Option<Box<Status>>,
}

impl<'l> EncodedSpan<'l> {
    /// A span that has no ids yet. `scope` is from [`encode_scope`].
    #[inline]
    pub(crate) fn new(
        scope: &[u8],
        name: &str,
        kind: SpanKind,
        start: SystemTime,
        limits: &'l Limits,
    ) -> Self {
        let mut bytes = Vec::with_capacity(FIRST_ROOM);
        bytes.extend_from_slice(scope);
        fields::text(NAME, name, &mut bytes);
        fields::uint32(6, span::SpanKind::from(kind) as u32, &mut bytes);
        fields::time(7, start, &mut bytes);
        let scope_len = scope.len() as u32;
        Self {
            bytes,
            scope_len,
            later: Vec::new(),
            limits,
            keys: 0,
            attributes: 0,
            events: 0,
            links: 0,
            status: None,
        }
    }

    /// A span that has ended. Only the limit on values applies.
    pub(crate) fn of(span: &SpanData, limits: &'l Limits) -> Self {
        let unlimited = Limits::of_values(limits.value);
        let scope = encode_scope(&span.instrumentation_scope);
        let mut it =
            EncodedSpan::new(&scope, &span.name, span.span_kind.clone(), span.start_time, &unlimited);
        it.set_ids(
            &span.span_context,
            span.span_context.is_sampled(),
            span.parent_span_id,
            span.parent_span_is_remote,
        );
        span.attributes.iter().for_each(|attribute| it.set_attribute(attribute));
        span.events.iter().for_each(|event| it.add_event(event));
        span.links.iter().for_each(|link| it.add_link(link));
        it.set_status(span.status.clone());
        it.end_with(
            span.end_time,
            [span.dropped_attributes_count, span.events.dropped_count, span.links.dropped_count],
        );
        let EncodedSpan { bytes, scope_len, later, keys, attributes, events, links, status, .. } = it;
        Self { bytes, scope_len, later, limits, keys, attributes, events, links, status }
    }

    /// To be called once. `sampled` stands in for the context's own flag.
    #[inline]
    pub(crate) fn set_ids(
        &mut self,
        context: &SpanContext,
        sampled: bool,
        parent: SpanId,
        parent_is_remote: bool,
    ) {
        let out = &mut self.bytes;
        ids(context, out);
        if parent != SpanId::INVALID {
            fields::bytes(4, &parent.to_bytes(), out);
        }
        fields::fixed32(
            16,
            flags(context.trace_flags().with_sampled(sampled).to_u8(), parent_is_remote),
            out,
        );
    }

    pub(crate) fn set_name(&mut self, name: &str) {
        self.remove(|field| field.number == NAME);
        fields::text(NAME, name, &mut self.bytes);
    }

    #[inline]
    pub(crate) fn set_attribute(&mut self, KeyValue { key, value, .. }: &KeyValue) {
        if self.admit_attribute(key.as_str()) {
            fields::attribute(ATTRIBUTE, key.as_str(), value, self.limits.of_text(), &mut self.bytes);
        }
    }

    #[inline(always)]
    pub(crate) fn set_text(&mut self, key: &str, text: &str) {
        if self.admit_attribute(key) {
            fields::text_attribute(ATTRIBUTE, key, self.limits.of_text().cut(text), &mut self.bytes);
        }
    }

    /// Whether an attribute with this key may be appended: in the place of an earlier one, which is removed because
    /// OTLP forbids repeated keys, or as a new one within the limit.
    #[inline(always)]
    fn admit_attribute(&mut self, key: &str) -> bool {
        let bit = key_bit(key);
        if self.keys & bit != 0 && self.remove_attribute(key) {
            return true;
        }
        self.keys |= bit;
        count(&mut self.attributes, self.limits.counts.max_attributes_per_span)
    }

    #[inline(never)]
    fn remove_attribute(&mut self, key: &str) -> bool {
        self.remove(|field| field.number == ATTRIBUTE && field.attribute_key() == key.as_bytes())
    }

    fn remove(&mut self, is_it: impl Fn(&fields::Field<'_>) -> bool) -> bool {
        let mut end = self.scope_len as usize;
        let found = fields::read(&self.bytes[end..]).inspect(|field| end += field.whole.len()).find(is_it);
        let Some(len) = found.map(|field| field.whole.len()) else { return false };
        self.bytes.drain(end - len..end);
        true
    }

    pub(crate) fn add_event(&mut self, event: &Event) {
        let limits = self.limits;
        if count(&mut self.events, limits.counts.max_events_per_span) {
            fields::message(11, &mut self.later, |out| {
                fields::time(1, event.timestamp, out);
                fields::text(2, &event.name, out);
                let dropped =
                    attributes(3, &event.attributes, limits.counts.max_attributes_per_event, limits, out);
                fields::uint32(4, event.dropped_attributes_count.saturating_add(dropped), out);
            });
        }
    }

    pub(crate) fn add_link(&mut self, link: &Link) {
        let (limits, context) = (self.limits, &link.span_context);
        if count(&mut self.links, limits.counts.max_links_per_span) {
            fields::message(13, &mut self.later, |out| {
                ids(context, out);
                let dropped =
                    attributes(4, &link.attributes, limits.counts.max_attributes_per_link, limits, out);
                fields::uint32(5, link.dropped_attributes_count.saturating_add(dropped), out);
                fields::fixed32(6, flags(context.trace_flags().to_u8(), context.is_remote()), out);
            });
        }
    }

    /// The specification orders them: `Ok` is final, and `Unset` changes nothing.
    pub(crate) fn set_status(&mut self, status: Status) {
        if status > *self.status.as_deref().unwrap_or(&Status::Unset) {
            self.status = Some(Box::new(status));
        }
    }

    /// To be called once, and last.
    #[inline]
    pub(crate) fn end(&mut self, at: SystemTime) {
        let most = &self.limits.counts;
        let dropped = [
            self.attributes.saturating_sub(most.max_attributes_per_span),
            self.events.saturating_sub(most.max_events_per_span),
            self.links.saturating_sub(most.max_links_per_span),
        ];
        self.end_with(at, dropped);
    }

    #[inline]
    fn end_with(&mut self, at: SystemTime, [attributes, events, links]: [u32; 3]) {
        let out = &mut self.bytes;
        if !self.later.is_empty() {
            out.append(&mut self.later);
        }
        fields::time(8, at, out);
        fields::uint32(DROPPED_ATTRIBUTES, attributes, out);
        fields::uint32(12, events, out);
        fields::uint32(14, links, out);
        fields::message(15, out, |out| match self.status.as_deref() {
            None | Some(Status::Unset) => {}
            Some(Status::Ok) => fields::uint32(3, StatusCode::Ok as u32, out),
            Some(Status::Error { description }) => {
                fields::text(2, description, out);
                fields::uint32(3, StatusCode::Error as u32, out);
            }
        });
    }

    #[inline]
    pub(crate) fn record(&self) -> Record<'_> {
        let (scope, span) = self.bytes.split_at(self.scope_len as usize);
        Record { scope, span }
    }

    /// `None` if its ids are invalid.
    pub(crate) fn decode(&self) -> Option<SpanData> {
        let Record { scope, span } = self.record();
        decode_span(scope, span)
    }
}

/// Counts one more, and says whether it is within `most`.
#[inline]
fn count(counted: &mut u32, most: u32) -> bool {
    *counted = counted.saturating_add(1);
    *counted <= most
}

/// A rough hash, which differs for the keys of a server span.
#[inline(always)]
fn key_bit(key: &str) -> u64 {
    let byte = |at: usize| usize::from(*key.as_bytes().get(at).unwrap_or(&0));
    1 << ((key.len() + byte(key.len().wrapping_sub(1)) + byte(0) * 13) % 64)
}

/// `Span` and `Link` number the ids and the trace state alike.
#[inline]
fn ids(context: &SpanContext, out: &mut Vec<u8>) {
    fields::bytes(1, &context.trace_id().to_bytes(), out);
    fields::bytes(2, &context.span_id().to_bytes(), out);
    if *context.trace_state() != TraceState::NONE {
        // `TraceState::header` would allocate for every entry.
        fields::message(3, out, |out| {
            for (index, (key, value)) in context.trace_state().into_iter().enumerate() {
                for part in [if index == 0 { "" } else { "," }, key, "=", value] {
                    out.extend_from_slice(part.as_bytes());
                }
            }
        });
    }
}

#[inline]
fn flags(trace_flags: u8, remote: bool) -> u32 {
    let remote = if remote { SpanFlags::ContextIsRemoteMask as u32 } else { 0 };
    u32::from(trace_flags) | SpanFlags::ContextHasIsRemoteMask as u32 | remote
}

/// Appends the first `most` attributes of an event or a link, and returns how many are left out. Of two with
/// the same key the last is taken.
fn attributes(number: u8, all: &[KeyValue], most: u32, limits: &Limits, out: &mut Vec<u8>) -> u32 {
    let kept = &all[..all.len().min(most as usize)];
    for (index, pair) in kept.iter().enumerate() {
        if kept[index + 1..].iter().all(|later| later.key != pair.key) {
            fields::attribute(number, pair.key.as_str(), &pair.value, limits.of_text(), out);
        }
    }
    (all.len() - kept.len()) as u32
}
