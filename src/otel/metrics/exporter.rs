//! A meter provider that exports over OTLP, and tries again while the collector is away.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    metrics::{
        PeriodicReader, SdkMeterProvider, Temporality, data::ResourceMetrics, exporter::PushMetricExporter,
    },
};
use tokio::{runtime::Handle, sync::Notify};

use crate::{
    Error,
    otel::{
        Processor,
        env::{Var, Vars},
        export::{Retries, runtime},
        otlp::{Endpoint, Outcome, Payload, Signal},
    },
    util::{log, sync::Mutex},
};

/// Clones are the same.
#[derive(Clone)]
pub(super) struct Exporter(Arc<Inner>);

struct Inner {
    endpoint: Endpoint,
    temporality: Temporality,
    interval: Duration,
    /// For one export, with its retries.
    timeout: Duration,
    runtime: Handle,
    retries: Mutex<Retries>,
    /// The deadline of the latest flush.
    flush_until: Mutex<Instant>,
    flush_begun: Notify,
    /// Is told when its count of lost spans has reached the collector.
    processor: Option<Processor>,
}

impl Exporter {
    /// `None` if metrics are not to be exported.
    pub(super) fn from_vars(vars: &Vars, processor: Option<Processor>) -> Result<Option<Self>, Error> {
        let Some(endpoint) = Endpoint::from_vars(Signal::Metrics, vars)? else { return Ok(None) };
        let temporality = vars.read(&["OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"], |var| {
            var.choice(&[
                ("cumulative", Temporality::Cumulative),
                ("delta", Temporality::Delta),
                ("lowmemory", Temporality::LowMemory),
            ])
        });
        Ok(Some(Self(Arc::new(Inner {
            endpoint,
            temporality: temporality.unwrap_or_default(),
            interval: vars
                .read(&["OTEL_METRIC_EXPORT_INTERVAL"], Var::interval)
                .unwrap_or(Duration::from_secs(60)),
            timeout: vars
                .read(&["OTEL_METRIC_EXPORT_TIMEOUT"], Var::timeout)
                .unwrap_or(Duration::from_secs(30)),
            runtime: runtime()?,
            retries: Mutex::new(Retries::new(Signal::Metrics)),
            flush_until: Mutex::new(Instant::now()),
            flush_begun: Notify::new(),
            processor,
        }))))
    }

    pub(super) fn provider(&self, resource: &Resource) -> SdkMeterProvider {
        let reader = PeriodicReader::builder(self.clone()).with_interval(self.0.interval).build();
        SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(reader).build()
    }

    /// Makes the export that is under way, and those until `deadline`, try again often.
    pub(super) fn begin_flush(&self, deadline: Instant) {
        *self.0.flush_until.lock() = deadline;
        self.0.endpoint.begin_flush(deadline);
        self.0.flush_begun.notify_one();
    }

    /// Whether an export is waiting for the collector, as opposed to a callback.
    pub(super) fn is_failing(&self) -> bool {
        self.0.retries.lock().failures() > 0
    }

    /// Whether a flush that began at `started` has failed to find a collector that may well not exist.
    pub(super) fn is_hopeless(&self, started: Instant) -> bool {
        self.0.retries.lock().failed_after(started) && !self.0.endpoint.has_answered()
    }

    async fn deliver(&self, metrics: &ResourceMetrics) {
        loop {
            let outcome = match self.0.endpoint.send(Payload::Metrics(metrics)).await {
                // The SDK's metrics cannot be taken apart.
                Outcome::TooLarge { why } => Outcome::Refused { why },
                outcome => outcome,
            };
            let warning = self.0.retries.lock().record(&outcome);
            if let Some(warning) = warning {
                log::warn(warning);
            }
            match (outcome, &self.0.processor) {
                (Outcome::Retry { .. }, _) => self.back_off().await,
                (Outcome::Accepted { .. }, Some(processor)) => return processor.confirm_lost_reported(),
                _ => return,
            }
        }
    }

    async fn back_off(&self) {
        loop {
            let flushing = *self.0.flush_until.lock() > Instant::now();
            let Some(retry_at) = self.0.retries.lock().retry_at(flushing) else { return };
            if tokio::time::timeout_at(retry_at.into(), self.0.flush_begun.notified()).await.is_err() {
                return;
            }
        }
    }
}

impl PushMetricExporter for Exporter {
    /// Logs failures itself, once for a run of them: the SDK would log every one, without its reason.
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let timeout = self.0.timeout;
        // Blocking is fine: the reader polls this on a thread of its own.
        let delivered =
            self.0.runtime.block_on(async { tokio::time::timeout(timeout, self.deliver(metrics)).await });
        // Cumulative values are in the next export again.
        if delivered.is_err() && self.0.temporality != Temporality::Cumulative {
            log::warn(format!("an interval's metrics were given up after {timeout:?}"));
        }
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.0.temporality
    }
}
