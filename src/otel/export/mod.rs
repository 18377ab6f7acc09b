//! The queue of spans, as a span processor, and the sending that logs and metrics share with it.

mod destination;
mod flusher;
mod lanes;
mod queue;
mod retry;
mod runtime;
mod sender;
mod truncate;

use std::{
    cell::Cell,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{Span, SpanData, SpanExporter, SpanProcessor},
};
use opentelemetry_semantic_conventions::attribute::PROCESS_PID;

use self::{
    destination::{Exporter, Spans},
    lanes::{Lanes, Offered},
    queue::Queue,
};
pub(super) use self::{
    flusher::Flusher,
    retry::Retries,
    runtime::{is_exporting, runtime},
    sender::{Backlog, Destination, MAX_BATCH_BYTES, Sender},
};
use super::{
    codec::{self, EncodedSpan, Limits},
    env::{self, Batching, Vars},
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
    export: Option<(Arc<Sender<Queue>>, Arc<Spans>)>,
    lanes: Arc<Lanes>,
    resource: OnceLock<Arc<[u8]>>,
    /// Kept for the life of the process, so that each span can refer to them at no cost.
    limits: &'static Limits,
    // Relaxed for both: plain counters.
    /// The spans that departed workers lost and could not report.
    lost_by_workers: AtomicU64,
    /// This process's own lost spans, when the metric last asked.
    lost_observed: AtomicU64,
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
    /// If that runtime cannot be started.
    pub fn new(exporter: impl SpanExporter + 'static) -> Result<Self, Error> {
        let vars = Vars::from_env();
        Self::to(Some(Spans::Exporter(Exporter::new(exporter, batching(&vars).export_timeout)?)), &vars)
    }

    /// A processor that sends OTLP as the `OTEL_EXPORTER_OTLP_*` variables say.
    ///
    /// # Errors
    /// If an endpoint, a header or a certificate cannot be read. The message names the variable.
    pub fn from_env() -> Result<Self, Error> {
        let vars = Vars::from_env();
        Self::to(Endpoint::from_vars(Signal::Traces, &vars)?.map(Spans::Otlp), &vars)
    }

    fn to(destination: Option<Spans>, vars: &Vars) -> Result<Self, Error> {
        let batching = batching(vars);
        let queue = Queue::new(batching.max_queue, batching.max_batch);
        let lanes = queue.lanes();
        let start = |destination: Arc<Spans>| {
            Sender::start(queue, batching, destination.clone()).map(|sender| (sender, destination))
        };
        Ok(Self(Arc::new(Inner {
            export: destination.map(Arc::new).map(start).transpose()?,
            lanes,
            resource: OnceLock::new(),
            limits: Box::leak(Box::new(Limits {
                counts: env::span_limits(vars),
                value: env::value_length_limit(vars),
            })),
            lost_by_workers: AtomicU64::new(0),
            lost_observed: AtomicU64::new(0),
        })))
    }

    fn sender(&self) -> Option<&Sender<Queue>> {
        self.0.export.as_ref().map(|(sender, _)| &**sender)
    }

    pub(super) fn has_provider(&self) -> bool {
        self.0.resource.get().is_some()
    }

    pub(super) fn resource(&self) -> &Arc<[u8]> {
        self.0.resource.get_or_init(|| Arc::new([]))
    }

    /// Whether open spans are worth a record in the recorder.
    pub(super) fn records(&self) -> bool {
        self.0.export.is_some() && spans::is_on()
    }

    /// Moves on to the recorder's pages, which did not exist when the processor was made.
    pub(super) fn use_recorder(&self) {
        spans::set_resource(self.resource());
        if let Some(sender) = self.sender() {
            sender.with_queue(|queue| queue.use_recorder(self.resource()));
        }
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
    pub(super) fn sitting_out(flush: impl FnOnce() -> OTelSdkResult) -> OTelSdkResult {
        SITTING_OUT.set(true);
        let result = flush();
        SITTING_OUT.set(false);
        result
    }

    /// Queues an ordinary span of this process.
    pub(super) fn push(&self, span: &EncodedSpan<'_>) {
        let (Some(sender), record) = (self.sender(), span.record()) else { return };
        match self.0.lanes.offer(record) {
            Offered::Taken => {}
            Offered::Filled(lane) => sender.push(false, |queue| queue.empty_lane(lane)),
            Offered::Refused => self.push_record(self.resource(), record, false),
        }
    }

    /// Queues a span of a note. The limit on values is not for what the note has added.
    pub(super) fn push_note(&self, resource: &Arc<[u8]>, span: &SpanData) {
        self.push_record(resource, EncodedSpan::of(span, &Limits::NONE).record(), true);
    }

    pub(super) fn push_record(&self, resource: &Arc<[u8]>, record: Record<'_>, note: bool) {
        if record.len() > largest(note) {
            let mut run = Vec::new();
            record.append_to(&mut run);
            self.push_records(resource, &run, note);
        } else if let Some(sender) = self.sender() {
            sender.push(note, |queue| {
                queue.push(resource, record, note);
                queue.open_lanes_if_busy(self.resource());
            });
        }
    }

    /// Queues a run of framed records, as [`spans::records`] reads them, in one visit to the queue's lock.
    pub(super) fn push_records(&self, resource: &Arc<[u8]>, records: &[u8], note: bool) {
        let Some(sender) = self.sender() else { return };
        let records = truncate::records(records, largest(note));
        sender.push(note, |queue| {
            for record in spans::records(&records) {
                queue.push(resource, record, note);
            }
        });
    }

    pub(super) fn limits(&self) -> &'static Limits {
        self.0.limits
    }

    /// Sends what is queued without waiting for `OTEL_BSP_SCHEDULE_DELAY`.
    pub(super) fn hurry(&self) {
        if let Some(sender) = self.sender() {
            sender.push(true, |_| {});
        }
    }

    fn lost(&self) -> u64 {
        self.sender().map_or(0, |sender| sender.with_queue(|queue| queue.lost()))
    }

    pub(super) fn add_lost_by_worker(&self, count: u64) {
        self.0.lost_by_workers.fetch_add(count, Ordering::Relaxed);
    }

    /// The value of `lastwords.spans.lost`.
    pub(super) fn observe_lost(&self) -> u64 {
        let lost = self.lost();
        self.0.lost_observed.store(lost, Ordering::Relaxed);
        lost.saturating_add(self.0.lost_by_workers.load(Ordering::Relaxed))
    }

    /// The last observed value has been exported, so the supervisor need not count those spans.
    pub(super) fn confirm_lost_reported(&self) {
        if let Some(sender) = self.sender() {
            sender.with_queue(|queue| queue.set_lost_reported(self.0.lost_observed.load(Ordering::Relaxed)));
        }
    }

    /// With `handover`, what fails once is left in the recorder. With `last`, an exporter is shut down.
    pub(super) fn flush(&self, deadline: Instant, handover: bool, last: bool) -> Delivery {
        let Some((sender, destination)) = &self.0.export else { return Delivery::default() };
        if let Spans::Otlp(endpoint) = &**destination {
            endpoint.begin_flush(deadline);
        }
        sender.with_queue(Queue::empty_lanes);
        sender.begin_flush().wait(deadline, |queue| {
            // Without a handover: nobody has ever listened and no note is at stake, as on a developer's machine.
            if handover { queue.is_in_recorder() } else { !destination.has_answered() && !queue.has_notes() }
        });
        if handover {
            // Or both processes might send the same spans.
            sender.close();
        }
        if let Spans::Exporter(exporter) = &**destination {
            exporter.flush(deadline, last);
        }
        sender.with_queue(|queue| queue.delivery(handover))
    }

    fn flush_within(&self, time: Duration, last: bool) -> OTelSdkResult {
        if SITTING_OUT.get() {
            return Ok(());
        }
        let lost = self.lost();
        let delivery = self.flush(Instant::now() + time, false, last);
        if delivery.lost > lost { Err(OTelSdkError::InternalFailure(delivery.to_string())) } else { Ok(()) }
    }
}

fn batching(vars: &Vars) -> Batching {
    Batching::from_vars(vars, "OTEL_BSP", Duration::from_secs(5))
}

/// The size to which a span is cut. A note's must fit a page of the recorder, or it would die with the worker.
fn largest(note: bool) -> usize {
    if note && spans::is_on() { spans::PAGE_ROOM } else { MAX_BATCH_BYTES }
}

impl SpanProcessor for Processor {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        match INTERCEPTION.try_with(|state| state.replace(Interception::None)) {
            Ok(Interception::Wanted) => INTERCEPTION.set(Interception::Made(Box::new(span))),
            _ if span.span_context.is_sampled() => self.push(&EncodedSpan::of(&span, self.limits())),
            _ => {}
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.flush_within(Duration::from_secs(5), false)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.flush_within(timeout, true)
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
        if let Some((sender, _)) = &self.export {
            sender.close();
        }
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processor").field("exports", &self.0.export.is_some()).finish_non_exhaustive()
    }
}
