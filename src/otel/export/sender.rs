//! The task that sends a queue of spans or log records to the collector, and decides when and how much.

use std::{
    sync::{Arc, Condvar},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{Retries, runtime};
use crate::{
    Error,
    otel::{
        env::Batching,
        otlp::{Outcome, Signal},
    },
    util::{log, sync, sync::Mutex},
};

/// The most bytes of records in a request. With its envelope, that is under nginx's default of 1 MiB.
pub(crate) const MAX_BATCH_BYTES: usize = 960 << 10;
/// A request this small was not refused for its size, whatever the status says.
const MIN_BATCH_BYTES: usize = 4 << 10;
/// How long a limit that the collector has shown is kept to, before larger requests are tried again.
const LIMIT_KEPT: Duration = Duration::from_secs(60);
/// After this many failures batches are small, for a link too slow or a server that hangs up on large ones.
const FAILURES_BEFORE_SMALL: u32 = 3;
const SMALL_BATCH_BYTES: usize = 64 << 10;
const LOSS_REPORT_GAP: Duration = Duration::from_secs(5);

/// Records that wait for the collector's answer.
pub(crate) trait Backlog: Send + 'static {
    type Batch: Send;
    const SIGNAL: Signal;

    fn len(&self) -> usize;
    /// Whether enough of its room is used that sending should not wait.
    fn is_filling(&self) -> bool;
    /// Copies out up to `most` records and `bytes` bytes, but at least one record, and gives their size.
    /// They stay queued until [`settle`](Self::settle).
    fn batch(&mut self, most: usize, bytes: usize) -> Option<(Self::Batch, usize)>;
    /// Forgets the last batch, of which at most `rejected` records were not taken.
    fn settle(&mut self, rejected: u64);
    /// How many records it has given up.
    fn lost(&self) -> u64;
}

/// Where batches go.
pub(crate) trait Destination<B>: Send + Sync + 'static {
    /// Makes one attempt. A lone record of more than `limit` bytes is cut to fit.
    fn send(&self, batch: B, limit: usize) -> impl Future<Output = Outcome> + Send;
}

struct State<Q> {
    queue: Q,
    /// Send without waiting for a full batch, until the queue is empty.
    urgent: bool,
    /// Whether the task has been told that a batch is due.
    told: bool,
    flushes: usize,
    retries: Retries,
    /// The size to stay under since the collector refused a larger request, and when it did.
    limit: Option<(usize, Instant)>,
    lost_logged: u64,
    lost_logged_at: Option<Instant>,
    closed: bool,
}

pub(crate) struct Sender<Q> {
    state: Mutex<State<Q>>,
    batching: Batching,
    work: Notify,
    progress: Condvar,
}

/// While it lasts, the queue is sent at once and retried often.
pub(crate) struct Flush<'a, Q> {
    sender: &'a Sender<Q>,
    started: Instant,
}

impl<Q: Backlog> Sender<Q> {
    pub(crate) fn start(
        queue: Q,
        batching: Batching,
        destination: Arc<impl Destination<Q::Batch>>,
    ) -> Result<Arc<Self>, Error> {
        let state = Mutex::new(State {
            queue,
            urgent: false,
            told: false,
            flushes: 0,
            retries: Retries::new(Q::SIGNAL),
            limit: None,
            lost_logged: 0,
            lost_logged_at: None,
            closed: false,
        });
        let sender = Arc::new(Self { state, batching, work: Notify::new(), progress: Condvar::new() });
        runtime()?.spawn(sender.clone().run(destination));
        Ok(sender)
    }

    /// Adds to the queue. What is `urgent` does not wait for the schedule.
    pub(crate) fn push(&self, urgent: bool, add: impl FnOnce(&mut Q)) {
        let mut state = self.state.lock();
        let was_empty = state.queue.len() == 0;
        add(&mut state.queue);
        state.urgent |= urgent;
        let due = self.is_due(&state);
        // The first record starts the delay; after that the task is told only once.
        let tell = was_empty || (due && !state.told);
        state.told |= due;
        drop(state);
        if tell {
            self.work.notify_one();
        }
    }

    pub(crate) fn with_queue<R>(&self, visit: impl FnOnce(&mut Q) -> R) -> R {
        visit(&mut self.state.lock().queue)
    }

    /// Starts no further attempt.
    pub(crate) fn close(&self) {
        self.state.lock().closed = true;
        self.work.notify_one();
    }

