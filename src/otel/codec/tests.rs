use std::time::{Duration, SystemTime, UNIX_EPOCH};

use opentelemetry::{
    Array, InstrumentationScope, KeyValue, SpanId, TraceFlags, TraceId, Value,
    trace::{Event, Link, SpanContext, SpanKind, Status, TraceState},
};
use opentelemetry_proto::{
    tonic::{collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span},
    transform::trace::tonic::group_spans_by_resource_and_scope,
};
use opentelemetry_sdk::{
    Resource,
    trace::{SpanData, SpanEvents, SpanLinks},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use prost::Message;

use super::*;

/// Of lengths on both sides of those at which a length prefix grows.
fn text() -> impl Strategy<Value = String> + Clone {
    let repeats = prop_oneof![12 => 0..12_usize, 6 => 25..140_usize, 1 => 16_370..16_390_usize];
    (select(&["a", "é", "🦀"][..]), repeats).prop_map(|(unit, repeats)| unit.repeat(repeats))
}

fn attributes() -> impl Strategy<Value = Vec<KeyValue>> {
    let value = prop_oneof![
        4 => text().prop_map(Value::from),
        1 => any::<bool>().prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => (-1e9..1e9).prop_map(Value::F64),
        1 => vec(any::<bool>(), 1..4).prop_map(|all| Value::Array(all.into())),
        1 => vec(any::<i64>(), 1..20).prop_map(|all| Value::Array(all.into())),
        1 => vec(-1e9..1e9, 1..4).prop_map(|all| Value::Array(Array::F64(all))),
        1 => vec(text().prop_map_into(), 0..4).prop_map(|all| Value::Array(Array::String(all))),
    ];
    let pairs = proptest::collection::btree_map(text(), value, 0..5);
    pairs.prop_map(|pairs| pairs.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect()).boxed()
}

fn time() -> impl Strategy<Value = SystemTime> {
    any::<u64>().prop_map(|nanos| UNIX_EPOCH + Duration::from_nanos(nanos))
}

fn context(remote: bool) -> impl Strategy<Value = SpanContext> {
    (1..u128::MAX, 1..u64::MAX, any::<u8>(), any::<bool>()).prop_map(move |(trace, span, flags, stateful)| {
        let state = if stateful { "a=1,b=2".parse().unwrap() } else { TraceState::NONE };
        SpanContext::new(TraceId::from(trace), SpanId::from(span), TraceFlags::new(flags), remote, state)
    })
}

fn scope() -> impl Strategy<Value = InstrumentationScope> {
    select(vec![
        InstrumentationScope::builder("").build(),
        InstrumentationScope::builder("plain").build(),
        InstrumentationScope::builder("full")
            .with_version("1.2")
            .with_schema_url("schema")
            .with_attributes([KeyValue::new("k", 1)])
            .build(),
    ])
}

prop_compose! {
    fn span()(
        (span_context, parent, parent_span_is_remote) in (context(false), prop_oneof![Just(0), any::<u64>()], any::<bool>()),
        span_kind in select(vec![SpanKind::Server, SpanKind::Client, SpanKind::Internal, SpanKind::Producer, SpanKind::Consumer]),
        (name, start_time, end_time) in (text(), time(), time()),
        attributes in attributes(),
        dropped in [0..300_u32, 0..300, 0..300],
        all_events in vec((text(), time(), attributes(), 0..3_u32), 0..3),
        all_links in vec((any::<bool>().prop_flat_map(context), attributes(), 0..3_u32), 0..3),
        status in prop_oneof![Just(Status::Unset), Just(Status::Ok), text().prop_map(Status::error)],
        instrumentation_scope in scope(),
    ) -> SpanData {
        let mut events = SpanEvents::default();
        events.events = all_events.into_iter().map(|(name, at, pairs, n)| Event::new(name, at, pairs, n)).collect();
        events.dropped_count = dropped[0];
        let mut links = SpanLinks::default();
        links.links = all_links.into_iter().map(|(to, pairs, n)| Link::new(to, pairs, n)).collect();
        links.dropped_count = dropped[1];
        SpanData {
            span_context, parent_span_id: parent.into(), parent_span_is_remote, span_kind, name: name.into(),
            start_time, end_time, attributes, dropped_attributes_count: dropped[2], events, links, status,
            instrumentation_scope,
        }
    }
}

fn encoded(span: &SpanData) -> (Vec<u8>, Vec<u8>) {
    let (mut scope, mut body) = (Vec::new(), Vec::new());
    encode_scope(&span.instrumentation_scope, &mut scope);
    encode_span(span, None, &mut body);
    (scope, body)
}

fn request(resource: &Resource, spans: &[SpanData]) -> bytes::Bytes {
    let parts: Vec<_> = spans.iter().map(encoded).collect();
    encode_request(&encode_resource(resource), parts.iter().map(|(scope, body)| (&scope[..], &body[..])))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_request_equals_what_the_reference_transform_builds(spans in vec(span(), 0..5)) {
        let resource = Resource::builder_empty().with_schema_url([KeyValue::new("k", "v")], "schema").build();
        let ours = ExportTraceServiceRequest::decode(request(&resource, &spans)).unwrap();
        prop_assert_eq!(ours.resource_spans, group_spans_by_resource_and_scope(spans, &(&resource).into()));
    }

    #[test]
    fn spans_and_resources_survive_a_round_trip(span in span(), attributes in attributes()) {
        let resource = Resource::builder_empty().with_schema_url(attributes, "schema").build();
        let (scope, body) = encoded(&span);
        prop_assert_eq!(decode_span(&scope, &body), Some(span.clone()));
        prop_assert_eq!(decode_resource(&encode_resource(&resource)), Some(resource.clone()));
        let spans = vec![span];
        prop_assert_eq!(decode_request(&request(&resource, &spans)), Some((resource, spans)));
    }

    #[test]
    fn an_opening_fits_its_room_and_accounts_for_every_attribute(
        span in span(), parent in context(true), room in prop_oneof![0..40_usize, 0..600_usize, Just(usize::MAX)],
    ) {
        let mut out = Vec::new();
        encode_ids(&span.span_context, parent.span_id(), true, &mut out);
        prop_assert_eq!(out.len(), IDS_LEN);
        encode_opening(&span.name, &span.span_kind, span.start_time, &span.attributes, room, &mut out);
        prop_assert!(out.len() - IDS_LEN <= room);

        let open = decode_span(&[], &out).unwrap();
        prop_assert_eq!(open.span_context.span_id(), span.span_context.span_id());
        prop_assert_eq!((open.parent_span_id, open.parent_span_is_remote), (parent.span_id(), true));
        prop_assert!(span.name.starts_with(&*open.name));
        if room >= 13 {
            prop_assert_eq!((open.span_kind, open.start_time), (span.span_kind, span.start_time));
            prop_assert_eq!(open.attributes.len() + open.dropped_attributes_count as usize, span.attributes.len());
        }
        if room == usize::MAX {
            prop_assert_eq!((open.name, open.attributes), (span.name, span.attributes));
        }
    }

    #[test]
    fn damaged_bytes_give_a_valid_span_or_none(
        span in span(), damage in vec(any::<(Index, u8)>(), 1..4), noise in vec(any::<u8>(), 0..64),
    ) {
        let (scope, mut body) = encoded(&span);
        for (at, byte) in damage {
            let head = body.len().min(120);
            body[at.index(head)] = byte;
        }
        for bytes in [&body[..], &body[..body.len() / 2], &noise] {
            let whole = encode_request(&[0x0a, 0], [(&scope[..], bytes)].into_iter());
            let requests = [decode_request(&whole), decode_request(bytes)];
            let spans = requests.into_iter().flatten().flat_map(|(_, spans)| spans);
            for span in spans.chain(decode_span(&scope, bytes)).chain(decode_span(bytes, &body)) {
                prop_assert!(span.span_context.is_valid());
            }
            prop_assert!(decode_resource(bytes).is_none_or(|resource| resource.len() <= bytes.len()));
        }
    }

    #[test]
    fn a_key_that_is_set_twice_keeps_its_last_value(mut span in span(), keys in vec(0..40_u8, 0..60)) {
        span.attributes = keys.iter().zip(0_i64..).map(|(key, value)| KeyValue::new(key.to_string(), value)).collect();
        let pairs = |all: &[KeyValue]| all.iter().map(|it| (it.key.to_string(), it.value.to_string())).collect::<Vec<_>>();
        let last = std::collections::BTreeMap::from_iter(pairs(&span.attributes));
        let mut exported = pairs(&decode_span(&[], &encoded(&span).1).unwrap().attributes);
        exported.sort();
        prop_assert_eq!(exported, Vec::from_iter(last));
    }

    #[test]
    fn the_value_limit_counts_characters_and_spares_keys(mut span in span()) {
        let strings = |text: &'static str| Value::Array(Array::String(vec![text.into()]));
        span.attributes = vec![KeyValue::new("long key", "é🦀abc"), KeyValue::new("all", strings("abcd"))];
        let mut out = Vec::new();
        encode_span(&span, Some(3), &mut out);
        let expected = [KeyValue::new("long key", "é🦀a"), KeyValue::new("all", strings("abc"))];
        prop_assert_eq!(decode_span(&[], &out).unwrap().attributes, expected);
    }
}

#[test]
fn one_long_value_does_not_push_out_the_attributes_after_it() {
    let attributes = [KeyValue::new("url.path", "x".repeat(9000)), KeyValue::new("http.route", "/{*all}")];
    let mut out = Vec::new();
    encode_opening("GET /{*all}", &SpanKind::Server, UNIX_EPOCH, &attributes, 256, &mut out);
    let span = Span::decode(&out[..]).unwrap();
    assert_eq!((span.name.as_str(), span.attributes.len()), ("GET /{*all}", 2));
}

#[test]
fn times_outside_the_range_of_otlp_are_clamped() {
    let start = |time| {
        let mut out = Vec::new();
        encode_opening("", &SpanKind::Server, time, &[], 64, &mut out);
        Span::decode(&out[..]).unwrap().start_time_unix_nano
    };
    assert_eq!(start(UNIX_EPOCH - Duration::from_secs(1)), 0);
    assert_eq!(start(UNIX_EPOCH + Duration::from_secs(1 << 36)), u64::MAX);
}

#[test]
fn a_span_with_missing_or_zero_ids_is_refused() {
    let mut zeros = Vec::new();
    encode_ids(&SpanContext::NONE, SpanId::INVALID, false, &mut zeros);
    assert_eq!((decode_span(&[], &zeros), decode_span(&[], &[])), (None, None));
}
