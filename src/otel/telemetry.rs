//! Setting telemetry up, and joining it to a worker.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Instant,
};

use opentelemetry::{global, propagation::TextMapPropagator};
use opentelemetry_sdk::{metrics::SdkMeterProvider, trace::SdkTracerProvider};
use tracing::Subscriber;
use tracing_subscriber::{Layer, registry::LookupSpan};

use super::{
    Processor, Tracer, conventions,
    env::{self, Vars},
    export::Flusher,
    logs::Logs,
    metrics::Metrics,
    noted,
    trace::{self, Provider, Tracing},
};
use crate::{
    Error, Worker,
    note::{METHODS, Note},
    request::{
        head::Head,
        sink::{Delivery, Peer, Sink, Trace, UNATTACHED},
        table,
    },
    util::{log, sync::Mutex},
};

/// Sets up OTLP export of traces, metrics and logs from the standard `OTEL_*` variables.
///
/// It also sets OpenTelemetry's global propagator, tracer provider and meter provider. It installs no
/// `tracing` subscriber: add [`Telemetry::layer`] to yours. It needs no runtime.
///
/// # Errors
/// If an endpoint, a header or a certificate cannot be read. The message names the variable. Any other
/// value that cannot be used is logged, and its default applies.
pub fn from_env() -> Result<Telemetry, Error> {
    let vars = Vars::from_env();
    global::set_text_map_propagator(env::propagator(&vars));
    if env::disabled(&vars) {
        return Ok(Telemetry::of(None, None, None));
    }
    let (resource, processor) = (env::resource(&vars), Processor::from_env()?);
    let (metrics, logs) =
        (Metrics::from_vars(&resource, &vars, &processor)?, Logs::from_vars(&resource, &vars)?);
    let provider = SdkTracerProvider::builder()
        .with_resource(resource)
        .with_sampler(env::sampler(&vars))
        .with_span_limits(env::span_limits(&vars))
        .with_span_processor(processor.clone())
        .build();
    Ok(Telemetry::of(Some(Tracing::from_vars(provider, processor, &vars, metrics)), logs, None))
}

/// Where a process's spans, metrics and logs go. Clones are the same.
#[derive(Clone)]
#[must_use = "give it to `Server::telemetry` or attach it to a worker, or nothing is flushed"]
pub struct Telemetry(pub(super) Arc<Inner>);

pub(super) struct Inner {
    /// `None` under `OTEL_SDK_DISABLED`.
    pub(super) tracing: Option<&'static Tracing>,
    logs: Option<Logs>,
    /// Flushes the other processors of a tracer provider of the user's own.
    other_processors: Option<Flusher>,
    /// Whether the latest request came over `https`. The table of requests has no scheme, and all of a
    /// server's requests normally share one.
    secure: Arc<AtomicBool>,
    attached: AtomicBool,
    /// The workers that have it and have not flushed. The last one's flush shuts a user's exporter down.
    workers: AtomicUsize,
}

impl Telemetry {
    /// Telemetry on a tracer provider of your own, to which `processor` has been added.
    ///
    /// OpenTelemetry's global tracer provider is set to it. Metrics go to `meters`, if given, and are
    /// flushed with the spans. Incoming context is read with `propagator`.
    ///
    /// ```no_run
    /// use lastwords::otel::{Processor, Telemetry};
    /// use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracerProvider};
    ///
    /// # fn main() -> Result<(), lastwords::BoxError> {
    /// let processor = Processor::new(opentelemetry_otlp::SpanExporter::builder().with_http().build()?)?;
    /// let provider = SdkTracerProvider::builder().with_span_processor(processor.clone()).build();
    /// let telemetry = Telemetry::new(provider, processor, TraceContextPropagator::new(), None)?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// If `processor` has not been added to a provider.
    pub fn new(
        provider: SdkTracerProvider,
        processor: Processor,
        propagator: impl TextMapPropagator + Send + Sync + 'static,
        meters: Option<SdkMeterProvider>,
    ) -> Result<Self, Error> {
        if !processor.has_provider() {
            return Err(Error::Setup(
                "the processor is in no tracer provider; pass a clone of it to with_span_processor"
                    .to_owned(),
            ));
        }
        let tracing = Tracing::new(provider, processor, propagator, meters.map(Metrics::new));
        let others = Flusher::start(|| Processor::sitting_out(|| tracing.provider.force_flush()));
        Ok(Self::of(Some(tracing), None, Some(others)))
    }

    fn of(tracing: Option<&'static Tracing>, logs: Option<Logs>, other_processors: Option<Flusher>) -> Self {
        log::start();
        if let Some(tracing) = &tracing {
            global::set_tracer_provider(Provider(tracing.provider.clone(), tracing.processor.clone()));
            // Relaxed here and for the fields of `Inner`: they guard no other memory.
            UNATTACHED.fetch_add(1, Ordering::Relaxed);
        }
        Self(Arc::new(Inner {
            attached: AtomicBool::new(tracing.is_none()),
            workers: AtomicUsize::new(0),
            secure: Arc::default(),
            tracing,
            logs,
            other_processors,
        }))
    }

