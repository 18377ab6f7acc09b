//! The metrics of requests and workers.

#[cfg(test)]
mod tests;

use std::{sync::LazyLock, time::Duration};

use http::StatusCode;
use opentelemetry::{
    KeyValue,
    metrics::{Counter, Histogram, Meter, MeterProvider},
};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    metrics::{
        PeriodicReader, SdkMeterProvider, Temporality, data::ResourceMetrics, exporter::PushMetricExporter,
    },
};
use opentelemetry_semantic_conventions::{
    attribute::{ERROR_TYPE, HTTP_REQUEST_METHOD, HTTP_RESPONSE_STATUS_CODE, HTTP_ROUTE, URL_SCHEME},
    metric::{HTTP_SERVER_ACTIVE_REQUESTS, HTTP_SERVER_REQUEST_DURATION},
};

use super::{
    conventions,
    env::{Var, Vars},
    otlp::{BlockingSender, Endpoint, Signal},
};
use crate::Error;

/// In seconds, as the HTTP semantic conventions advise.
const BUCKETS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];

/// A finished request. Every label must come from a bounded set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measured {
    /// A known method, or `_OTHER`.
    pub(crate) method: &'static str,
    pub(crate) scheme: &'static str,
    pub(crate) route: Option<&'static str>,
    pub(crate) status: Option<u16>,
    /// If `None`, a 5xx status stands in, as the conventions say.
    pub(crate) error: Option<&'static str>,
    pub(crate) duration: Duration,
}

/// A finished gRPC call. Every label must come from a bounded set.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code)]
pub(crate) struct MeasuredCall {
    /// `package.Service/Method`, or `_OTHER`.
    pub(crate) method: &'static str,
    /// The name of the status, such as `OK` or `DEADLINE_EXCEEDED`.
    pub(crate) status: Option<&'static str>,
    pub(crate) error: Option<&'static str>,
    pub(crate) duration: Duration,
}

/// The instruments, and the provider that exports them.
#[derive(Clone, Debug)]
pub(crate) struct Metrics {
    provider: SdkMeterProvider,
    meter: Meter,
    duration: Histogram<f64>,
    call_duration: Histogram<f64>,
    timeouts: Counter<u64>,
    worker_exits: Counter<u64>,
}

impl Metrics {
    /// `None` if metrics are not to be exported.
    pub(crate) fn from_env(resource: &Resource) -> Result<Option<Self>, Error> {
        Self::from_vars(resource, &Vars::from_env())
    }

    fn from_vars(resource: &Resource, vars: &Vars) -> Result<Option<Self>, Error> {
        let Some(endpoint) = Endpoint::from_vars(Signal::Metrics, vars)? else { return Ok(None) };
        let interval = vars.read("OTEL_METRIC_EXPORT_INTERVAL", Var::interval)?;
        let timeout = vars.read("OTEL_METRIC_EXPORT_TIMEOUT", Var::timeout)?;
        let temporality = vars.read("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", |var| {
            var.choice(&[
                ("cumulative", Temporality::Cumulative),
                ("delta", Temporality::Delta),
                ("lowmemory", Temporality::LowMemory),
            ])
        })?;
        let exporter = Exporter {
            sender: BlockingSender::new(endpoint, timeout.unwrap_or(Duration::from_secs(30)))?,
            temporality: temporality.unwrap_or_default(),
        };
        let reader = PeriodicReader::builder(exporter)
            .with_interval(interval.unwrap_or(Duration::from_secs(60)))
            .build();
        Ok(Some(Self::new(
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(reader).build(),
        )))
    }

    /// Records to a provider of the user's own.
    pub(crate) fn new(provider: SdkMeterProvider) -> Self {
        let meter = provider.meter_with_scope(conventions::scope());
        Self {
            duration: meter
                .f64_histogram(HTTP_SERVER_REQUEST_DURATION)
                .with_description("Duration of HTTP server requests.")
                .with_unit("s")
                .with_boundaries(BUCKETS.into())
                .build(),
            call_duration: meter
                .f64_histogram("rpc.server.call.duration")
                .with_description("Duration of incoming remote procedure calls.")
                .with_unit("s")
                .with_boundaries(BUCKETS.into())
                .build(),
            timeouts: meter
                .u64_counter("lastwords.timeouts")
                .with_description("Requests that ran out of time.")
                .with_unit("{request}")
                .build(),
            worker_exits: meter
                .u64_counter("lastwords.worker.exits")
                .with_description("Workers that have exited, by reason.")
                .with_unit("{exit}")
                .build(),
            meter,
            provider,
        }
    }

