//! Log records over OTLP: our own, and the application's `tracing` events.

mod queue;
#[cfg(test)]
mod tests;

use std::{
    fmt, future,
    sync::{Arc, OnceLock},
    task::Poll,
    time::{Duration, Instant},
};

use opentelemetry::{
    InstrumentationScope,
    logs::{AnyValue, LogRecord, Severity},
};
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    logs::{LogProcessor, SdkLogRecord, SdkLogger, SdkLoggerProvider},
};
use tokio::{runtime::Handle, sync::mpsc::UnboundedReceiver};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::{Layer, layer, registry::LookupSpan};

use self::queue::{Entry, Queue};
use super::{
    conventions,
    env::{Batching, Vars},
    export::{Backlog, Destination, Sender, runtime},
    otlp::{Endpoint, Outcome, Payload, Signal},
};
use crate::{
    Error,
    util::{log, sync::Mutex},
};

/// The queue of log records and its exporter. Clones are the same.
#[derive(Clone)]
pub(crate) struct Logs(Arc<Inner>);

struct Inner {
    sender: Arc<Sender<Queue>>,
    exporter: Arc<Exporter>,
    runtime: Handle,
    /// Lastwords' own records, on their way to the queue.
    own: OnceLock<Mutex<UnboundedReceiver<log::Record>>>,
}

struct Exporter {
    endpoint: Endpoint,
    resource: Resource,
}

impl Logs {
    /// `None` if logs are not to be exported.
    pub(crate) fn from_vars(resource: &Resource, vars: &Vars) -> Result<Option<Self>, Error> {
        let Some(endpoint) = Endpoint::from_vars(Signal::Logs, vars)? else { return Ok(None) };
        let batching = Batching::from_vars(vars, "OTEL_BLRP", Duration::from_secs(1));
        let exporter = Arc::new(Exporter { endpoint, resource: resource.clone() });
        let sender =
            Sender::start(Queue::new(batching.max_queue.unwrap_or(2048)), batching, exporter.clone())?;
        Ok(Some(Self(Arc::new(Inner { sender, exporter, runtime: runtime()?, own: OnceLock::new() }))))
    }

    /// Exports what lastwords itself logs from now on.
    pub(crate) fn export_own_records(&self) {
        let logs = self.clone();
        self.0.own.get_or_init(|| Mutex::new(log::subscribe()));
        self.0.runtime.spawn(future::poll_fn(move |context| {
            let Some(mut own) = logs.0.own.get().map(Mutex::lock) else { return Poll::Ready(()) };
            // Queued under the lock, so that a flush finds each record in one place or the other.
            while let Some(record) = std::task::ready!(own.poll_recv(context)) {
                logs.push_own(record);
            }
            Poll::Ready(())
        }));
    }

    fn push_own(&self, own: log::Record) {
        let mut record = queue::blank_record();
        record.set_timestamp(own.at);
        record.set_observed_timestamp(own.at);
        record.set_severity_text(own.level.as_str());
        record.set_severity_number(match own.level {
            Level::ERROR => Severity::Error,
            Level::WARN => Severity::Warn,
            _ => Severity::Info,
        });
        record.set_body(own.text.into());
        if let Some((trace_id, span_id)) = own.span {
            record.set_trace_context(trace_id.into(), span_id.into(), None);
        }
        record.add_attributes(own.fields.into_iter().filter_map(|(name, value)| {
            let value: AnyValue = match value? {
                log::Value::Text(text) => text.into(),
                log::Value::Integer(number) => number.into(),
                log::Value::Float(number) => number.into(),
                log::Value::Flag(flag) => flag.into(),
            };
            Some((name, value))
        }));
        let entry = Entry::new(record, conventions::scope());
        self.0.sender.push(false, |queue| queue.push_own(entry));
    }

    /// A layer that queues the application's events. It has no level filter of its own.
    pub(crate) fn layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let provider = SdkLoggerProvider::builder().with_log_processor(self.clone()).build();
        ApplicationEvents(OpenTelemetryTracingBridge::new(&provider))
    }

    /// Starts to send what is queued. The result waits for that, until `deadline` at most.
    pub(crate) fn begin_flush(&self, deadline: Instant) -> impl FnOnce() {
        if let Some(mut own) = self.0.own.get().map(Mutex::lock) {
            while let Ok(record) = own.try_recv() {
                self.push_own(record);
            }
        }
        let Inner { sender, exporter, .. } = &*self.0;
        exporter.endpoint.begin_flush(deadline);
        let flush = sender.begin_flush();
        move || {
            flush.wait(deadline, |_| !exporter.endpoint.has_answered());
            let undelivered = sender.with_queue(|queue| queue.len() as u64 + queue.lost());
            if undelivered > 0 && exporter.endpoint.has_answered() {
                log::warn(format!("{undelivered} log records have not been delivered"));
            }
        }
    }
}

impl LogProcessor for Logs {
    fn emit(&self, record: &mut SdkLogRecord, scope: &InstrumentationScope) {
        let entry = Entry::new(record.clone(), scope.clone());
        self.0.sender.push(false, |queue| queue.push_application(entry));
    }

    /// The provider is private, and nothing flushes it but [`Logs::begin_flush`].
    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl Destination<Vec<Arc<Entry>>> for Exporter {
    async fn send(&self, batch: Vec<Arc<Entry>>, limit: usize) -> Outcome {
        let batch: Vec<_> = batch.into_iter().map(|entry| entry.fit(limit)).collect();
        let records: Vec<_> = batch.iter().map(|entry| entry.parts()).collect();
        self.endpoint.send(Payload::Logs(&self.resource, &records)).await
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.sender.close();
    }
}

impl fmt::Debug for Logs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Logs").field(&self.0.exporter.endpoint).finish()
    }
}

/// Passes events on to the bridge. A per-layer filter would do the same, but tax every span too.
struct ApplicationEvents(OpenTelemetryTracingBridge<SdkLoggerProvider, SdkLogger>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ApplicationEvents {
    fn on_event(&self, event: &Event<'_>, context: layer::Context<'_, S>) {
        if is_exported(event.metadata()) && !super::export::is_exporting() {
            self.0.on_event(event, context);
        }
    }
}

fn is_exported(event: &Metadata<'_>) -> bool {
    let target = event.target();
    match target.split_once("::").map_or(target, |(library, _)| library) {
        // These are exported as our own, with their trace ids.
        "lastwords" => target != "lastwords",
        // An export makes these chatter, and entering one of their spans can lift the suppression:
        // each export would then cause the next.
        "h2" | "hyper" | "hyper_util" | "hyper_rustls" | "rustls" | "tonic" | "tower" => {
            *event.level() <= Level::INFO
        }
        "opentelemetry" | "opentelemetry_sdk" | "opentelemetry-otlp" | "opentelemetry-http" => false,
        _ => true,
    }
}
