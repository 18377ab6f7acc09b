//! The metrics of requests and workers.

mod exporter;
mod pipeline;
#[cfg(test)]
mod tests;

use std::{
    cell::RefCell,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use http::StatusCode;
use opentelemetry::{
    KeyValue, global,
    metrics::{BoundHistogram, Counter, Histogram, Meter, MeterProvider},
};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider};
use opentelemetry_semantic_conventions::{
    attribute::{
        ERROR_TYPE, HTTP_REQUEST_METHOD, HTTP_RESPONSE_STATUS_CODE, HTTP_ROUTE, RPC_METHOD,
        RPC_RESPONSE_STATUS_CODE, RPC_SYSTEM_NAME, URL_SCHEME,
    },
    metric::{HTTP_SERVER_ACTIVE_REQUESTS, HTTP_SERVER_REQUEST_DURATION, RPC_SERVER_CALL_DURATION},
};
use rustc_hash::FxHashMap;

use self::{exporter::Exporter, pipeline::Pipeline};
use super::{Processor, conventions, env::Vars};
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
pub(crate) struct MeasuredCall {
    /// `package.Service/Method`, or `_OTHER`.
    pub(crate) method: &'static str,
    /// The name of the status, such as `OK` or `DEADLINE_EXCEEDED`.
    pub(crate) status: Option<&'static str>,
    pub(crate) error: Option<&'static str>,
    pub(crate) duration: Duration,
}

/// Tells one series from another without reading its labels' text: the [`Metrics`], the address and length
/// of each label, and the status. Equal text at two addresses only makes two entries for one series.
type SeriesKey = (usize, [(usize, usize); 4], Option<u16>);

thread_local! {
    /// Each thread looks a series up in the SDK once, which costs several times as much as recording.
    static SERIES: RefCell<FxHashMap<SeriesKey, BoundHistogram<f64>>> = RefCell::default();
}

/// The instruments, and the providers that export them.
pub(crate) struct Metrics {
    id: usize,
    pipelines: Vec<Pipeline>,
    meter: Meter,
    duration: Histogram<f64>,
    call_duration: Histogram<f64>,
    timeouts: Counter<u64>,
    worker_exits: Counter<u64>,
}

impl Metrics {
    /// `None` if metrics are not to be exported. It sets OpenTelemetry's global meter provider, to one
    /// apart from ours: a callback of the application's that blocks or panics stops its whole provider.
    pub(crate) fn from_vars(
        resource: &Resource,
        vars: &Vars,
        processor: &Processor,
    ) -> Result<Option<Self>, Error> {
        let (Some(ours), Some(theirs)) =
            (Exporter::from_vars(vars, Some(processor.clone()))?, Exporter::from_vars(vars, None)?)
        else {
            return Ok(None);
        };
        let global = theirs.provider(resource);
        global::set_meter_provider(global.clone());
        let mut metrics = Self::on(ours.provider(resource), Some(ours));
        metrics.pipelines.push(Pipeline::new("the application's", global, Some(theirs)));
        Ok(Some(metrics))
    }

    /// Records to a provider of the user's own.
    pub(crate) fn new(provider: SdkMeterProvider) -> Self {
        Self::on(provider, None)
    }

    fn on(provider: SdkMeterProvider, exporter: Option<Exporter>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let meter = provider.meter_with_scope(conventions::scope());
        Self {
            duration: meter
                .f64_histogram(HTTP_SERVER_REQUEST_DURATION)
                .with_description("Duration of HTTP server requests.")
                .with_unit("s")
                .with_boundaries(BUCKETS.into())
                .build(),
            call_duration: meter
                .f64_histogram(RPC_SERVER_CALL_DURATION)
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
            // Relaxed: a plain counter.
            id: COUNT.fetch_add(1, Ordering::Relaxed),
            pipelines: vec![Pipeline::new("lastwords'", provider, exporter)],
        }
    }

