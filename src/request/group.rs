//! What every part of a worker shares: its settings, its count, its phase and its sinks.

use std::{
    fmt,
    sync::{
        Arc, Condvar, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    time::Instant,
};

use tokio::sync::{SetOnce, broadcast, watch};

use super::{
    cap::Caps,
    events::RequestEvent,
    live::Live,
    sink::{self, Sink},
    tally::Tally,
};
use crate::{
    Settings,
    lifecycle::{
        life::Life,
        phase::{Phase, Reason, Status},
    },
    util::{
        clock,
        clock::{Nanos, SECOND},
        sync,
        sync::Mutex,
    },
};

/// Where a simulated clock starts: so far ahead that the watchdog never finds its deadlines due.
const SIMULATED_ORIGIN: Nanos = 100 * 365 * 24 * 3600 * SECOND;

/// The phases that can be waited for.
const LEAVING: [Phase; 4] = [Phase::Retiring, Phase::Draining, Phase::Exiting, Phase::Exited];

/// Run once, when the worker leaves the serving phase.
pub(crate) type Departure = Box<dyn FnOnce(Arc<WorkerState>) + Send>;

pub(crate) struct WorkerState {
    /// As they were at the start; see `live` for those that change.
    pub(crate) settings: Settings,
    pub(crate) live: Live,
    /// `Some` under a supervisor.
    pub(crate) index: Option<usize>,
    #[cfg(feature = "serve")]
    pub(crate) born: Instant,
    pub(crate) tally: Mutex<Tally>,
    pub(crate) caps: Caps,
    pub(crate) sink: OnceLock<Arc<dyn Sink>>,
    pub(crate) events: OnceLock<broadcast::Sender<RequestEvent>>,
    /// The runtime that polls this worker's requests.
    pub(crate) runtime: OnceLock<tokio::runtime::Handle>,
    /// Set when deadlines follow tokio's clock, for tests.
    pub(crate) simulated: OnceLock<tokio::time::Instant>,
    pub(crate) status: watch::Sender<Status>,
    /// For each of [`LEAVING`], the reason once the worker has come that far. Every poll sees it from
    /// then on, woken or not, so a client that has heard the notice does not get accepted again.
    passed: [Arc<SetOnce<Reason>>; LEAVING.len()],
    /// Whether the phase is draining or later: `status`, without its lock.
    draining: AtomicBool,
    life: Mutex<Life>,
    changed: Condvar,
    departure: Mutex<Option<Departure>>,
    /// Connections and servers that the drain waits for.
    holds: AtomicUsize,
    /// Subscribers to the notice, which the drain waits for until `notice_timeout`.
    subscribers: AtomicUsize,
    requests_left: Option<AtomicU64>,
}

impl WorkerState {
    pub(crate) fn new(settings: Settings, index: Option<usize>, departure: Departure) -> Self {
        // The jitter keeps workers that started together from retiring together.
        let request_limit =
            settings.max_requests.map(|most| most.saturating_add(fastrand::u64(..=most / 10)));
        Self {
            live: Live::new(&settings),
            settings,
            index,
            #[cfg(feature = "serve")]
            born: Instant::now(),
            tally: Mutex::default(),
            caps: Caps::default(),
            sink: OnceLock::new(),
            events: OnceLock::new(),
            runtime: OnceLock::new(),
            simulated: OnceLock::new(),
            status: watch::Sender::default(),
            passed: Default::default(),
            draining: AtomicBool::new(false),
            life: Mutex::default(),
            changed: Condvar::new(),
            departure: Mutex::new(Some(departure)),
            holds: AtomicUsize::new(0),
            subscribers: AtomicUsize::new(0),
            requests_left: request_limit.map(AtomicU64::new),
        }
    }

    /// The clock that this worker's budgets are kept in.
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match self.simulated.get() {
            None => clock::now(),
            Some(origin) => SIMULATED_ORIGIN.saturating_add(clock::nanos(origin.elapsed())),
        }
    }

    #[inline]
    pub(crate) fn begin_request(self: &Arc<Self>) {
        if self.runtime.get().is_none() {
            self.meet_runtime();
        }
        // Relaxed: exactly one request sees the 1, whatever the order.
        if self.requests_left.as_ref().is_some_and(|left| left.fetch_sub(1, Ordering::Relaxed) == 1) {
            self.retire(Reason::RequestLimit);
        }
    }

    /// Learns from the calling thread which runtime serves the requests.
    #[cold]
    pub(crate) fn meet_runtime(&self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        if self.runtime.set(runtime).is_ok() && self.sink.get().is_none() {
            sink::warn_if_unattached();
        }
    }

    pub(crate) fn retire(self: &Arc<Self>, reason: Reason) {
        self.update(|life| life.retire(reason));
    }

    /// A stuck worker that nobody would replace quits only if it was asked to quit on timeouts.
    pub(crate) fn found_stuck(self: &Arc<Self>) {
        self.update(|life| life.stuck_since = life.stuck_since.or(Some(Instant::now())));
        if self.index.is_some() || self.live.threshold().is_some() {
            self.retire(Reason::Stuck);
        }
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&Life) -> T) -> T {
        read(&self.life.lock())
    }

    /// Changes the worker's life, and tells everyone who waits. Nobody can make this wait in turn.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Life) -> T) -> T {
        let (result, status) = {
            let mut life = self.life.lock();
            life.revision += 1;
            (change(&mut life), life.status)
        };
        self.changed.notify_all();
        if status.phase >= Phase::Draining {
            // SeqCst: with `Hold`, either its drop sees this or the drain sees its count.
            self.draining.store(true, Ordering::SeqCst);
        }
        // Phases only go forward, so of two racing updates the later phase wins.
        self.status.send_if_modified(|sent| {
            let newer = status.phase > sent.phase;
            *sent = if newer { status } else { *sent };
            newer
        });
        for (_, passed) in LEAVING.iter().zip(&self.passed).filter(|(phase, _)| **phase <= status.phase) {
            let _ = status.reason.map(|reason| passed.set(reason));
        }
        let departure = (status.phase >= Phase::Retiring).then(|| self.departure.lock().take()).flatten();
        if let Some(depart) = departure {
            depart(self.clone());
        }
        result
    }

    /// The worker's life once it differs from the `revision` last seen, or as it is at `deadline`.
    pub(crate) fn wait_for_change(&self, revision: u64, deadline: Option<Instant>) -> Life {
        let mut life = self.life.lock();
        while life.revision == revision && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            life = sync::wait(&self.changed, life, deadline);
        }
        life.clone()
    }

    /// Resolves once the worker is in `phase` or past it. No earlier phase wakes it, so a connection
    /// that has polled it once need not do so again before the drain.
    pub(crate) fn reached(&self, phase: Phase) -> impl Future<Output = Reason> + Send + use<> {
        let passed = self.passed[LEAVING.partition_point(|earlier| *earlier < phase)].clone();
        async move { *passed.wait().await }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    fn counter(&self, kind: Holder) -> &AtomicUsize {
        match kind {
            Holder::Server => &self.holds,
            Holder::Subscriber => &self.subscribers,
        }
    }

    pub(crate) fn hold(self: &Arc<Self>, kind: Holder) -> Hold {
        self.counter(kind).fetch_add(1, Ordering::SeqCst);
        Hold(self.clone(), kind)
    }

    pub(crate) fn holders(&self, kind: Holder) -> usize {
        self.counter(kind).load(Ordering::SeqCst)
    }
}

impl fmt::Debug for WorkerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.read(|life| life.status);
        f.debug_struct("WorkerState")
            .field("index", &self.index)
            .field("status", &status)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Server,
    Subscriber,
}

/// Keeps the drain waiting until it is dropped.
#[derive(Debug)]
pub(crate) struct Hold(Arc<WorkerState>, Holder);

impl Drop for Hold {
    fn drop(&mut self) {
        // SeqCst: see `update`.
        if self.0.counter(self.1).fetch_sub(1, Ordering::SeqCst) == 1 && self.0.is_draining() {
            self.0.update(|_| {});
        }
    }
}
