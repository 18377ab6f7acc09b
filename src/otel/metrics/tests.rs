use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    common::v1::KeyValue as Label,
    metrics::v1::{AggregationTemporality, Sum, metric::Data, number_data_point::Value},
};
use prost::Message;

use super::*;
use crate::otel::otlp::mock::Collector;

/// Runs `record`, flushes, and gives a way to look up what arrived.
fn export(temporality: &str, record: impl FnOnce(&Metrics)) -> impl Fn(&str) -> Data {
    let collector = Collector::answering(200);
    let vars = Vars::of(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url),
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", temporality),
    ]);
    let exporter = Exporter::from_vars(&vars, None).unwrap().unwrap();
    let metrics = Metrics::on(exporter.provider(&Resource::builder_empty().build()), Some(exporter));
    record(&metrics);
    metrics.begin_flush(Instant::now() + Duration::from_secs(30))();
    let request = collector.request();
    assert_eq!(request.uri(), "/v1/metrics");
    let request = ExportMetricsServiceRequest::decode(request.into_body()).unwrap();
    move |name| {
        let all = &request.resource_metrics[0].scope_metrics[0].metrics;
        all.iter().find(|metric| metric.name == name).expect(name).data.clone().unwrap()
    }
}

fn sum(data: Data) -> Sum {
    let Data::Sum(sum) = data else { panic!("not a sum: {data:?}") };
    sum
}

fn label(pair: KeyValue) -> Label {
    Label { key: pair.key.into(), value: Some(pair.value.into()), ..Label::default() }
}

#[test]
fn a_request_is_recorded_with_the_conventional_labels_and_buckets() {
    let route = "/sleepy";
    let find = export("", |metrics| {
        let duration = Duration::from_millis(20);
        let bare =
            Measured { method: "GET", scheme: "http", route: None, status: None, error: None, duration };
        metrics.request(&bare);
        metrics.request(&Measured { route: Some(route), status: Some(503), ..bare });
    });
    let Data::Histogram(mut histogram) = find("http.server.request.duration") else { panic!("no histogram") };
    histogram.data_points.sort_by_key(|point| point.attributes.len());
    let [bare, failed] = &histogram.data_points[..] else { panic!("{histogram:?}") };
    assert_eq!((bare.attributes.len(), bare.sum), (2, Some(0.02)));
    assert_eq!(bare.explicit_bounds, BUCKETS);
    for expected in [
        KeyValue::new("http.request.method", "GET"),
        KeyValue::new("url.scheme", "http"),
        KeyValue::new("http.route", "/sleepy"),
        KeyValue::new("http.response.status_code", 503),
        KeyValue::new("error.type", "503"),
    ] {
        assert!(failed.attributes.contains(&label(expected)), "{failed:?}");
    }
}

#[test]
fn calls_on_any_thread_add_up_in_one_series() {
    let find = export("", |metrics| {
        let call = MeasuredCall {
            method: "shop.Cart/Add",
            status: Some("OK"),
            error: None,
            duration: Duration::ZERO,
        };
        metrics.call(&call);
        metrics.call(&call);
        std::thread::scope(|scope| drop(scope.spawn(|| metrics.call(&call))));
    });
    let Data::Histogram(histogram) = find("rpc.server.call.duration") else { panic!("no histogram") };
    let [point] = &histogram.data_points[..] else { panic!("{histogram:?}") };
    assert_eq!(point.count, 3);
    assert!(point.attributes.contains(&label(KeyValue::new("rpc.response.status_code", "OK"))));
}

#[test]
fn counters_arrive_with_the_flush() {
    let find = export("", |metrics| {
        metrics.timeout(Some("/sleepy"));
        metrics.worker_exit("stuck");
    });
    for (name, value, pair) in [
        ("lastwords.timeouts", 1, Some(KeyValue::new("http.route", "/sleepy"))),
        ("lastwords.worker.exits", 1, Some(KeyValue::new("reason", "stuck"))),
    ] {
        let point = &sum(find(name)).data_points[0];
        assert_eq!(point.value, Some(Value::AsInt(value)), "{name}");
        assert_eq!(point.attributes, pair.map(label).as_slice(), "{name}");
    }
}

#[test]
fn the_temporality_preference_is_honoured() {
    let find = export("Delta", |metrics| metrics.timeout(None));
    assert_eq!(sum(find("lastwords.timeouts")).aggregation_temporality(), AggregationTemporality::Delta);
}
