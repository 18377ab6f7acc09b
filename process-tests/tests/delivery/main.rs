//! Telemetry arrives, or is counted, whatever the collector, its neighbours and the variables do.
#![cfg(target_os = "linux")]

mod extensions;
mod fields;
mod outages;
mod sizes;
mod variables;

use opentelemetry_proto::tonic::{
    logs::v1::LogRecord,
    metrics::v1::{NumberDataPoint, metric::Data, number_data_point::Value},
};
use process_tests::*;

const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];

/// The fixture with `options`, in one process, where a request times out soon.
fn fixture(options: &str, collector: &Collector) -> Launch {
    let launch = Launch::example("fixture-notes").exporting(collector).env("FIXTURE", options);
    // Beside other tests, reading the debug information can take longer than the usual flush waits.
    launch.set("flush_timeout", 20).set("workers", 0).set("service_timeout", 0.3).set("stuck_timeout", "off")
}

/// Makes a request time out, and gives its trace id.
fn time_out(server: &Server) -> String {
    let reply = server.get("/pending");
    assert_eq!(reply.status, 503);
    reply.trace_id
}

/// The log record of a request's note.
#[track_caller]
fn note_record(collector: &Collector, trace_id: &str) -> LogRecord {
    let id = u128::from_str_radix(trace_id, 16).unwrap().to_be_bytes();
    let is_note = |record: &&LogRecord| {
        record.trace_id == id && plain(record.attributes.clone()).contains_key("error.type")
    };
    collector
        .received
        .wait(|it| it.logs.iter().find(is_note).cloned())
        .expect("the note's log record never arrived")
}

/// Every point of a sum that has arrived.
fn points(received: &Received, name: &str) -> Vec<NumberDataPoint> {
    let metrics = received.metrics.iter().filter(|metric| metric.name == name);
    metrics
        .flat_map(|metric| match &metric.data {
            Some(Data::Sum(sum)) => sum.data_points.clone(),
            other => panic!("not a sum: {other:?}"),
        })
        .collect()
}

/// The highest value of a sum that has arrived.
fn highest(collector: &Collector, name: &str) -> Option<i64> {
    let points = collector.received.change(|received| points(received, name));
    points
        .iter()
        .filter_map(|point| if let Value::AsInt(value) = point.value? { Some(value) } else { None })
        .max()
}
