//! Setting telemetry up, and joining it to a worker.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use opentelemetry::{global, propagation::TextMapPropagator};
use opentelemetry_sdk::{metrics::SdkMeterProvider, trace::SdkTracerProvider};
use tracing::Subscriber;
use tracing_subscriber::{Layer, registry::LookupSpan};

use super::{
    Processor, Tracer, env,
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
    util::{
        log,
        sync::{Detached, Mutex},
    },
};

/// Sets up OTLP export of traces, metrics and logs from the standard `OTEL_*` variables.
///
/// It also sets OpenTelemetry's global propagator, tracer provider and meter provider. It installs no
/// `tracing` subscriber: add [`Telemetry::layer`] to yours. It needs no runtime.
///
/// # Errors
/// If a variable cannot be used. The message names it.
pub fn from_env() -> Result<Telemetry, Error> {
    global::set_text_map_propagator(env::propagator()?);
    if env::disabled()? {
        return Ok(Telemetry::of(None, None));
    }
    let (resource, processor) = (env::resource(), Processor::from_env()?);
    let (metrics, logs) = (Metrics::from_env(&resource)?, Logs::from_env(&resource)?);
    let provider =
        SdkTracerProvider::builder().with_resource(resource).with_span_processor(processor.clone()).build();
    let tracing = Tracing::new(provider, processor, env::propagator()?, metrics);
    tracing.metrics.iter().for_each(|metrics| global::set_meter_provider(metrics.provider().clone()));
    Ok(Telemetry::of(Some(tracing), logs))
}

/// Where a process's spans, metrics and logs go. Clones are the same.
#[derive(Clone)]
#[must_use = "give it to `Server::telemetry` or attach it to a worker, or nothing is flushed"]
pub struct Telemetry(pub(super) Arc<Inner>);

pub(super) struct Inner {
    /// `None` under `OTEL_SDK_DISABLED`.
    pub(super) tracing: Option<&'static Tracing>,
    logs: Option<Logs>,
    attached: AtomicBool,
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
        Ok(Self::of(Some(Tracing::new(provider, processor, propagator, meters.map(Metrics::new))), None))
    }

    fn of(tracing: Option<&'static Tracing>, logs: Option<Logs>) -> Self {
        if let Some(tracing) = &tracing {
            global::set_tracer_provider(Provider(tracing.provider.clone(), tracing.processor.clone()));
            // Relaxed here and for `attached`: they guard no other memory.
            UNATTACHED.fetch_add(1, Ordering::Relaxed);
        }
        Self(Arc::new(Inner { attached: AtomicBool::new(tracing.is_none()), tracing, logs }))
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
        if let Some(logs) = self.0.logs.clone() {
            log::set_mirror(Arc::new(move |level, text, ids| {
                logs.emit(level, text, ids.map(|ids| (ids.trace.into(), ids.span.into())));
            }));
        }
        if let Some(metrics) = &tracing.metrics {
            let processor = tracing.processor.clone();
            metrics.observe_lost(move || processor.lost());
            // A method that has been seen goes on being reported, as zero.
            let active = Mutex::new(BTreeMap::new());
            metrics.observe_active(move || {
                let mut active = active.lock();
                active.values_mut().for_each(|count| *count = 0);
                for method in table::survey(|_, entry| {
                    (entry.is_open() && entry.trace.is_some()).then(|| entry.card.method())
                }) {
                    *active.entry(METHODS[method]).or_insert(0) += 1;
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
        trace::start(self.tracing(), head, peer)
    }

    fn note(&self, note: &Note) {
        self.tracing().processor.push_note(&noted::server_span(note, None));
    }

    fn count_exit(&self, reason: &'static str) {
        self.tracing().metrics.iter().for_each(|metrics| metrics.worker_exit(reason));
    }

    #[cfg(feature = "supervisor")]
    fn inherit(&self, remains: &mut crate::recorder::recovery::Recovered) {
        super::recovery::speak_for(remains, &self.tracing().processor);
    }

    /// The three signals go out side by side, so that none takes another's time.
    fn flush(&self, deadline: Instant, heir: bool) -> Delivery {
        let Tracing { provider, processor, metrics, .. } = self.tracing();
        let (provider, metrics, logs) = (provider.clone(), metrics.clone(), self.logs.clone());
        let others = [
            // For the provider's other processors; ours does nothing on such a thread.
            Detached::start("flush", move || Processor::sitting_out(|| drop(provider.force_flush()))),
            Detached::start("flush", move || metrics.iter().for_each(Metrics::flush)),
            Detached::start("flush", move || logs.iter().for_each(Logs::flush)),
        ];
        let delivery = processor.flush(deadline, heir);
        others.iter().for_each(|work| drop(work.wait(deadline)));
        delivery
    }
}

impl fmt::Debug for Telemetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Telemetry").field("enabled", &self.0.tracing.is_some()).finish_non_exhaustive()
    }
}
