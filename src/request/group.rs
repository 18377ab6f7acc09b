//! What the requests of one worker share: their settings, their count, their runtime and their sinks.

use std::{
    collections::VecDeque,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use tokio::{runtime::Handle, sync::broadcast};

use super::{
    blocking::Blocking,
    cap::Caps,
    census::Census,
    events::RequestEvent,
    live::Live,
    refusal::Intake,
    sink::{self, Sink},
    tally::Tally,
};
use crate::{
    config::Settings,
    lifecycle::{Event, Lifecycle, phase::Reason},
    note::Note,
    util::{
        clock::{self, MILLISECOND, Nanos, SECOND},
        sync::Mutex,
    },
};

/// How many notes `/status` shows.
pub(crate) const RECENT_NOTES: usize = 20;
/// How many events are kept for an observer that has fallen behind.
const KEPT_EVENTS: usize = 1024;
/// The least time between two refreshes of the stacks that notes list.
const REFRESH_GAP: Nanos = 100 * MILLISECOND;
/// Where a test's clock starts: so far ahead that the watchdog never finds its deadlines due.
const TEST_CLOCK_ORIGIN: Nanos = 100 * 365 * 24 * 3600 * SECOND;

pub(crate) struct RequestGroup {
    settings: Settings,
    live: Live,
    index: Option<usize>,
    lifecycle: Arc<Lifecycle>,
    tally: Mutex<Tally>,
    caps: Caps,
    sink: OnceLock<Arc<dyn Sink>>,
    events: OnceLock<broadcast::Sender<RequestEvent>>,
    recent_notes: Mutex<RecentNotes>,
    #[cfg(feature = "serve")]
    history: Mutex<crate::note::history::History>,
    runtime: OnceLock<Handle>,
    /// One for each listener of our own server.
    intakes: Mutex<Vec<Arc<dyn Intake>>>,
    /// Set when deadlines follow tokio's clock.
    test_clock: OnceLock<tokio::time::Instant>,
    /// Until `max_requests`. Relaxed: exactly one request sees the 1, whatever the order.
    requests_left: Option<AtomicU64>,
    /// Relaxed: a plain counter.
    heartbeats: AtomicU64,
    blocking: Blocking,
    /// The latest census, which the notes of a crowd share.
    census: Mutex<Option<Arc<Census>>>,
    /// When the other entries' stacks may next be brought up to date. Relaxed: the watchdog's alone.
    refresh_at: AtomicU64,
    /// Notes without a slot that are on their way to the reporter. SeqCst: the flush reads it after the phase.
    loose_notes: AtomicUsize,
}

#[derive(Debug, Default)]
struct RecentNotes {
    latest: VecDeque<Arc<Note>>,
    total: u64,
}

impl RequestGroup {
    /// `index` is `Some` under a supervisor.
    pub(crate) fn new(settings: Settings, index: Option<usize>) -> Self {
        // The jitter keeps workers that started together from retiring together.
        let request_limit =
            settings.max_requests.map(|most| most.saturating_add(fastrand::u64(..=most / 10)));
        Self {
            live: Live::new(&settings),
            settings,
            index,
            lifecycle: Arc::default(),
            tally: Mutex::default(),
            caps: Caps::default(),
            sink: OnceLock::new(),
            events: OnceLock::new(),
            recent_notes: Mutex::default(),
            #[cfg(feature = "serve")]
            history: Mutex::default(),
            runtime: OnceLock::new(),
            intakes: Mutex::default(),
            test_clock: OnceLock::new(),
            requests_left: request_limit.map(AtomicU64::new),
            heartbeats: AtomicU64::new(0),
            blocking: Blocking::default(),
            census: Mutex::default(),
            refresh_at: AtomicU64::new(0),
            loose_notes: AtomicUsize::new(0),
        }
    }

    /// The settings as they were at the start; see [`live`](Self::live) for those that change.
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline]
    pub(crate) fn live(&self) -> &Live {
        &self.live
    }

    pub(crate) fn index(&self) -> usize {
        self.index.unwrap_or(0)
    }

    pub(crate) fn is_supervised(&self) -> bool {
        self.index.is_some()
    }

    #[inline]
    pub(crate) fn lifecycle(&self) -> &Arc<Lifecycle> {
        &self.lifecycle
    }

    pub(crate) fn caps(&self) -> &Caps {
        &self.caps
    }

    pub(crate) fn blocking(&self) -> &Blocking {
        &self.blocking
    }

    #[cfg(feature = "serve")]
    pub(crate) fn add_intake(&self, intake: Arc<dyn Intake>) {
        self.intakes.lock().push(intake);
    }

    pub(crate) fn intakes(&self) -> Vec<Arc<dyn Intake>> {
        self.intakes.lock().clone()
    }

    /// Who is in flight and has a stack.
    pub(super) fn census(&self) -> Arc<Census> {
        let recent = self.census.lock().clone();
        recent.filter(|census| census.is_fresh()).unwrap_or_else(|| {
            let census = Arc::new(Census::take(self, false));
            *self.census.lock() = Some(census.clone());
            census
        })
    }

    /// A request is late in its budget, so its note may soon want the others' stacks.
    pub(super) fn note_is_likely(self: &Arc<Self>) {
        if self.now() >= self.refresh_at.load(Ordering::Relaxed) {
            self.refresh_at.store(self.now() + REFRESH_GAP, Ordering::Relaxed);
            self.clone().refresh_samples();
        }
    }

    /// Counts a note that has no slot for the flush to see, from `true` until `false`.
    pub(super) fn set_loose_note(&self, pending: bool) {
        if pending {
            self.loose_notes.fetch_add(1, Ordering::SeqCst);
        } else {
            self.loose_notes.fetch_sub(1, Ordering::SeqCst);
        }
    }

    /// How many entries and loose notes have not reached their sinks.
    pub(crate) fn pending_notes(&self) -> usize {
        self.count(|entry| entry.has_pending_notes()) + self.loose_notes.load(Ordering::SeqCst)
    }

    #[inline]
    pub(crate) fn sink(&self) -> Option<&Arc<dyn Sink>> {
        self.sink.get()
    }

    /// False if there is a sink already, which stays.
    #[cfg(feature = "otel")]
    pub(crate) fn set_sink(&self, sink: Arc<dyn Sink>) -> bool {
        self.sink.set(sink).is_ok()
    }

    /// The clock that the group's budgets are kept in.
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match self.test_clock.get() {
            None => clock::now(),
            Some(origin) => TEST_CLOCK_ORIGIN.saturating_add(clock::nanos(origin.elapsed())),
        }
    }

    pub(crate) fn follow_tokio_clock(&self) {
        self.test_clock.get_or_init(tokio::time::Instant::now);
    }

    #[inline]
    pub(crate) fn follows_tokio_clock(&self) -> bool {
        self.test_clock.get().is_some()
    }

    /// The runtime that polls the group's requests, once it has polled one.
    pub(crate) fn runtime(&self) -> Option<&Handle> {
        self.runtime.get()
    }

    /// Takes the calling thread's runtime as the group's, unless it has one.
    #[inline]
    pub(crate) fn adopt_runtime(&self) {
        if self.runtime.get().is_none()
            && let Ok(runtime) = Handle::try_current()
            && self.runtime.set(runtime).is_ok()
            && self.sink().is_none()
        {
            sink::warn_if_unattached();
        }
    }

    #[inline]
    pub(crate) fn count_request(&self) {
        if self.requests_left.as_ref().is_some_and(|left| left.fetch_sub(1, Ordering::Relaxed) == 1) {
            self.lifecycle.handle(Event::Retire(Reason::RequestLimit));
        }
    }

    /// Counts a timeout. Gives the total, and true for the one that reaches `term_on_timeout`.
    pub(super) fn count_timeout(&self, now: Nanos) -> (u64, bool) {
        let mut tally = self.tally.lock();
        let reached = tally.count(now, self.live.threshold(), self.live.timeout_window.get());
        (tally.total(), reached)
    }

    pub(crate) fn timeouts(&self) -> u64 {
        self.tally.lock().total()
    }

    /// Whether one of the timeouts being handled right now may be the one that retires the worker.
    pub(super) fn is_near_threshold(&self) -> bool {
        self.tally.lock().is_near(self.live.threshold(), self.live.timeout_window.get())
    }

    /// A stuck worker that nobody would replace quits only if it was asked to quit on timeouts.
    pub(super) fn found_stuck(&self) {
        self.lifecycle.handle(Event::Stuck);
        if self.is_supervised() || self.live.threshold().is_some() {
            self.lifecycle.handle(Event::Retire(Reason::Stuck));
        }
    }

    /// Shows the supervisor that the watchdog is alive.
    pub(super) fn beat(&self) {
        self.heartbeats.fetch_add(1, Ordering::Relaxed);
        if self.is_supervised() {
            self.lifecycle.notify();
        }
    }

    #[cfg(feature = "supervisor")]
    pub(crate) fn heartbeats(&self) -> u64 {
        self.heartbeats.load(Ordering::Relaxed)
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<RequestEvent> {
        self.events.get_or_init(|| broadcast::Sender::new(KEPT_EVENTS)).subscribe()
    }

    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        self.events.get().is_some_and(|events| events.receiver_count() > 0)
    }

    pub(super) fn announce(&self, event: RequestEvent) {
        if let Some(events) = self.events.get() {
            let _ = events.send(event);
        }
    }

    pub(super) fn remember(&self, note: Arc<Note>) {
        let mut recent = self.recent_notes.lock();
        if recent.latest.len() == RECENT_NOTES {
            recent.latest.pop_front();
        }
        recent.latest.push_back(note);
        recent.total += 1;
        drop(recent);
        self.lifecycle.notify();
    }

    #[cfg_attr(not(feature = "serve"), allow(unused_variables))]
    pub(crate) fn count_note(&self, note: &Note, logged: bool) {
        #[cfg(feature = "serve")]
        self.history().add(note, logged, std::time::SystemTime::now());
    }

    /// The counts for `/notes` that no supervisor has taken.
    #[cfg(feature = "serve")]
    pub(crate) fn history(&self) -> std::sync::MutexGuard<'_, crate::note::history::History> {
        self.history.lock()
    }

    /// The recent notes after the first `seen` of all, oldest first, and how many there have been.
    #[cfg(feature = "serve")]
    pub(crate) fn notes_since(&self, seen: u64) -> (Vec<Arc<Note>>, u64) {
        let recent = self.recent_notes.lock();
        let new = usize::try_from(recent.total - seen).unwrap_or(usize::MAX);
        (recent.latest.iter().skip(recent.latest.len().saturating_sub(new)).cloned().collect(), recent.total)
    }
}

impl fmt::Debug for RequestGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestGroup").field("index", &self.index).finish_non_exhaustive()
    }
}