    /// Allocates only for a combination of labels that this thread has not seen.
    pub(crate) fn request(&self, request: &Measured) {
        let Measured { method, scheme, route, status, error, duration } = *request;
        let key = (self.id, [Some(method), Some(scheme), route, error].map(identity), status);
        record(&self.duration, key, duration, || {
            let mut labels =
                vec![KeyValue::new(HTTP_REQUEST_METHOD, method), KeyValue::new(URL_SCHEME, scheme)];
            labels.extend(route.map(|route| KeyValue::new(HTTP_ROUTE, route)));
            labels.extend(status.map(|status| KeyValue::new(HTTP_RESPONSE_STATUS_CODE, i64::from(status))));
            labels.extend(
                error.or_else(|| server_error(status?)).map(|error| KeyValue::new(ERROR_TYPE, error)),
            );
            labels
        });
    }

    /// For a gRPC call, in place of [`request`](Self::request).
    pub(crate) fn call(&self, call: &MeasuredCall) {
        let MeasuredCall { method, status, error, duration } = *call;
        // No HTTP request lacks a scheme, so the keys of the two histograms differ.
        let key = (self.id, [Some(method), None, status, error].map(identity), None);
        record(&self.call_duration, key, duration, || {
            let mut labels = vec![KeyValue::new(RPC_SYSTEM_NAME, "grpc"), KeyValue::new(RPC_METHOD, method)];
            labels.extend(status.map(|status| KeyValue::new(RPC_RESPONSE_STATUS_CODE, status)));
            labels.extend(error.map(|error| KeyValue::new(ERROR_TYPE, error)));
            labels
        });
    }

    pub(crate) fn timeout(&self, route: Option<&'static str>) {
        self.timeouts.add(1, route.map(|route| KeyValue::new(HTTP_ROUTE, route)).as_slice());
    }

    pub(crate) fn worker_exit(&self, reason: &'static str) {
        self.worker_exits.add(1, &[KeyValue::new("reason", reason)]);
    }

    /// Reports the requests in flight by method and scheme, asking `count` at each export: requests pay nothing.
    pub(crate) fn observe_active(
        &self,
        count: impl Fn() -> Vec<((&'static str, &'static str), i64)> + Send + Sync + 'static,
    ) {
        self.meter
            .i64_observable_up_down_counter(HTTP_SERVER_ACTIVE_REQUESTS)
            .with_description("Number of active HTTP server requests.")
            .with_unit("{request}")
            .with_callback(move |observer| {
                for ((method, scheme), active) in count() {
                    observer.observe(
                        active,
                        &[KeyValue::new(HTTP_REQUEST_METHOD, method), KeyValue::new(URL_SCHEME, scheme)],
                    );
                }
            })
            .build();
    }

    /// Reports the spans given up so far, asking `processor` at each export.
    pub(crate) fn observe_lost(&self, processor: Processor) {
        // A provider of the user's own does not say when it has exported.
        let confirm = self.pipelines[0].is_users_own();
        self.meter
            .u64_observable_counter("lastwords.spans.lost")
            .with_description("Spans that were given up without being delivered.")
            .with_unit("{span}")
            .with_callback(move |observer| {
                observer.observe(processor.observe_lost(), &[]);
                if confirm {
                    processor.confirm_lost_reported();
                }
            })
            .build();
    }

    /// Starts an export. The result waits for it, until `deadline` at most.
    pub(crate) fn begin_flush(&self, deadline: Instant) -> impl FnOnce() {
        let waits: Vec<_> = self.pipelines.iter().map(|pipeline| pipeline.begin_flush(deadline)).collect();
        move || {
            for wait in waits {
                wait();
            }
        }
    }
}

fn identity(label: Option<&'static str>) -> (usize, usize) {
    label.map_or((0, 0), |label| (label.as_ptr().addr(), label.len()))
}

fn record(
    histogram: &Histogram<f64>,
    key: SeriesKey,
    duration: Duration,
    labels: impl Fn() -> Vec<KeyValue>,
) {
    let seconds = duration.as_secs_f64();
    let recorded = SERIES.try_with(|series| {
        series.borrow_mut().entry(key).or_insert_with(|| histogram.bind(&labels())).record(seconds);
    });
    // The thread is ending.
    if recorded.is_err() {
        histogram.record(seconds, &labels());
    }
}

/// The digits of a 5xx status, without allocating.
fn server_error(status: u16) -> Option<&'static str> {
    static CODES: LazyLock<Vec<StatusCode>> =
        LazyLock::new(|| (500..600).flat_map(StatusCode::from_u16).collect());
    let index = status.checked_sub(500)?;
    CODES.get(usize::from(index)).map(StatusCode::as_str)
}
