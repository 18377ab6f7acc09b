//! Metrics and logs. No periodic export comes within these tests unless they ask for it.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, KeyValue, any_value},
    metrics::v1::{metric::Data, number_data_point::Value},
};

use crate::{fixture, support::*};

fn text(value: &Option<AnyValue>) -> String {
    match value.as_ref().and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        Some(any_value::Value::IntValue(number)) => number.to_string(),
        other => panic!("unexpected value {other:?}"),
    }
}

/// The latest sum or count of each series, by its label values in the order of their keys.
fn series(received: &Received, name: &str) -> BTreeMap<String, i64> {
    let labels = |labels: &[KeyValue]| {
        let sorted: BTreeMap<_, _> = labels.iter().map(|it| (&it.key, text(&it.value))).collect();
        sorted.into_values().collect::<Vec<_>>().join(" ")
    };
    let mut series = BTreeMap::new();
    for metric in received.metrics.iter().filter(|metric| metric.name == name) {
        match metric.data.as_ref().unwrap() {
            Data::Histogram(it) => {
                series.extend(it.data_points.iter().map(|it| (labels(&it.attributes), it.count as i64)))
            }
            Data::Sum(it) => series.extend(it.data_points.iter().map(|it| match it.value {
                Some(Value::AsInt(sum)) => (labels(&it.attributes), sum),
                other => panic!("unexpected value {other:?}"),
            })),
            other => panic!("unexpected data {other:?}"),
        }
    }
    series
}

#[track_caller]
fn assert_series(collector: &Collector, name: &str, expected: &[(&str, i64)]) {
    let expected: BTreeMap<_, _> =
        expected.iter().map(|(labels, value)| (labels.to_string(), *value)).collect();
    collector.received.wait(|received| (series(received, name) == expected).then_some(()));
    assert_eq!(collector.received.change(|received| series(received, name)), expected);
}

#[test]
fn metrics_are_flushed_with_labels_that_no_client_chose() {
    let collector = Collector::start();
    let mut server = fixture("run").exporting(&collector).set("service_timeout", 0.5).start();
    let clients = [1, 2, 3].map(|id| {
        [
            ("GET", format!("/hang/{id}")),
            ("GET", format!("/nowhere/{id}")),
            (&format!("MADEUP{id}"), "/pid".into()),
        ]
        .map(|(method, path)| {
            let mut client = server.connect();
            client.send(method, &path, &[]).map(|_| client).unwrap()
        })
    });
    clients.into_iter().flatten().for_each(|mut client| drop(client.read().unwrap()));
    server.stop();

    let durations = [
        ("GET 200 /pid http", 1),
        ("GET 404 http", 3),
        ("_OTHER 200 /pid http", 3),
        ("timeout GET 503 /hang/{id} http", 3),
    ];
    assert_series(&collector, "http.server.request.duration", &durations);
    assert_series(&collector, "lastwords.timeouts", &[("/hang/{id}", 3)]);
    assert_series(&collector, "lastwords.spans.lost", &[("", 0)]);
}

#[test]
fn active_requests_rise_and_fall() {
    let collector = Collector::start();
    let server = fixture("run").exporting(&collector).env("OTEL_METRIC_EXPORT_INTERVAL", 50).start();
    let mut clients = [server.connect(), server.connect()];
    clients.iter_mut().for_each(|client| drop(client.send("GET", "/poll", &[]).unwrap()));

    assert_series(&collector, "http.server.active_requests", &[("GET http", 2)]);
    drop(clients);
    assert_series(&collector, "http.server.active_requests", &[("GET http", 0)]);
}

#[test]
fn worker_exits_are_counted_by_reason() {
    let collector = Collector::start();
    let launch = fixture("run").exporting(&collector).set("service_timeout", 0.3);
    let mut server = launch.set("term_on_timeout", 1).start();
    let first = server.worker();
    server.get("/hang");
    let second = server.replaced(first);
    signal(second, Signal::KILL);
    server.replaced(second);
    server.stop();

    assert_series(&collector, "lastwords.worker.exits", &[("died", 1), ("signal", 1), ("threshold", 1)]);
}

#[test]
fn rejected_spans_are_counted_as_lost() {
    let collector = Collector::start();
    collector.behave(Behaviour::Status(400));
    let launch = fixture("axum").exporting(&collector).env("OTEL_BSP_SCHEDULE_DELAY", 10);
    let _server = launch.env("OTEL_METRIC_EXPORT_INTERVAL", 50).start();

    assert_series(&collector, "lastwords.spans.lost", &[("", 1)]);
}

#[test]
fn note_and_application_events_are_flushed_as_logs_of_their_trace() {
    let collector = Collector::start();
    let launch = fixture("run").exporting(&collector).env("OTEL_BLRP_SCHEDULE_DELAY", 600_000);
    let mut server = launch.set("service_timeout", 0.3).start();
    let id = u128::from_str_radix(&server.get("/hang").trace_id, 16).unwrap().to_be_bytes();
    server.stop();

    let mut logs: Vec<_> = collector.received.change(|received| {
        let ours = received.logs.iter().filter(|record| record.trace_id == id);
        ours.map(|record| format!("{} {}", record.severity_text, text(&record.body))).collect()
    });
    logs.sort();
    assert!(
        matches!(&logs[..], [note, event] if event == "INFO about to hang"
            && note.starts_with("ERROR timeout: GET /hang") && note.contains("routes.rs")),
        "{logs:#?}"
    );
}