    pub(crate) fn begin_flush(&self) -> Flush<'_, Q> {
        let started = Instant::now();
        self.state.lock().flushes += 1;
        self.work.notify_one();
        Flush { sender: self, started }
    }

    fn is_due(&self, state: &State<Q>) -> bool {
        state.urgent || state.queue.len() >= self.batching.max_batch || state.queue.is_filling()
    }

    async fn run(self: Arc<Self>, destination: Arc<impl Destination<Q::Batch>>) {
        let timeout = self.batching.export_timeout;
        while let Some((batch, size, limit)) = self.next_batch().await {
            let outcome = tokio::time::timeout(timeout, destination.send(batch, limit))
                .await
                .unwrap_or_else(|_| Outcome::unanswered(format!("no answer within {timeout:?}")));
            let warnings = self.state.lock().settle(outcome, size.min(limit));
            for warning in warnings.into_iter().flatten() {
                log::warn(warning);
            }
            self.progress.notify_all();
        }
    }

    /// Waits until a batch is due. Gives it, its size and the limit on that; `None` once closed.
    async fn next_batch(&self) -> Option<(Q::Batch, usize, usize)> {
        let mut delayed_until = None;
        loop {
            let send_at = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                if state.closed {
                    return None;
                }
                let send_at = match state.retries.retry_at(state.flushes > 0) {
                    _ if state.queue.len() == 0 => None,
                    Some(retry_at) => Some(retry_at),
                    None if state.flushes > 0 || self.is_due(&state) => Some(now),
                    None => Some(*delayed_until.get_or_insert(now + self.batching.delay)),
                };
                if send_at.is_some_and(|at| at <= now) {
                    let shown = state.limit.filter(|(_, since)| now - *since < LIMIT_KEPT);
                    let limit = shown.map_or(MAX_BATCH_BYTES, |(limit, _)| limit);
                    let failing = state.retries.failures() >= FAILURES_BEFORE_SMALL;
                    let bytes = if failing { limit.min(SMALL_BATCH_BYTES) } else { limit };
                    let (batch, size) = state.queue.batch(self.batching.max_batch, bytes)?;
                    // What did not fit is as due as what did.
                    state.urgent |= bytes < MAX_BATCH_BYTES;
                    return Some((batch, size, limit));
                }
                state.urgent &= state.queue.len() > 0;
                state.told = state.retries.failures() > 0;
                send_at
            };
            match send_at {
                Some(at) => drop(tokio::time::timeout_at(at.into(), self.work.notified()).await),
                None => self.work.notified().await,
            }
        }
    }
}

impl<Q: Backlog> State<Q> {
    /// Acts on the answer to a batch of `size` bytes, and returns what is worth a warning.
    fn settle(&mut self, outcome: Outcome, size: usize) -> [Option<String>; 2] {
        let outcome = match outcome {
            Outcome::TooLarge { why } if size <= MIN_BATCH_BYTES => Outcome::Refused { why },
            outcome => outcome,
        };
        match outcome {
            Outcome::Accepted { rejected, .. } => self.queue.settle(rejected),
            Outcome::Refused { .. } => self.queue.settle(u64::MAX),
            Outcome::TooLarge { .. } => {
                self.limit = Some(((size / 2).max(MIN_BATCH_BYTES), Instant::now()));
                self.urgent = true;
            }
            Outcome::Retry { .. } => {}
        }
        // A warning about refused log records would be refused too, and cause the next.
        let may_report = Q::SIGNAL != Signal::Logs || outcome == Outcome::ACCEPTED;
        [self.retries.record(&outcome), may_report.then(|| self.report_losses()).flatten()]
    }

    fn report_losses(&mut self) -> Option<String> {
        let (lost, records) = (self.queue.lost(), Q::SIGNAL.records());
        let unlogged = lost - self.lost_logged;
        let recent = self.lost_logged_at.is_some_and(|at| at.elapsed() < LOSS_REPORT_GAP);
        if unlogged == 0 || (recent && self.queue.len() > 0) {
            return None;
        }
        self.lost_logged = lost;
        self.lost_logged_at = Some(Instant::now());
        Some(format!("{unlogged} {records} were given up, {lost} in all"))
    }
}

impl<Q: Backlog> Flush<'_, Q> {
    /// Waits until the queue is empty, or until `deadline`. Once an attempt has failed, `give_up` can end it.
    pub(crate) fn wait(self, deadline: Instant, give_up: impl Fn(&Q) -> bool) {
        let mut state = self.sender.state.lock();
        while state.queue.len() > 0 && !state.closed && Instant::now() < deadline {
            let failing = state.retries.failed_after(self.started) || state.retries.is_held_past(deadline);
            if failing && give_up(&state.queue) {
                break;
            }
            state = sync::wait(&self.sender.progress, state, Some(deadline));
        }
    }
}

impl<Q> Drop for Flush<'_, Q> {
    fn drop(&mut self) {
        self.sender.state.lock().flushes -= 1;
    }
}
