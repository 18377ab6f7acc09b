//! The thread that sends the queue to the collector, and decides when.

use std::{
    cell::Cell,
    sync::{Arc, Condvar},
    time::{Duration, Instant},
};

use bytes::Bytes;
use opentelemetry::Context;
use opentelemetry_sdk::trace::SpanExporter;
use tokio::sync::Notify;

use super::queue::{Batch, Queue};
use crate::{
    Error,
    otel::{
        codec,
        env::Batching,
        otlp::{Endpoint, Outcome},
    },
    recorder::{spans, spans::Record},
    request::sink::Delivery,
    util::{log, sync, sync::Mutex},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// A flush has little time, so it tries more often.
const FLUSH_BACKOFF: Duration = Duration::from_millis(250);
/// An exporter does not say whether a failure is for good, so a batch gets this many tries.
const EXPORTER_TRIES: u32 = 60;
const LOSS_REPORT_GAP: Duration = Duration::from_secs(5);

thread_local! {
    static EXPORTING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is the pump's, whose own spans must not be fed back to it.
pub(crate) fn is_exporting() -> bool {
    EXPORTING.get()
}

type Export = dyn FnMut(&[u8]) -> Result<(), String> + Send;

pub(super) enum Destination {
    Otlp(Endpoint),
    Exporter(Arc<Mutex<Box<Export>>>),
}

impl Destination {
    pub(super) fn exporter(mut exporter: impl SpanExporter + 'static) -> Self {
        Self::Exporter(Arc::new(Mutex::new(Box::new(move |request| {
            let (resource, spans) = codec::decode_request(request).ok_or("a batch could not be decoded")?;
            exporter.set_resource(&resource);
            futures_executor::block_on(exporter.export(spans)).map_err(|error| error.to_string())
        }))))
    }

    async fn send(&self, request: Bytes, timeout: Duration, failures: u32) -> Outcome {
        let retry = |why| Outcome::Retry { after: None, answered: false, why };
        match self {
            Self::Otlp(endpoint) => tokio::time::timeout(timeout, endpoint.send(request))
                .await
                .unwrap_or_else(|_| retry("no answer within OTEL_BSP_EXPORT_TIMEOUT".to_owned())),
            Self::Exporter(export) => {
                // On a blocking thread both kinds of client work: one that blocks, and one that needs a runtime.
                let export = export.clone();
                let exported = tokio::task::spawn_blocking(move || {
                    let _quiet = Context::enter_telemetry_suppressed_scope();
                    export.lock()(&request)
                });
                match exported.await.unwrap_or_else(|panic| Err(panic.to_string())) {
                    Ok(()) => Outcome::Accepted { rejected: 0, message: String::new() },
                    Err(why) if (failures + 1).is_multiple_of(EXPORTER_TRIES) => Outcome::Refused { why },
                    Err(why) => retry(why),
                }
            }
        }
    }
}

#[derive(Debug)]
struct State {
    queue: Queue,
    /// Send without waiting for a full batch, until the queue is empty.
    urgent: bool,
    /// Whether the pump has been told that there is something to send.
    told: bool,
    flushes: usize,
    /// Failed attempts in a row, and when the last one was.
    failures: u32,
    failed_at: Option<Instant>,
    /// The collector's own `Retry-After`.
    not_before: Option<Instant>,
    /// Whether any collector has ever answered.
    answered: bool,
    lost_logged: u64,
    closed: bool,
}

#[derive(Debug)]
pub(super) struct Pump {
    state: Mutex<State>,
    batching: Batching,
    work: Notify,
    progress: Condvar,
}

impl Pump {
    pub(super) fn start(destination: Destination, mut batching: Batching) -> Result<Arc<Self>, Error> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().thread_name("lw-export").on_thread_start(|| EXPORTING.set(true));
        let runtime = runtime.build().map_err(Error::io("start the export runtime"))?;
        batching.max_batch = batching.max_batch.min(batching.max_queue.unwrap_or(usize::MAX)).max(1);
        let pump = Arc::new(Self {
            state: Mutex::new(State::new(batching.max_queue)),
            batching,
            work: Notify::new(),
            progress: Condvar::new(),
        });
        let running = pump.clone();
        sync::spawn("export", move || {
            EXPORTING.set(true);
            let _quiet = Context::enter_telemetry_suppressed_scope();
            runtime.block_on(running.run(destination));
        });
        Ok(pump)
    }

    pub(super) fn use_recorder(&self) {
        self.state.lock().queue.use_recorder();
    }

    pub(super) fn push<'a>(
        &self,
        resource: &Arc<[u8]>,
        records: impl IntoIterator<Item = Record<'a>>,
        note: bool,
    ) {
        let mut state = self.state.lock();
        let was_empty = state.queue.len() == 0;
        for record in records {
            state.queue.push(resource, record, note);
        }
        state.urgent |= note;
        let due = self.is_due(&state);
        // The first span starts the delay; after that the pump is told only once.
        let tell = was_empty || (due && !state.told);
        state.told |= due;
        drop(state);
        if tell {
            self.work.notify_one();
        }
    }

    fn is_due(&self, state: &State) -> bool {
        state.urgent || state.queue.len() >= self.batching.max_batch || state.queue.is_filling()
    }

    #[cfg(feature = "supervisor")]
    pub(super) fn hurry(&self) {
        self.state.lock().urgent = true;
        self.work.notify_one();
    }

    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.work.notify_one();
    }

    pub(super) fn lost(&self) -> u64 {
        self.state.lock().queue.lost
    }

    pub(super) fn flush(&self, deadline: Instant, heir: bool) -> Delivery {
        let (mut state, started) = (self.state.lock(), Instant::now());
        state.flushes += 1;
        self.work.notify_one();
        while state.queue.len() > 0 && Instant::now() < deadline {
            let failing = state.failed_at.is_some_and(|at| at > started)
                || state.not_before.is_some_and(|at| at > deadline);
            let inherited = heir && state.queue.shared() == state.queue.len();
            // Nobody has ever listened and no note is at stake, as on a developer's machine.
            let pointless = !heir && !state.answered && !state.queue.has_notes();
            if failing && (inherited || pointless) {
                break;
            }
            state = sync::wait(&self.progress, state, Some(deadline));
        }
        state.flushes -= 1;
        // Or both processes might send the same spans.
        state.closed |= heir;
        let handed_over = if heir { state.queue.shared() } else { 0 };
        let lost = state.queue.lost + (state.queue.len() - handed_over) as u64;
        Delivery { delivered: state.queue.delivered, lost, handed_over: handed_over as u64 }
    }

    async fn run(&self, destination: Destination) {
        let mut loss_logged_at: Option<Instant> = None;
        while let Some((Batch { resource, records }, failures)) = self.next_batch().await {
            let request = codec::encode_request(
                &resource,
                spans::records(&records).map(|record| (record.scope, record.span)),
            );
            let outcome = destination.send(request, self.batching.export_timeout, failures).await;
            let mut messages = Vec::new();
            let mut state = self.state.lock();
            messages.extend(state.take(outcome));
            let unlogged = state.queue.lost - state.lost_logged;
            if unlogged > 0
                && (state.queue.len() == 0 || loss_logged_at.is_none_or(|at| at.elapsed() >= LOSS_REPORT_GAP))
            {
                (state.lost_logged, loss_logged_at) = (state.queue.lost, Some(Instant::now()));
                messages.push(format!("{unlogged} spans were given up, {} in all", state.queue.lost));
            }
            drop(state);
            messages.into_iter().for_each(log::warn);
            self.progress.notify_all();
        }
    }

    /// Waits until a batch is to be sent. `None` once the pump is closed.
    async fn next_batch(&self) -> Option<(Batch, u32)> {
        let (mut delayed_until, jitter) = (None, 0.75 + fastrand::f64() / 2.0);
        loop {
            let send_at = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                (!state.closed).then_some(())?;
                let send_at = match state.retry_at(jitter) {
                    _ if state.queue.len() == 0 => None,
                    Some(retry_at) => Some(retry_at),
                    None if state.flushes > 0 || self.is_due(&state) => Some(now),
                    None => Some(*delayed_until.get_or_insert(now + self.batching.delay)),
                };
                if send_at.is_some_and(|at| at <= now) {
                    return Some((state.queue.batch(self.batching.max_batch)?, state.failures));
                }
                state.urgent &= state.queue.len() > 0;
                state.told = state.failures > 0;
                send_at
            };
            match send_at {
                Some(at) => drop(tokio::time::timeout_at(at.into(), self.work.notified()).await),
                None => self.work.notified().await,
            }
        }
    }
}

