use opentelemetry_proto::tonic::logs::v1::LogRecord as Exported;
use prost::Message;
use tracing_subscriber::layer::SubscriberExt;

use super::*;
use crate::otel::otlp::mock::Collector;

/// Runs `record`, flushes, and gives what arrived.
fn export(record: impl FnOnce(&Logs)) -> Vec<Exported> {
    let collector = Collector::answering(200);
    let vars = [("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url), ("OTEL_BLRP_SCHEDULE_DELAY", "600000")];
    let resource = Resource::builder_empty().with_service_name("shop").build();
    let logs = Logs::from_vars(&resource, &Vars::of(&vars)).unwrap().unwrap();
    record(&logs);
    logs.flush();
    let request = collector.request();
    assert_eq!(request.uri(), "/v1/logs");
    let logs = ExportLogsServiceRequest::decode(request.into_body()).unwrap().resource_logs.remove(0);
    assert_eq!(logs.resource.unwrap().attributes[0].key, "service.name");
    logs.scope_logs.into_iter().flat_map(|scope| scope.log_records).collect()
}

fn body(text: &'static str) -> Option<opentelemetry_proto::tonic::common::v1::AnyValue> {
    Some(opentelemetry::Value::from(text).into())
}

#[test]
fn our_own_record_has_its_ids_even_from_a_suppressed_thread() {
    let (trace_id, span_id) = (TraceId::from(7), SpanId::from(9));
    let records = export(|logs| {
        let _quiet = Context::enter_telemetry_suppressed_scope();
        logs.emit(Level::ERROR, "timed out", Some((trace_id, span_id)));
    });
    let [record] = &records[..] else { panic!("{records:?}") };
    assert_eq!((&record.body, record.severity_number), (&body("timed out"), Severity::Error as i32));
    assert_eq!(record.trace_id, trace_id.to_bytes());
    assert_eq!(record.span_id, span_id.to_bytes());
}

#[test]
fn the_layer_exports_the_applications_events_and_not_the_exporters() {
    let records = export(|logs| {
        tracing::subscriber::with_default(tracing_subscriber::registry().with(logs.layer()), || {
            tracing::info!(target: "lastwords", "covered by emit");
            tracing::debug!(target: "h2::codec", "frame");
            tracing::warn!(target: "opentelemetry_sdk", "queue full");
            tracing::info!(target: "shop", "looking around");
        });
    });
    assert_eq!(records.into_iter().map(|record| record.body).collect::<Vec<_>>(), [body("looking around")]);
}
