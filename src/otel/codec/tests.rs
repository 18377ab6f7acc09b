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
    let encoded = EncodedSpan::of(span, &Limits::NONE);
    (encoded.record().scope.to_vec(), encoded.record().span.to_vec())
}

/// The ids, the flags, the kind and the start, and a count of dropped attributes.
const LEAST_ROOM: usize = 44 + 11 + 6;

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
    fn a_shortened_span_fits_its_room_and_accounts_for_every_attribute(
        span in span(), room in prop_oneof![LEAST_ROOM..100, LEAST_ROOM..600, Just(usize::MAX)],
    ) {
        let short = shorten(&encoded(&span).1, &[], room);
        prop_assert!(short.len() <= room);

        let open = decode_span(&[], &short).unwrap();
        prop_assert_eq!(open.span_context.span_id(), span.span_context.span_id());
        prop_assert_eq!((open.parent_span_id, open.parent_span_is_remote), (span.parent_span_id, span.parent_span_is_remote));
        prop_assert!(span.name.starts_with(&*open.name));
        prop_assert_eq!((open.span_kind, open.start_time), (span.span_kind, span.start_time));
        prop_assert_eq!(open.attributes.len() + open.dropped_attributes_count as usize, span.attributes.len());
        if room == usize::MAX {
            prop_assert_eq!((open.name, open.attributes), (span.name, span.attributes));
        }
    }

    #[test]
    fn a_span_that_grows_keeps_to_its_limits_and_counts_the_rest(span in span(), name in text(), most in 0..3_u32) {
        let mut limits = Limits::NONE;
        let counts = &mut limits.counts;
        (counts.max_attributes_per_span, counts.max_events_per_span, counts.max_links_per_span) = (most, most, most);
        (counts.max_attributes_per_event, counts.max_attributes_per_link) = (most, most);
        let mut growing = EncodedSpan::new(&[], &span.name, SpanKind::Client, span.start_time, &limits);
        growing.set_ids(&span.span_context, true, span.parent_span_id, false);
        span.attributes.iter().for_each(|it| growing.set_text(it.key.as_str(), "to be replaced"));
        span.events.iter().for_each(|event| growing.add_event(event));
        span.links.iter().for_each(|link| growing.add_link(link));
        let kept = &span.attributes[..span.attributes.len().min(most as usize)];
        kept.iter().for_each(|attribute| growing.set_attribute(attribute));
        growing.set_name(&name);
        growing.end(span.end_time);

        let ended = growing.decode().unwrap();
        prop_assert_eq!((&*ended.name, &ended.attributes[..]), (&*name, kept));
        prop_assert_eq!(kept.len() + ended.dropped_attributes_count as usize, span.attributes.len());
        prop_assert_eq!(ended.events.len(), span.events.len().min(most as usize));
        prop_assert_eq!(ended.events.len() + ended.events.dropped_count as usize, span.events.len());
        prop_assert_eq!(ended.links.len() + ended.links.dropped_count as usize, span.links.len());
        for (ended, given) in ended.events.iter().zip(span.events.iter()) {
            let total = |event: &Event| event.attributes.len() + event.dropped_attributes_count as usize;
            prop_assert!(ended.attributes.len() <= most as usize && total(ended) == total(given));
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
        let cut = EncodedSpan::of(&span, &Limits::of_values(Some(3))).decode().unwrap();
        let expected = [KeyValue::new("long key", "é🦀a"), KeyValue::new("all", strings("abc"))];
        prop_assert_eq!(cut.attributes, expected);
    }
}

#[test]
fn one_long_value_does_not_push_out_the_attributes_after_it() {
    let mut whole = EncodedSpan::new(&[], "GET /{*all}", SpanKind::Server, UNIX_EPOCH, &Limits::NONE);
    whole.set_text("url.path", &"x".repeat(9000));
    whole.set_text("spare", "1");
    whole.set_text("http.route", "/{*all}");
    let span = Span::decode(&shorten(whole.record().span, &["spare"], 256)[..]).unwrap();
    assert_eq!((span.name.as_str(), span.attributes.len()), ("GET /{*all}", 2));
    assert_eq!(span.attributes[1].key, "http.route");
}

#[test]
fn times_outside_the_range_of_otlp_are_clamped() {
    let start = |time| {
        let span = EncodedSpan::new(&[], "", SpanKind::Server, time, &Limits::NONE);
        Span::decode(span.record().span).unwrap().start_time_unix_nano
    };
    assert_eq!(start(UNIX_EPOCH - Duration::from_secs(1)), 0);
    assert_eq!(start(UNIX_EPOCH + Duration::from_secs(1 << 36)), u64::MAX);
}

#[test]
fn a_span_with_missing_or_zero_ids_is_refused() {
    let mut span = EncodedSpan::new(&[], "", SpanKind::Server, UNIX_EPOCH, &Limits::NONE);
    assert_eq!(span.decode(), None);
    span.set_ids(&SpanContext::NONE, false, SpanId::INVALID, false);
    assert_eq!(span.decode(), None);
}
