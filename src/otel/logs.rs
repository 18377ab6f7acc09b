//! Log records over OTLP: our own, and the application's `tracing` events.

#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use opentelemetry::{
    Context, SpanId, TraceId,
    logs::{LogRecord, Logger, LoggerProvider, Severity},
};
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_proto::{
    tonic::collector::logs::v1::ExportLogsServiceRequest,
    transform::{common::tonic::ResourceAttributesWithSchema, logs::tonic::group_logs_by_resource_and_scope},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    logs::{BatchConfigBuilder, BatchLogProcessor, LogBatch, LogExporter, SdkLogger, SdkLoggerProvider},
};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::{Layer, layer, registry::LookupSpan};

use super::{
    env::{Batching, Vars},
    otlp::{BlockingSender, Endpoint, Signal},
};
use crate::Error;

/// The queue of log records and its exporter.
#[derive(Clone, Debug)]
pub(crate) struct Logs {
    provider: SdkLoggerProvider,
    logger: SdkLogger,
}

impl Logs {
    /// `None` if logs are not to be exported.
    pub(crate) fn from_env(resource: &Resource) -> Result<Option<Self>, Error> {
        Self::from_vars(resource, &Vars::from_env())
    }

    fn from_vars(resource: &Resource, vars: &Vars) -> Result<Option<Self>, Error> {
        let Some(endpoint) = Endpoint::from_vars(Signal::Logs, vars)? else { return Ok(None) };
        let batching = Batching::from_vars(vars, "OTEL_BLRP", Duration::from_secs(1))?;
        let config = BatchConfigBuilder::default()
            .with_scheduled_delay(batching.delay)
            .with_max_queue_size(batching.max_queue.unwrap_or(2048))
            .with_max_export_batch_size(batching.max_batch)
            .build();
        let sender = BlockingSender::new(endpoint, batching.export_timeout)?;
        let processor = BatchLogProcessor::builder(Exporter { sender, resource: resource.into() });
        let provider = SdkLoggerProvider::builder()
            .with_resource(resource.clone())
            .with_log_processor(processor.with_batch_config(config).build())
            .build();
        let scope = super::conventions::scope();
        Ok(Some(Self { logger: provider.logger_with_scope(scope), provider }))
    }

    /// Queues a record of our own, without blocking.
    pub(crate) fn emit(&self, level: Level, text: &str, ids: Option<(TraceId, SpanId)>) {
        let mut record = self.logger.create_log_record();
        record.set_timestamp(SystemTime::now());
        record.set_severity_text(level.as_str());
        record.set_severity_number(match level {
            Level::ERROR => Severity::Error,
            Level::WARN => Severity::Warn,
            Level::INFO => Severity::Info,
            Level::DEBUG => Severity::Debug,
            Level::TRACE => Severity::Trace,
        });
        record.set_body(text.to_owned().into());
        if let Some((trace_id, span_id)) = ids {
            record.set_trace_context(trace_id, span_id, None);
        }
        // The calling thread's context may suppress telemetry, or hold an unrelated span.
        let _detached = Context::new().attach();
        self.logger.emit(record);
    }

    /// A layer that queues the application's events. It has no level filter of its own.
    pub(crate) fn layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        ApplicationEvents(OpenTelemetryTracingBridge::new(&self.provider))
    }

    /// Exports what is queued, and blocks until that has ended or the SDK's five seconds are up.
    pub(crate) fn flush(&self) {
        // The exporter has logged any failure, with a reason that this result lacks.
        let _ = self.provider.force_flush();
    }
}

/// Passes events on to the bridge. A per-layer filter would do the same, but tax every span too.
struct ApplicationEvents(OpenTelemetryTracingBridge<SdkLoggerProvider, SdkLogger>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ApplicationEvents {
    fn on_event(&self, event: &Event<'_>, context: layer::Context<'_, S>) {
        if is_exported(event.metadata()) {
            self.0.on_event(event, context);
        }
    }
}

fn is_exported(event: &Metadata<'_>) -> bool {
    let target = event.target();
    match target.split_once("::").map_or(target, |(library, _)| library) {
        // `Logs::emit` has sent these, with their trace ids.
        "lastwords" => target != "lastwords",
        // An export makes these chatter, and entering one of their spans can lift the suppression:
        // each export would then cause the next.
        "h2" | "hyper" | "hyper_util" | "hyper_rustls" | "rustls" => *event.level() <= Level::INFO,
        "opentelemetry" | "opentelemetry_sdk" | "opentelemetry-otlp" | "opentelemetry-http" => false,
        _ => true,
    }
}

#[derive(Debug)]
struct Exporter {
    sender: BlockingSender,
    resource: ResourceAttributesWithSchema,
}

impl LogExporter for Exporter {
    async fn export(&self, batch: LogBatch<'_>) -> OTelSdkResult {
        let resource_logs = group_logs_by_resource_and_scope(&batch, &self.resource);
        // Blocking is fine: the processor polls this on a thread of its own.
        self.sender.send(&ExportLogsServiceRequest { resource_logs });
        Ok(())
    }
}
