//! Where batches of spans go: an OTLP endpoint, or an exporter of the application's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use opentelemetry_sdk::{error::OTelSdkResult, trace::SpanExporter};
use tokio::{runtime::Handle, sync::OwnedMutexGuard};

use super::{Destination, queue::Batch, runtime, truncate};
use crate::{
    BoxError, Error,
    otel::{
        codec,
        otlp::{Endpoint, Outcome, Payload},
    },
    recorder::spans,
    util::log,
};

/// An exporter does not say whether a failure is for good, so a batch gets this many tries.
const EXPORTER_TRIES: u32 = 60;

pub(super) enum Spans {
    Otlp(Endpoint),
    Exporter(Exporter),
}

pub(super) struct Exporter {
    /// A call that blocks for ever keeps the lock, and so holds only one thread.
    exporter: Arc<tokio::sync::Mutex<Box<dyn AnyExporter>>>,
    timeout: Duration,
    runtime: Handle,
    // Relaxed for both: they guard no other memory.
    failures: AtomicU32,
    answered: AtomicBool,
}

/// `SpanExporter`, which cannot be boxed itself. Every method may block.
trait AnyExporter: Send {
    fn export(&mut self, request: &[u8], timeout: Duration) -> Result<(), BoxError>;
    fn force_flush(&self) -> OTelSdkResult;
    fn shut_down(&self, timeout: Duration) -> OTelSdkResult;
}

impl<E: SpanExporter> AnyExporter for E {
    fn export(&mut self, request: &[u8], timeout: Duration) -> Result<(), BoxError> {
        let (resource, spans) = codec::decode_request(request).ok_or("a batch could not be decoded")?;
        self.set_resource(&resource);
        // Not the runtime's `block_on`, inside which a blocking HTTP client panics.
        let export = tokio::time::timeout(timeout, SpanExporter::export(self, spans));
        Ok(futures_executor::block_on(export).map_err(|_| format!("no answer within {timeout:?}"))??)
    }

    fn force_flush(&self) -> OTelSdkResult {
        SpanExporter::force_flush(self)
    }

    fn shut_down(&self, timeout: Duration) -> OTelSdkResult {
        self.shutdown_with_timeout(timeout)
    }
}

impl Exporter {
    pub(super) fn new(exporter: impl SpanExporter + 'static, timeout: Duration) -> Result<Self, Error> {
        Ok(Self {
            exporter: Arc::new(tokio::sync::Mutex::new(Box::new(exporter))),
            timeout,
            runtime: runtime()?,
            failures: AtomicU32::new(0),
            answered: AtomicBool::new(false),
        })
    }

    /// On a blocking thread both kinds of client work: one that blocks, and one that needs a runtime.
    async fn export(&self, request: Bytes, has_notes: bool) -> Outcome {
        let (mut exporter, timeout) = (self.exporter.clone().lock_owned().await, self.timeout);
        let exported = tokio::task::spawn_blocking(move || {
            exporter.export(&request, timeout)?;
            // A note must not stay in the exporter's buffer, where a worker's death would lose it.
            if has_notes && let Err(error) = exporter.force_flush() {
                log::warn(format!("the span exporter could not be flushed: {error}"));
            }
            Ok::<_, BoxError>(())
        });
        let Err(error) = exported.await.unwrap_or_else(|panic| Err(panic.into())) else {
            self.failures.store(0, Ordering::Relaxed);
            self.answered.store(true, Ordering::Relaxed);
            return Outcome::ACCEPTED;
        };
        let tries = self.failures.fetch_add(1, Ordering::Relaxed) + 1;
        if tries.is_multiple_of(EXPORTER_TRIES) {
            Outcome::Refused { why: error.to_string() }
        } else {
            Outcome::unanswered(error.to_string())
        }
    }

    /// Flushes what the exporter has buffered, and shuts it down if asked to. Waits until `deadline` at most.
    pub(super) fn flush(&self, deadline: Instant, shut_down: bool) {
        let left = move || deadline.saturating_duration_since(Instant::now());
        let flush = move |exporter: OwnedMutexGuard<Box<dyn AnyExporter>>| {
            let flushed = exporter.force_flush();
            if shut_down { flushed.and(exporter.shut_down(left())) } else { flushed }
        };
        let (exporter, (done, result)) = (self.exporter.clone(), mpsc::channel());
        self.runtime.spawn(async move {
            let exporter = exporter.lock_owned().await;
            tokio::task::spawn_blocking(move || done.send(flush(exporter)));
        });
        match result.recv_timeout(left()) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => log::warn(format!("the span exporter could not be flushed: {error}")),
            Err(_) => {
                log::warn("the span exporter did not finish its flush, so spans may be lost".to_owned())
            }
        }
    }
}

impl Spans {
    /// Whether anything has ever taken or refused a batch.
    pub(super) fn has_answered(&self) -> bool {
        match self {
            Self::Otlp(endpoint) => endpoint.has_answered(),
            Self::Exporter(exporter) => exporter.answered.load(Ordering::Relaxed),
        }
    }
}

impl Destination<Batch> for Spans {
    async fn send(&self, batch: Batch, limit: usize) -> Outcome {
        let records = truncate::records(&batch.records, limit);
        let records = spans::records(&records).map(|record| (record.scope, record.span));
        let request = codec::encode_request(&batch.resource, records);
        match self {
            Self::Otlp(endpoint) => endpoint.send(Payload::Spans(&request)).await,
            Self::Exporter(exporter) => exporter.export(request, batch.has_notes).await,
        }
    }
}
