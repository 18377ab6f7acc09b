//! The one export queue, as a span processor.

mod pump;
mod queue;
mod scratch;

use std::{
    cell::Cell,
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{Span, SpanData, SpanExporter, SpanProcessor},
};
use opentelemetry_semantic_conventions::attribute::PROCESS_PID;

use self::pump::{Destination, Pump};
pub(super) use self::{pump::is_exporting, scratch::Scratch};
use super::{
    codec, env,
    otlp::{Endpoint, Signal},
};
use crate::{
    Error,
    recorder::{spans, spans::Record},
    request::sink::Delivery,
};

/// The span processor that holds lastwords' export queue.
///
/// It stands where the SDK's batch processor would, and honours `OTEL_BSP_*`. Unlike that one it keeps
/// room for notes, forgets a span only when the collector has answered, and under a supervisor keeps
/// its queue where a worker's death does not lose it. See [`Telemetry::new`](super::Telemetry::new).
#[derive(Clone)]
pub struct Processor(Arc<Inner>);

struct Inner {
    /// `None` when traces are not exported.
    pump: Option<Arc<Pump>>,
    resource: OnceLock<Arc<[u8]>>,
    value_limit: Option<usize>,
}

enum Interception {
    None,
    Wanted,
    Made(Box<SpanData>),
}

thread_local! {
    static INTERCEPTION: Cell<Interception> = const { Cell::new(Interception::None) };
    static SITTING_OUT: Cell<bool> = const { Cell::new(false) };
}

impl Processor {
    /// A processor that hands its batches to `exporter`, on a thread and a runtime of its own.
    ///
    /// # Errors
    /// If an `OTEL_BSP_*` variable cannot be used.
    pub fn new(exporter: impl SpanExporter + 'static) -> Result<Self, Error> {
        Self::to(Some(Destination::exporter(exporter)))
    }

    /// A processor that sends OTLP as the `OTEL_EXPORTER_OTLP_*` variables say.
    ///
    /// # Errors
    /// If a variable cannot be used. The message names it.
    pub fn from_env() -> Result<Self, Error> {
        Self::to(Endpoint::from_env(Signal::Traces)?.map(Destination::Otlp))
    }

    fn to(destination: Option<Destination>) -> Result<Self, Error> {
        let (batching, value_limit) = (env::Batching::from_env()?, env::value_length_limit()?);
        let pump = destination.map(|destination| Pump::start(destination, batching)).transpose()?;
        Ok(Self(Arc::new(Inner { pump, resource: OnceLock::new(), value_limit })))
    }

    pub(super) fn has_provider(&self) -> bool {
        self.0.resource.get().is_some()
    }

    pub(super) fn resource(&self) -> &Arc<[u8]> {
        self.0.resource.get_or_init(|| Arc::new([]))
    }

    /// Whether open spans are worth a cell in the recorder.
    pub(super) fn records(&self) -> bool {
        self.0.pump.is_some() && spans::is_on()
    }

    /// Moves on to the recorder's pages, which did not exist when the processor was made.
    pub(super) fn use_recorder(&self) {
        spans::set_resource(self.resource());
        self.0.pump.iter().for_each(|pump| pump.use_recorder());
    }

    /// Runs `end`, which ends a span, and returns its data in place of queueing it. Edited there, a
    /// span is past the SDK's limits and its rule that a status of `Ok` is final.
    pub(super) fn intercept(end: impl FnOnce()) -> Option<SpanData> {
        INTERCEPTION.set(Interception::Wanted);
        end();
        match INTERCEPTION.replace(Interception::None) {
            Interception::Made(span) => Some(*span),
            _ => None,
        }
    }

    /// Runs `flush` on the whole provider without waiting for this processor.
    pub(super) fn sitting_out(flush: impl FnOnce()) {
        SITTING_OUT.set(true);
        flush();
        SITTING_OUT.set(false);
    }

    pub(super) fn push(&self, span: &SpanData) {
        self.encode(self.resource(), span, false);
    }

    pub(super) fn push_note(&self, span: &SpanData) {
        self.encode(self.resource(), span, true);
    }

    pub(super) fn encode(&self, resource: &Arc<[u8]>, span: &SpanData, note: bool) {
        let mut bytes = Scratch::take();
        codec::encode_scope(&span.instrumentation_scope, &mut bytes);
        let scope_len = bytes.len();
        codec::encode_span(span, self.0.value_limit.filter(|_| !note), &mut bytes);
        let (scope, span) = bytes.split_at(scope_len);
        self.push_record(resource, Record { scope, span }, note);
    }

    pub(super) fn push_record(&self, resource: &Arc<[u8]>, record: Record<'_>, note: bool) {
        self.0.pump.iter().for_each(|pump| pump.push(resource, [record], note));
    }

    /// Queues a run of framed records, as [`spans::records`] reads them, in one visit to the queue's lock.
    #[allow(dead_code)]
    pub(super) fn push_records(&self, resource: &Arc<[u8]>, records: &[u8], note: bool) {
        if let Some(pump) = &self.0.pump {
            pump.push(resource, spans::records(records), note);
        }
    }

    /// The most characters that a string attribute of a span may have.
    #[allow(dead_code)]
    pub(super) fn value_limit(&self) -> Option<usize> {
        self.0.value_limit
    }

    /// Sends what is queued without waiting for `OTEL_BSP_SCHEDULE_DELAY`.
    #[cfg(feature = "supervisor")]
    pub(super) fn hurry(&self) {
        self.0.pump.iter().for_each(|pump| pump.hurry());
    }

    pub(super) fn lost(&self) -> u64 {
        self.0.pump.as_ref().map_or(0, |pump| pump.lost())
    }

    pub(super) fn flush(&self, deadline: Instant, heir: bool) -> Delivery {
        self.0.pump.as_ref().map(|pump| pump.flush(deadline, heir)).unwrap_or_default()
    }

    fn flush_within(&self, time: Duration) -> OTelSdkResult {
        let lost = self.lost();
        match (!SITTING_OUT.get()).then(|| self.flush(Instant::now() + time, false)) {
            Some(delivery) if delivery.lost > lost => {
                Err(OTelSdkError::InternalFailure(delivery.to_string()))
            }
            _ => Ok(()),
        }
    }
}

impl SpanProcessor for Processor {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        match INTERCEPTION.try_with(|state| state.replace(Interception::None)) {
            Ok(Interception::Wanted) => INTERCEPTION.set(Interception::Made(Box::new(span))),
            _ if span.span_context.is_sampled() => self.push(&span),
            _ => {}
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.flush_within(Duration::from_secs(5))
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.flush_within(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        let attributes = resource.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let attributes = attributes.chain([KeyValue::new(PROCESS_PID, i64::from(std::process::id()))]);
        let builder = match resource.schema_url() {
            Some(url) => Resource::builder_empty().with_schema_url(attributes, url.to_owned()),
            None => Resource::builder_empty().with_attributes(attributes),
        };
        let _ = self.0.resource.set(codec::encode_resource(&builder.build()).into());
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.pump.iter().for_each(|pump| pump.close());
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processor").field("exports", &self.0.pump.is_some()).finish_non_exhaustive()
    }
}