    pub(crate) fn provider(&self) -> &SdkMeterProvider {
        &self.provider
    }

    /// Allocates only for a combination of labels not seen before.
    pub(crate) fn request(&self, request: &Measured) {
        let unused = || KeyValue::new("", false);
        let mut labels = [
            KeyValue::new(HTTP_REQUEST_METHOD, request.method),
            KeyValue::new(URL_SCHEME, request.scheme),
            unused(),
            unused(),
            unused(),
        ];
        let mut len = 2;
        let mut add = |label| {
            labels[len] = label;
            len += 1;
        };
        if let Some(route) = request.route {
            add(KeyValue::new(HTTP_ROUTE, route));
        }
        if let Some(status) = request.status {
            add(KeyValue::new(HTTP_RESPONSE_STATUS_CODE, i64::from(status)));
        }
        if let Some(error) = request.error.or_else(|| server_error(request.status?)) {
            add(KeyValue::new(ERROR_TYPE, error));
        }
        self.duration.record(request.duration.as_secs_f64(), &labels[..len]);
    }

    /// For a gRPC call, in place of [`request`](Self::request).
    #[allow(dead_code)]
    pub(crate) fn call(&self, call: &MeasuredCall) {
        let mut labels =
            vec![KeyValue::new("rpc.system.name", "grpc"), KeyValue::new("rpc.method", call.method)];
        labels.extend(call.status.map(|status| KeyValue::new("rpc.response.status_code", status)));
        labels.extend(call.error.map(|error| KeyValue::new(ERROR_TYPE, error)));
        self.call_duration.record(call.duration.as_secs_f64(), &labels);
    }

    pub(crate) fn timeout(&self, route: Option<&'static str>) {
        self.timeouts.add(1, route.map(|route| KeyValue::new(HTTP_ROUTE, route)).as_slice());
    }

    pub(crate) fn worker_exit(&self, reason: &'static str) {
        self.worker_exits.add(1, &[KeyValue::new("reason", reason)]);
    }

    /// Reports the requests in flight by method, asking `count` at each export: requests pay nothing.
    pub(crate) fn observe_active(
        &self,
        count: impl Fn() -> Vec<(&'static str, i64)> + Send + Sync + 'static,
    ) {
        self.meter
            .i64_observable_up_down_counter(HTTP_SERVER_ACTIVE_REQUESTS)
            .with_description("Number of active HTTP server requests.")
            .with_unit("{request}")
            .with_callback(move |observer| {
                for (method, active) in count() {
                    observer.observe(active, &[KeyValue::new(HTTP_REQUEST_METHOD, method)]);
                }
            })
            .build();
    }

    /// Reports the spans given up so far, asking `total` at each export.
    pub(crate) fn observe_lost(&self, total: impl Fn() -> u64 + Send + Sync + 'static) {
        self.meter
            .u64_observable_counter("lastwords.spans.lost")
            .with_description("Spans that were given up without being delivered.")
            .with_unit("{span}")
            .with_callback(move |observer| observer.observe(total(), &[]))
            .build();
    }

    /// Exports now, and blocks until that has ended.
    pub(crate) fn flush(&self) {
        // The exporter has logged any failure, with a reason that this result lacks.
        let _ = self.provider.force_flush();
    }
}

/// The digits of a 5xx status, without allocating.
fn server_error(status: u16) -> Option<&'static str> {
    static CODES: LazyLock<Vec<StatusCode>> =
        LazyLock::new(|| (500..600).flat_map(StatusCode::from_u16).collect());
    let index = status.checked_sub(500)?;
    CODES.get(usize::from(index)).map(StatusCode::as_str)
}

struct Exporter {
    sender: BlockingSender,
    temporality: Temporality,
}

impl PushMetricExporter for Exporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        // Blocking is fine: the reader polls this on a thread of its own.
        self.sender.send(&ExportMetricsServiceRequest::from(metrics));
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.temporality
    }
}