    /// A `tracing` layer that exports the application's events as OpenTelemetry logs. Give it a filter.
    /// Lastwords' own records, notes included, are exported without it.
    pub fn log_layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        self.0.logs.as_ref().map(Logs::layer)
    }

    /// A tracer whose spans can be exported while they are open. `None` under `OTEL_SDK_DISABLED`.
    #[must_use]
    pub fn tracer(&self) -> Option<Tracer> {
        self.0.tracing.map(|tracing| tracing.tracer.clone())
    }

    /// Makes the worker's requests traced, and its last exit hook the flush.
    pub fn attach(&self, worker: &Worker) {
        self.start();
        if self.0.tracing.is_some() && !worker.group().set_sink(self.0.clone()) {
            log::warn("this worker has telemetry already, and keeps it".to_owned());
        } else {
            self.0.workers.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// What is done once in a process that uses this telemetry, be it a worker or a supervisor.
    fn start(&self) {
        let Some(tracing) =
            self.0.tracing.as_ref().filter(|_| !self.0.attached.swap(true, Ordering::Relaxed))
        else {
            return;
        };
        UNATTACHED.fetch_sub(1, Ordering::Relaxed);
        tracing.processor.use_recorder();
        if let Some(logs) = &self.0.logs {
            logs.export_own_records();
        }
        if let Some(metrics) = &tracing.metrics {
            metrics.observe_lost(tracing.processor.clone());
            // A method that has been seen goes on being reported, as zero.
            let active = Mutex::new(BTreeMap::new());
            let secure = self.0.secure.clone();
            metrics.observe_active(move || {
                let scheme = if secure.load(Ordering::Relaxed) { "https" } else { "http" };
                let mut active = active.lock();
                for count in active.values_mut() {
                    *count = 0;
                }
                for method in table::survey(|_, entry| {
                    entry
                        .record()
                        .filter(|_| entry.is_open_request() && entry.trace().is_some())
                        .map(|record| record.method())
                }) {
                    *active.entry((METHODS[method], scheme)).or_insert(0) += 1;
                }
                active.clone().into_iter().collect()
            });
        }
    }

    #[cfg(feature = "supervisor")]
    pub(crate) fn sink(&self) -> Option<Arc<dyn Sink>> {
        self.start();
        self.0.tracing.is_some().then(|| self.0.clone() as _)
    }
}

impl Inner {
    fn tracing(&self) -> &'static Tracing {
        self.tracing.expect("disabled telemetry is given to nobody as a sink")
    }
}

impl Sink for Inner {
    fn start(&self, head: &Head<'_>, peer: Option<&Peer>) -> Arc<dyn Trace> {
        let secure = conventions::scheme(head, peer) == "https";
        // Written only on a change, so that threads do not fight over the cache line.
        if !head.is_job() && self.secure.load(Ordering::Relaxed) != secure {
            self.secure.store(secure, Ordering::Relaxed);
        }
        trace::start(self.tracing(), head, peer)
    }

    fn note(&self, note: &Note) {
        let processor = &self.tracing().processor;
        processor.push_note(processor.resource(), &noted::server_span(note, None));
    }

    fn count_exit(&self, reason: &'static str) {
        if let Some(metrics) = &self.tracing().metrics {
            metrics.worker_exit(reason);
        }
    }

    #[cfg_attr(not(unix), allow(dead_code, reason = "there is no recorder to inherit"))]
    fn inherit(&self, recovered: &mut crate::recorder::recovery::Recovered) {
        super::recovery::export(recovered, &self.tracing().processor);
    }

    /// The three signals go out side by side, so that none takes another's time.
    fn flush(&self, deadline: Instant, handover: bool) -> Delivery {
        let Tracing { processor, metrics, .. } = self.tracing();
        // The supervisor counts no workers, and its one flush is its last.
        let last = self.workers.fetch_sub(1, Ordering::Relaxed) <= 1;
        let others = self.other_processors.as_ref().map(Flusher::begin);
        let wait_for_metrics = metrics.as_ref().map(|metrics| metrics.begin_flush(deadline));
        let wait_for_logs = self.logs.as_ref().map(|logs| logs.begin_flush(deadline));
        let delivery = processor.flush(deadline, handover, last);
        if let Some(wait) = wait_for_metrics {
            wait();
        }
        if let Some(wait) = wait_for_logs {
            wait();
        }
        if let Some(others) = others {
            let _ = others.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        delivery
    }
}

impl fmt::Debug for Telemetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Telemetry").field("enabled", &self.0.tracing.is_some()).finish_non_exhaustive()
    }
}
