//! Bytes to spans. The bytes may be anything: their writer may have died halfway.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use opentelemetry::{
    Array, InstrumentationScope, KeyValue, SpanId, TraceFlags, TraceId, Value,
    trace::{Event, Link, SpanContext, SpanKind, Status},
};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{self as common, any_value::Value as Any},
    trace::v1::{ResourceSpans, ScopeSpans, Span, SpanFlags, span, status::StatusCode},
};
use opentelemetry_sdk::{
    Resource,
    trace::{SpanData, SpanEvents, SpanLinks},
};
use prost::Message;

/// `None` if the bytes don't parse or the ids are invalid. A span still open ends at the epoch.
pub(crate) fn decode_span(scope: &[u8], span: &[u8]) -> Option<SpanData> {
    span_data(Span::decode(span).ok()?, take_scope(&mut ScopeSpans::decode(scope).ok()?))
}

/// The inverse of `encode_resource`.
pub(crate) fn decode_resource(bytes: &[u8]) -> Option<Resource> {
    take_resource(&mut ResourceSpans::decode(bytes).ok()?)
}

/// The inverse of `encode_request`, so the request has one resource. Spans with invalid ids are left out.
pub(crate) fn decode_request(body: &[u8]) -> Option<(Resource, Vec<SpanData>)> {
    let [mut only] = ExportTraceServiceRequest::decode(body).ok()?.resource_spans.try_into().ok()?;
    let resource = take_resource(&mut only)?;
    let mut spans = Vec::new();
    for mut group in only.scope_spans {
        let scope = take_scope(&mut group);
        spans.extend(group.spans.into_iter().filter_map(|span| span_data(span, scope.clone())));
    }
    Some((resource, spans))
}

fn take_resource(from: &mut ResourceSpans) -> Option<Resource> {
    let (attributes, _) = attributes(from.resource.take()?.attributes, 0);
    Some(Resource::builder_empty().with_schema_url(attributes, std::mem::take(&mut from.schema_url)).build())
}

fn take_scope(from: &mut ScopeSpans) -> InstrumentationScope {
    let scope = from.scope.take().unwrap_or_default();
    let mut builder =
        InstrumentationScope::builder(scope.name).with_attributes(attributes(scope.attributes, 0).0);
    if !scope.version.is_empty() {
        builder = builder.with_version(scope.version);
    }
    if !from.schema_url.is_empty() {
        builder = builder.with_schema_url(std::mem::take(&mut from.schema_url));
    }
    builder.build()
}

fn span_data(span: Span, instrumentation_scope: InstrumentationScope) -> Option<SpanData> {
    let span_context = context(&span.trace_id, &span.span_id, span.flags, false, &span.trace_state)
        .filter(SpanContext::is_valid)?;
    let parent_span_id = match span.parent_span_id.as_slice() {
        [] => SpanId::INVALID,
        id => SpanId::from_bytes(id.try_into().ok()?),
    };
    let span_kind = match span.kind() {
        span::SpanKind::Server => SpanKind::Server,
        span::SpanKind::Client => SpanKind::Client,
        span::SpanKind::Producer => SpanKind::Producer,
        span::SpanKind::Consumer => SpanKind::Consumer,
        span::SpanKind::Internal | span::SpanKind::Unspecified => SpanKind::Internal,
    };
    let status = span.status.map_or(Status::Unset, |status| match status.code() {
        StatusCode::Unset => Status::Unset,
        StatusCode::Ok => Status::Ok,
        StatusCode::Error => Status::error(status.message),
    });
    let mut events = SpanEvents::default();
    events.events = span.events.into_iter().map(event).collect::<Option<_>>()?;
    events.dropped_count = span.dropped_events_count;
    let mut links = SpanLinks::default();
    links.links = span.links.into_iter().map(link).collect::<Option<_>>()?;
    links.dropped_count = span.dropped_links_count;
    let (attributes, dropped_attributes_count) = attributes(span.attributes, span.dropped_attributes_count);
    Some(SpanData {
        span_context,
        parent_span_id,
        parent_span_is_remote: is_remote(span.flags),
        span_kind,
        name: span.name.into(),
        start_time: time(span.start_time_unix_nano)?,
        end_time: time(span.end_time_unix_nano)?,
        attributes,
        dropped_attributes_count,
        events,
        links,
        status,
        instrumentation_scope,
    })
}

fn event(event: span::Event) -> Option<Event> {
    let (attributes, dropped) = attributes(event.attributes, event.dropped_attributes_count);
    Some(Event::new(event.name, time(event.time_unix_nano)?, attributes, dropped))
}

fn link(link: span::Link) -> Option<Link> {
    let context =
        context(&link.trace_id, &link.span_id, link.flags, is_remote(link.flags), &link.trace_state)?;
    let (attributes, dropped) = attributes(link.attributes, link.dropped_attributes_count);
    Some(Link::new(context, attributes, dropped))
}

fn context(trace_id: &[u8], span_id: &[u8], flags: u32, remote: bool, state: &str) -> Option<SpanContext> {
    Some(SpanContext::new(
        TraceId::from_bytes(trace_id.try_into().ok()?),
        SpanId::from_bytes(span_id.try_into().ok()?),
        TraceFlags::new(flags as u8),
        remote,
        state.parse().unwrap_or_default(),
    ))
}

fn is_remote(flags: u32) -> bool {
    flags & SpanFlags::ContextIsRemoteMask as u32 != 0
}

fn time(nanos: u64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_nanos(nanos))
}

/// The attributes that the API can hold, and `dropped` plus the number of those it can't.
fn attributes(all: Vec<common::KeyValue>, dropped: u32) -> (Vec<KeyValue>, u32) {
    let total = all.len();
    let kept: Vec<_> = all
        .into_iter()
        .filter_map(|pair| Some(KeyValue::new(pair.key, value(pair.value?.value?)?)))
        .collect();
    let unfit = u32::try_from(total - kept.len()).unwrap_or(u32::MAX);
    (kept, dropped.saturating_add(unfit))
}

fn value(any: Any) -> Option<Value> {
    Some(match any {
        Any::StringValue(value) => value.into(),
        Any::BoolValue(value) => value.into(),
        Any::IntValue(value) => value.into(),
        Any::DoubleValue(value) => value.into(),
        Any::ArrayValue(values) => Value::Array(array(values.values)?),
        _ => return None,
    })
}

/// `None` unless the values are scalars of one type.
fn array(values: Vec<common::AnyValue>) -> Option<Array> {
    let mut array = match values.first().and_then(|first| first.value.as_ref()) {
        Some(Any::BoolValue(_)) => Array::Bool(Vec::new()),
        Some(Any::IntValue(_)) => Array::I64(Vec::new()),
        Some(Any::DoubleValue(_)) => Array::F64(Vec::new()),
        _ => Array::String(Vec::new()),
    };
    for any in values {
        match (&mut array, any.value?) {
            (Array::Bool(all), Any::BoolValue(one)) => all.push(one),
            (Array::I64(all), Any::IntValue(one)) => all.push(one),
            (Array::F64(all), Any::DoubleValue(one)) => all.push(one),
            (Array::String(all), Any::StringValue(one)) => all.push(one.into()),
            _ => return None,
        }
    }
    Some(array)
}
