//! Spans to bytes, without building a message first. Field numbers are those of `trace.proto`.

use std::{collections::HashMap, time::SystemTime};

use bytes::Bytes;
use opentelemetry::{
    InstrumentationScope, KeyValue, SpanId,
    trace::{SpanContext, SpanKind, Status, TraceState},
};
use opentelemetry_proto::tonic::trace::v1::{SpanFlags, span, status::StatusCode};
use opentelemetry_sdk::{Resource, trace::SpanData};

use super::fields::{self, Limit};

/// The most that [`encode_ids`] appends: a trace id, two span ids and the flags, with their keys.
pub(crate) const IDS_LEN: usize = 18 + 10 + 10 + 6;

/// An open span's attributes are left out sooner than cut shorter than this.
const SHORTEST_VALUE: usize = 64;
/// The same for its name, which matters more.
const SHORTEST_NAME: usize = 128;

/// Appends the body of a `Span`, with string values cut to `value_limit` characters.
pub(crate) fn encode_span(span: &SpanData, value_limit: Option<usize>, out: &mut Vec<u8>) {
    let limit = value_limit.map_or(Limit::None, Limit::Chars);
    encode_ids(&span.span_context, span.parent_span_id, span.parent_span_is_remote, out);
    trace_state(&span.span_context, out);
    fields::text(5, &span.name, out);
    kind_and_start(&span.span_kind, span.start_time, out);
    fields::time(8, span.end_time, out);
    attributes(9, &span.attributes, limit, out);
    fields::uint32(10, span.dropped_attributes_count, out);
    for event in span.events.iter() {
        fields::message(11, out, |out| {
            fields::time(1, event.timestamp, out);
            fields::text(2, &event.name, out);
            attributes(3, &event.attributes, limit, out);
            fields::uint32(4, event.dropped_attributes_count, out);
        });
    }
    fields::uint32(12, span.events.dropped_count, out);
    for link in span.links.iter() {
        fields::message(13, out, |out| {
            own_ids(&link.span_context, out);
            trace_state(&link.span_context, out);
            attributes(4, &link.attributes, limit, out);
            fields::uint32(5, link.dropped_attributes_count, out);
            fields::fixed32(6, flags(&link.span_context, link.span_context.is_remote()), out);
        });
    }
    fields::uint32(14, span.links.dropped_count, out);
    fields::message(15, out, |out| match &span.status {
        Status::Unset => {}
        Status::Ok => fields::uint32(3, StatusCode::Ok as u32, out),
        Status::Error { description } => {
            fields::text(2, description, out);
            fields::uint32(3, StatusCode::Error as u32, out);
        }
    });
}

/// Appends the ids and flags of a `Span`.
#[inline]
pub(crate) fn encode_ids(context: &SpanContext, parent: SpanId, parent_is_remote: bool, out: &mut Vec<u8>) {
    own_ids(context, out);
    if parent != SpanId::INVALID {
        fields::bytes(4, &parent.to_bytes(), out);
    }
    fields::fixed32(16, flags(context, parent_is_remote), out);
}

/// Appends what is known of a `Span` at its start, other than its ids, in at most `room` bytes.
///
/// The longest strings are cut first, so that one long value doesn't push out those after it.
/// Attributes that still don't fit are left out and counted. `out` may grow past `room` meanwhile.
pub(crate) fn encode_opening(
    name: &str,
    kind: &SpanKind,
    start: SystemTime,
    attributes: &[KeyValue],
    room: usize,
    out: &mut Vec<u8>,
) {
    let base = out.len();
    let end = base.saturating_add(room);
    kind_and_start(kind, start, out);
    if out.len() > end {
        return out.truncate(base);
    }
    let fixed = out.len();

    let mut longest = room;
    loop {
        fields::text(5, Limit::Bytes(longest.max(SHORTEST_NAME)).cut(name), out);
        if out.len() <= end && attributes.iter().all(|pair| attribute_within(pair, longest, end, out)) {
            return;
        }
        out.truncate(fixed);
        if longest <= SHORTEST_VALUE {
            break;
        }
        longest = (longest / 2).max(SHORTEST_VALUE);
    }

    // The count takes a key and at most five bytes; the name's key and length at most three.
    let end_of_content = end - 6;
    let name_room = end_of_content.saturating_sub(fixed + 3).min(SHORTEST_NAME);
    fields::text(5, Limit::Bytes(name_room).cut(name), out);
    let left_out =
        attributes.iter().filter(|pair| !attribute_within(pair, longest, end_of_content, out)).count();
    let before = out.len();
    fields::uint32(10, left_out.try_into().unwrap_or(u32::MAX), out);
    if out.len() > end {
        out.truncate(before);
    }
}

/// Appends a span's attribute, unless that would take `out` past `end`.
#[inline]
fn attribute_within(pair: &KeyValue, longest: usize, end: usize, out: &mut Vec<u8>) -> bool {
    let before = out.len();
    fields::attribute(9, pair.key.as_str(), &pair.value, Limit::Bytes(longest), out);
    let fits = out.len() <= end;
    if !fits {
        out.truncate(before);
    }
    fits
}

