use std::path::Path;

use opentelemetry::{Key, Value};

use super::{resource::resource_from, *};

fn batching(pairs: &[(&str, &str)]) -> Batching {
    Batching::from_vars(&Vars::of(pairs), "OTEL_BSP", Duration::from_secs(5))
}

fn attribute(pairs: &[(&str, &str)], key: &'static str) -> Option<Value> {
    resource_from(&Vars::of(pairs), Path::new("/srv/bin/shop")).get(&Key::new(key))
}

#[test]
fn booleans_take_any_case_and_stray_spaces() {
    let read = |value| Vars::of(&[("OTEL_X", value)]).read(&["OTEL_X"], Var::boolean);
    assert_eq!(read(" TRUE "), Some(true));
    assert_eq!(read("False"), Some(false));
    assert_eq!(read("  "), None);
    assert_eq!(read("yes"), None);
}

#[test]
fn propagators_default_to_w3c_and_skip_the_unknown() {
    let fields = |value| {
        let propagator = propagator(&Vars::of(&[("OTEL_PROPAGATORS", value)]));
        let mut fields: Vec<_> = propagator.fields().map(str::to_owned).collect();
        fields.sort();
        fields
    };
    assert_eq!(fields(""), ["baggage", "traceparent", "tracestate"]);
    assert_eq!(fields("xray, Baggage,baggage"), ["baggage"]);
    assert_eq!(fields("w3c"), fields(""));
    assert_eq!(fields("B3"), ["b3"]);
    assert!(fields("none").is_empty());
}

#[test]
fn batching_has_the_specified_defaults() {
    let Batching { delay, max_queue, max_batch, export_timeout } = batching(&[]);
    assert_eq!((delay.as_secs(), max_queue, max_batch, export_timeout.as_secs()), (5, None, 512, 30));
}

#[test]
fn a_batch_is_never_larger_than_the_queue() {
    assert_eq!(batching(&[("OTEL_BSP_MAX_QUEUE_SIZE", "10")]).max_batch, 10);
}

#[test]
fn zero_means_no_timeout_and_huge_times_do_not_overflow() {
    let read =
        batching(&[("OTEL_BSP_EXPORT_TIMEOUT", "0"), ("OTEL_BSP_SCHEDULE_DELAY", "18446744073709551615")]);
    let Batching { delay, export_timeout, .. } = read;
    assert_eq!(delay, export_timeout);
    assert_eq!(delay.as_millis(), i32::MAX as u128);
}

#[test]
fn a_bad_number_gives_the_default() {
    let bad = [
        ("OTEL_BSP_SCHEDULE_DELAY", "5s"),
        ("OTEL_BSP_EXPORT_TIMEOUT", "-1"),
        ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "0"),
    ];
    assert_eq!(format!("{:?}", batching(&bad)), format!("{:?}", batching(&[])));
}

#[test]
fn the_sampler_is_read_in_any_letter_case() {
    let read = |name, ratio| {
        format!(
            "{:?}",
            sampler(&Vars::of(&[("OTEL_TRACES_SAMPLER", name), ("OTEL_TRACES_SAMPLER_ARG", ratio)]))
        )
    };
    assert_eq!(read("TraceIdRatio", " 0.25 "), "TraceIdRatioBased(0.25)");
    assert_eq!(read("ParentBased_traceidratio", "25"), "ParentBased(TraceIdRatioBased(1.0))");
    assert_eq!(read("ALWAYS_OFF", ""), "AlwaysOff");
    assert_eq!(read("sometimes", "0.5"), "ParentBased(AlwaysOn)");
}

#[test]
fn a_specific_count_limit_wins_over_the_general_one() {
    let vars = [
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "9"),
        ("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", "2"),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "3"),
    ];
    let limits = span_limits(&Vars::of(&vars));
    assert_eq!(
        [limits.max_attributes_per_span, limits.max_attributes_per_event, limits.max_attributes_per_link],
        [9, 9, 2]
    );
    assert_eq!([limits.max_events_per_span, limits.max_links_per_span], [3, 128]);
}

#[test]
fn the_span_length_limit_wins_over_the_general_one() {
    let limit = |span| {
        let vars =
            [("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "9"), ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", span)];
        value_length_limit(&Vars::of(&vars))
    };
    assert_eq!((limit("4"), limit("")), (Some(4), Some(9)));
}

#[test]
fn the_service_name_falls_back_to_the_attributes_and_then_the_program() {
    let both = [("OTEL_RESOURCE_ATTRIBUTES", "service.name = a%2Cb ,"), ("OTEL_SERVICE_NAME", "named")];
    assert_eq!(attribute(&both, "service.name"), Some("named".into()));
    assert_eq!(attribute(&both[..1], "service.name"), Some("a,b".into()));
    assert_eq!(attribute(&[], "service.name"), Some("unknown_service:shop".into()));
}

#[test]
fn a_process_has_its_pid_and_one_instance_id_unless_given_another() {
    assert_eq!(attribute(&[], "process.pid"), Some(i64::from(std::process::id()).into()));
    assert_eq!(attribute(&[], "service.instance.id").unwrap().as_str().len(), 36);
    assert_eq!(attribute(&[], "service.instance.id"), attribute(&[], "service.instance.id"));
    let own = [("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=pod-1")];
    assert_eq!(attribute(&own, "service.instance.id"), Some("pod-1".into()));
}

#[test]
fn malformed_resource_attributes_are_discarded_whole() {
    assert_eq!(attribute(&[("OTEL_RESOURCE_ATTRIBUTES", "a=1,b")], "a"), None);
}
