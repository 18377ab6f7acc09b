use std::collections::HashSet;

use crate::*;

#[test]
fn a_bad_standard_variable_is_warned_of_once_and_its_default_applies() {
    let bad = [
        ("OTEL_SDK_DISABLED", "0"),
        ("OTEL_TRACES_EXPORTER", "jaeger"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "lz4"),
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "-1"),
    ];
    let collector = Collector::start();
    let mut server =
        bad.iter().fold(fixture("", &collector), |launch, (name, value)| launch.env(name, value)).start();
    let trace_id = server.get("/pid").trace_id;

    assert!(server.stop().success());
    assert_eq!(collector.spans(&trace_id).len(), 1);
    for (name, value) in bad {
        assert_eq!(server.times_logged(&format!("ignoring {name}={value:?}")), 1, "{}", server.log());
    }
}

#[test]
fn the_sampler_is_read_in_any_letter_case_and_a_note_still_goes_out() {
    let collector = Collector::start();
    let launch = fixture("", &collector).env("OTEL_TRACES_SAMPLER", "TraceIdRatio");
    let mut server = launch.env("OTEL_TRACES_SAMPLER_ARG", 0).start();
    let (ordinary, noted) = (server.get("/pid").trace_id, time_out(&server));

    assert!(server.stop().success());
    assert_eq!((collector.spans(&ordinary).len(), collector.spans(&noted).len()), (0, 1));
}

#[test]
fn the_general_attribute_count_limit_applies_to_spans() {
    let collector = Collector::start();
    let mut server = fixture("", &collector).env("OTEL_ATTRIBUTE_COUNT_LIMIT", 2).start();
    let trace_id = server.get("/bulky/1/0").trace_id;

    assert!(server.stop().success());
    assert_eq!(collector.server_span(&trace_id).attributes.len(), 2);
}

#[test]
fn a_given_instance_id_becomes_one_for_each_worker() {
    let collector = Collector::start();
    let launch = fixture("", &collector).env("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=pod-1");
    let _server = launch.env("OTEL_METRIC_EXPORT_INTERVAL", 20).set("workers", 2).start();
    let ids = collector.received.wait(|received| {
        let ids: HashSet<_> =
            received.metric_resources.iter().map(|it| it["service.instance.id"].clone()).collect();
        (ids.len() == 3).then_some(ids)
    });
    let ids = ids.expect("the supervisor and two workers have no three ids");
    assert!(ids.contains("pod-1") && ids.iter().all(|id| id.starts_with("pod-1")), "{ids:?}");
}

#[test]
fn b3_headers_carry_the_trace() {
    let collector = Collector::start();
    let mut server = fixture("", &collector).env("OTEL_PROPAGATORS", "b3,b3multi").start();
    let (single, multi, mut client) = (new_trace_id(), new_trace_id(), server.connect());
    client.send("GET", "/pid", &[("b3", &format!("{single}-{CALLER_SPAN}-1"))]).unwrap();
    client.read().unwrap();
    client
        .send("GET", "/pid", &[("x-b3-traceid", &multi), ("x-b3-spanid", CALLER_SPAN), ("x-b3-sampled", "1")])
        .unwrap();
    client.read().unwrap();

    assert!(server.stop().success());
    for trace_id in [single, multi] {
        assert_eq!(collector.server_span(&trace_id).parent_id, CALLER_SPAN);
    }
}