impl State {
    fn new(max_queue: Option<usize>) -> Self {
        Self {
            queue: Queue::new(max_queue),
            urgent: false,
            told: false,
            flushes: 0,
            failures: 0,
            failed_at: None,
            not_before: None,
            answered: false,
            lost_logged: 0,
            closed: false,
        }
    }

    fn retry_at(&self, jitter: f64) -> Option<Instant> {
        let longest = if self.flushes > 0 { FLUSH_BACKOFF } else { LONGEST_BACKOFF };
        let backoff = FIRST_BACKOFF.saturating_mul(1 << self.failures.checked_sub(1)?.min(16)).min(longest);
        self.failed_at.map(|at| at + backoff.mul_f64(jitter)).max(self.not_before)
    }

    /// Acts on the collector's answer, and returns what is worth a warning.
    fn take(&mut self, outcome: Outcome) -> Option<String> {
        let (rejected, warning) = match outcome {
            Outcome::Retry { after, answered, why } => {
                let now = Instant::now();
                (self.failed_at, self.not_before) = (Some(now), after.map(|after| now + after));
                self.answered |= answered;
                self.failures += 1;
                return (self.failures == 1)
                    .then(|| format!("spans cannot be delivered, and are kept for another try: {why}"));
            }
            Outcome::Refused { why } => {
                (u64::MAX, Some(format!("the collector refused a batch of spans: {why}")))
            }
            Outcome::Accepted { rejected, message } => (
                rejected,
                (rejected > 0).then(|| format!("the collector rejected {rejected} spans: {message}")),
            ),
        };
        self.queue.settle(rejected);
        (self.answered, self.failures, self.failed_at, self.not_before) = (true, 0, None, None);
        warning
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long after a failure, with this `Retry-After`, the next try comes.
    fn fail(state: &mut State, after: Option<Duration>) -> u128 {
        state.take(Outcome::Retry { after, answered: true, why: String::new() });
        (state.retry_at(1.0).unwrap() - state.failed_at.unwrap()).as_millis()
    }

    #[test]
    fn retries_slow_down_until_a_batch_is_taken() {
        let mut state = State::new(None);
        assert_eq!([(); 8].map(|()| fail(&mut state, None)), [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        state.take(Outcome::Accepted { rejected: 0, message: String::new() });
        assert_eq!((state.retry_at(1.0), fail(&mut state, None)), (None, 100));
    }

    #[test]
    fn flush_tries_more_often_but_not_before_the_collector_allows() {
        let mut state = State { flushes: 1, failures: 9, ..State::new(None) };
        assert_eq!((fail(&mut state, None), fail(&mut state, Some(Duration::from_secs(7)))), (250, 7000));
    }
}
