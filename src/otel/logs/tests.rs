use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest, logs::v1::LogRecord as Exported,
};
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
    logs.begin_flush(Instant::now() + Duration::from_secs(30))();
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
fn our_own_record_has_its_ids_and_fields() {
    let records = export(|logs| {
        logs.push_own(log::Record {
            level: Level::ERROR,
            at: std::time::SystemTime::now(),
            text: "timed out".into(),
            span: Some((7, 9)),
            fields: vec![("error.type", Some("timeout".into())), ("http.route", None)],
            event: |_, _, _| {},
        });
    });
    let record = &records[0];
    assert_eq!((&record.body, record.severity_number), (&body("timed out"), Severity::Error as i32));
    assert_eq!(record.trace_id, 7u128.to_be_bytes());
    assert_eq!(record.span_id, 9u64.to_be_bytes());
    let [field] = &record.attributes[..] else { panic!("{record:?}") };
    assert_eq!((&*field.key, &field.value), ("error.type", &body("timeout")));
}

#[test]
fn the_applications_records_cannot_crowd_ours_out() {
    let (mut queue, entry) = (Queue::new(3), || Entry::new(queue::blank_record(), conventions::scope()));
    for _ in 0..5 {
        queue.push_application(entry());
    }
    let own = entry();
    queue.push_own(own.clone());
    assert_eq!((queue.len(), queue.lost()), (4, 2));
    assert!(Arc::ptr_eq(&queue.batch(1, usize::MAX).unwrap().0[0], &own));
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
