//! The standard variables, headers and semantic conventions.

use std::collections::BTreeSet;

use opentelemetry_proto::tonic::{common::v1::any_value::Value, metrics::v1::metric::Data};

use crate::*;

/// The values of `label` on the histogram `name`.
fn label_values(collector: &Collector, name: &str, label: &str) -> BTreeSet<String> {
    let metrics = collector.received.change(|received| received.metrics.clone());
    let points =
        metrics.into_iter().filter(|metric| metric.name == name).flat_map(|metric| match metric.data {
            Some(Data::Histogram(histogram)) => histogram.data_points,
            other => panic!("{other:?} is no histogram"),
        });
    let values = points.flat_map(|point| point.attributes).filter(|attribute| attribute.key == label);
    values
        .map(|attribute| match attribute.value.and_then(|value| value.value) {
            Some(Value::StringValue(text)) => text,
            other => panic!("{other:?} is no text"),
        })
        .collect()
}

#[test]
fn value_limit_cuts_the_applications_values_and_spares_the_notes() {
    let collector = Collector::start();
    let launch = fixture(&collector).env("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", 10);
    let mut server = launch.set("service_timeout", 1).start();
    let hung = [false, true].map(|sampled| get(&server, "/steps/1/hang", sampled));
    for trace_id in &hung {
        collector.server_span(trace_id);
    }
    let (_client, killed) = send(&server, "/steps/1/die", true);
    collector.server_span(&killed);
    server.stop();

    let cut = "é".repeat(10);
    for trace_id in hung.iter().chain([&killed]) {
        for name in ["step", "last"] {
            assert_eq!(collector.span(trace_id, name).get("text"), cut);
        }
    }
    for trace_id in &hung {
        assert_eq!(collector.span(trace_id, "last").event("waiting").unwrap()["text"], cut);
        let request = collector.server_span(trace_id);
        assert_eq!(request.get("url.path"), "/steps/1/h");
        assert!(request.event("exception").unwrap()["exception.message"].starts_with("timed out after"));
    }
}

#[test]
fn every_tracestate_and_baggage_header_is_read() {
    let server = fixture(&Collector::start()).start();
    let mut client = server.connect();
    let headers =
        [("tracestate", "a=1 , b=2"), ("baggage", "x=1"), ("tracestate", "c=3,"), ("baggage", "y=2, z=3")];
    client.send("GET", "/context", &headers).unwrap();
    assert_eq!(client.read().unwrap().body, "a=1,b=2,c=3 x=1,y=2,z=3");
}

#[test]
fn known_methods_can_be_replaced() {
    let collector = Collector::start();
    let mut server =
        fixture(&collector).env("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS", "GET, PROPFIND").start();
    let [listed, unlisted] = ["PROPFIND", "DELETE"].map(|method| {
        let mut client = server.connect();
        client.send(method, "/pid", &[]).unwrap();
        client.read().unwrap().trace_id
    });
    server.stop();

    for (trace_id, expected) in
        [(listed, ["PROPFIND /pid", "PROPFIND", ""]), (unlisted, ["HTTP /pid", "_OTHER", "DELETE"])]
    {
        let span = collector.server_span(&trace_id);
        assert_eq!(
            [&span.name, span.get("http.request.method"), span.get("http.request.method_original")],
            expected
        );
    }
    let methods = label_values(&collector, "http.server.request.duration", "http.request.method");
    assert_eq!(Vec::from_iter(methods), ["GET", "PROPFIND", "_OTHER"]);
}

fn call(server: &Server, method: &str, answer: &str) -> (Client, String) {
    let mut client = server.connect();
    let headers = [("content-type", "application/grpc"), ("x-answer", answer)];
    let trace_id = client.send("POST", &format!("/{method}"), &headers).unwrap();
    (client, trace_id)
}

#[test]
fn made_up_grpc_methods_share_a_name_and_a_real_one_has_its_own() {
    let endings = [("404", "UNIMPLEMENTED", 1), ("12", "UNIMPLEMENTED", 1), ("16", "UNAUTHENTICATED", 1)];
    // A call that times out may well be to a real method, so the first few keep their names.
    for (answer, status, names) in endings.into_iter().chain([("hang", "DEADLINE_EXCEEDED", 9)]) {
        let collector = Collector::start();
        let mut server = fixture(&collector).set("service_timeout", 1).start();
        let calls: Vec<_> =
            (0..200).map(|number| call(&server, &format!("made.Up/M{number}"), answer)).collect();
        let made_up: Vec<_> =
            calls.into_iter().map(|(mut client, _)| client.read().unwrap().trace_id).collect();
        let real = call(&server, "shop.Cart/Add", "0").0.read().unwrap().trace_id;
        server.stop();

        let spans: Vec<_> = made_up.iter().map(|trace_id| collector.server_span(trace_id)).collect();
        assert_eq!(spans.iter().map(|span| &span.name).collect::<BTreeSet<_>>().len(), names, "{answer}");
        let other = spans.iter().find(|span| span.name == "grpc").unwrap();
        assert_eq!((other.get("rpc.method"), other.get("rpc.response.status_code")), ("_OTHER", status));
        assert!(other.get("rpc.method_original").starts_with("made.Up/M"));

        let real = collector.server_span(&real);
        assert_eq!(
            [
                &real.name,
                real.get("rpc.method"),
                real.get("rpc.response.status_code"),
                real.get("error.type")
            ],
            ["shop.Cart/Add", "shop.Cart/Add", "OK", ""]
        );
        let methods = label_values(&collector, "rpc.server.call.duration", "rpc.method");
        assert!(methods.len() == names + 1 && methods.contains("shop.Cart/Add"), "{answer}: {methods:?}");
        let http_methods = label_values(&collector, "http.server.request.duration", "http.request.method");
        assert_eq!(Vec::from_iter(http_methods), ["GET"]);
    }
}