/// Appends the `scope` and `schema_url` fields of a `ScopeSpans`.
pub(crate) fn encode_scope(scope: &InstrumentationScope, out: &mut Vec<u8>) {
    fields::message(1, out, |out| {
        fields::text(1, scope.name(), out);
        fields::text(2, scope.version().unwrap_or_default(), out);
        for pair in scope.attributes() {
            fields::attribute(3, pair.key.as_str(), &pair.value, Limit::None, out);
        }
    });
    fields::text(3, scope.schema_url().unwrap_or_default(), out);
}

/// The `resource` and `schema_url` fields of a `ResourceSpans`. Equal resources give equal bytes.
pub(crate) fn encode_resource(resource: &Resource) -> Vec<u8> {
    let mut sorted: Vec<_> = resource.iter().collect();
    sorted.sort_unstable_by_key(|&(key, _)| key);
    let mut out = Vec::new();
    fields::message(1, &mut out, |out| {
        for (key, value) in sorted {
            fields::attribute(1, key.as_str(), value, Limit::None, out);
        }
    });
    fields::text(3, resource.schema_url().unwrap_or_default(), &mut out);
    out
}

/// An `ExportTraceServiceRequest`, from [`encode_resource`] and pairs of [`encode_scope`] and a span.
pub(crate) fn encode_request<'a>(
    resource: &[u8],
    spans: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Bytes {
    struct Group<'a> {
        scope: &'a [u8],
        spans: Vec<&'a [u8]>,
        len: usize,
    }
    let mut groups: Vec<Group<'a>> = Vec::new();
    let mut by_scope = HashMap::new();
    let mut current = 0;
    for (scope, span) in spans {
        // Neighbours nearly always share a scope, and comparing is cheaper than hashing.
        if groups.get(current).is_none_or(|group| group.scope != scope) {
            current = *by_scope.entry(scope).or_insert_with(|| {
                groups.push(Group { scope, spans: Vec::new(), len: scope.len() });
                groups.len() - 1
            });
        }
        groups[current].spans.push(span);
        groups[current].len += fields::delimited_len(span.len());
    }

    let len = resource.len() + groups.iter().map(|group| fields::delimited_len(group.len)).sum::<usize>();
    let mut out = Vec::with_capacity(fields::delimited_len(len));
    fields::header(1, len, &mut out);
    out.extend_from_slice(resource);
    for group in groups {
        fields::header(2, group.len, &mut out);
        out.extend_from_slice(group.scope);
        for span in group.spans {
            fields::bytes(2, span, &mut out);
        }
    }
    out.into()
}

/// `Span` and `Link` number these, and the trace state, alike.
#[inline]
fn own_ids(context: &SpanContext, out: &mut Vec<u8>) {
    fields::bytes(1, &context.trace_id().to_bytes(), out);
    fields::bytes(2, &context.span_id().to_bytes(), out);
}

#[inline]
fn trace_state(context: &SpanContext, out: &mut Vec<u8>) {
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
fn flags(context: &SpanContext, remote: bool) -> u32 {
    let remote = if remote { SpanFlags::ContextIsRemoteMask as u32 } else { 0 };
    u32::from(context.trace_flags().to_u8()) | SpanFlags::ContextHasIsRemoteMask as u32 | remote
}

#[inline]
fn kind_and_start(kind: &SpanKind, start: SystemTime, out: &mut Vec<u8>) {
    fields::uint32(6, span::SpanKind::from(kind.clone()) as u32, out);
    fields::time(7, start, out);
}

#[inline]
fn attributes(number: u8, all: &[KeyValue], limit: Limit, out: &mut Vec<u8>) {
    for pair in without_repeats(all) {
        fields::attribute(number, pair.key.as_str(), &pair.value, limit, out);
    }
}

/// Leaves only the last attribute with each key.
pub(crate) fn drop_repeats(all: &mut Vec<KeyValue>) {
    if without_repeats(all).count() < all.len() {
        *all = without_repeats(all).cloned().collect();
    }
}

/// The last attribute with each key. OTLP forbids repeated keys, and the SDK lets them through.
#[inline]
fn without_repeats(all: &[KeyValue]) -> impl Iterator<Item = &KeyValue> {
    // Keys are compared only where a rough hash of them collides, which is seldom.
    let bit = |pair: &KeyValue| {
        let key = pair.key.as_str().as_bytes();
        1_u64 << ((key.len() * 5 + usize::from(*key.last().unwrap_or(&0))) % 64)
    };
    let (mut seen, mut collided) = (0, 0);
    for pair in all {
        collided |= seen & bit(pair);
        seen |= bit(pair);
    }
    let is_repeated = move |index: usize, pair: &KeyValue| {
        collided != 0
            && collided & bit(pair) != 0
            && all[index + 1..].iter().any(|later| later.key == pair.key)
    };
    all.iter().enumerate().filter(move |(index, pair)| !is_repeated(*index, pair)).map(|(_, pair)| pair)
}
