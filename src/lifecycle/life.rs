//! The facts that decide how a worker's life goes on.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::phase::{Phase, Reason, Status};
use crate::note::Note;

/// How many notes `/status` shows.
pub(crate) const RECENT_NOTES: usize = 20;

#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "supervisor"), allow(dead_code))]
pub(crate) struct Life {
    /// Goes up with every change.
    pub(crate) revision: u64,
    pub(crate) status: Status,
    /// Whether it has ever served.
    pub(crate) booted: bool,
    pub(crate) boot_error: Option<String>,
    /// The whole server stops.
    pub(crate) stop: Option<Stop>,
    /// The application has asked that the supervisor stop it.
    pub(crate) wants_stop: bool,
    /// Goes up each time the application asks for the whole server's state.
    pub(crate) status_wanted: u64,
    /// The server accepts no more, and has no connection that `Hold`s do not account for.
    pub(crate) drained: bool,
    /// The supervisor has a successor ready, or wants none.
    pub(crate) relieved: bool,
    /// A supervisor will deliver what is left in the recorder.
    pub(crate) has_heir: bool,
    /// A second INT: skip to the flush.
    pub(crate) hurried: bool,
    /// How long the runtime has run no task.
    pub(crate) silent_for: Duration,
    /// The runtime has been silent for `stuck_timeout`, and no request's deadline explains it.
    pub(crate) wedged: bool,
    pub(crate) stuck_since: Option<Instant>,
    /// Our own server runs this worker, and accounts for each connection.
    pub(crate) served: bool,
    /// Lastwords may end the process.
    pub(crate) owns_process: bool,
    /// How many of the application's readiness checks fail.
    pub(crate) failing_checks: usize,
    /// The supervisor's latest request for fresh figures.
    pub(crate) poll: u64,
    /// Goes up each time the watchdog shows that it is alive.
    pub(crate) beats: u64,
    /// When subscribers to the notice are no longer waited for.
    pub(crate) notice_until: Option<Instant>,
    pub(crate) flush_started: Option<Instant>,
    /// The latest notes, and how many there have been.
    pub(crate) notes: VecDeque<Arc<Note>>,
    pub(crate) noted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stop {
    pub(crate) drain_at: Instant,
    /// When the process must be gone.
    pub(crate) end_by: Instant,
}

impl Life {
    pub(crate) fn advance(&mut self, phase: Phase) {
        self.booted |= phase == Phase::Serving && self.status.phase == Phase::Booting;
        self.status.phase = self.status.phase.max(phase);
    }

    pub(crate) fn retire(&mut self, reason: Reason) {
        self.status.reason.get_or_insert(reason);
        self.advance(Phase::Retiring);
    }

    /// Stops the whole server. A later stop can only bring the times forward.
    pub(crate) fn stop(&mut self, reason: Reason, now: Instant, delay: Duration, within: Duration) {
        let asked = Stop { drain_at: now + delay, end_by: now + within };
        let earlier = self.stop.unwrap_or(asked);
        self.stop = Some(Stop {
            drain_at: asked.drain_at.min(earlier.drain_at),
            end_by: asked.end_by.min(earlier.end_by),
        });
        self.retire(reason);
    }

    /// How much longer subscribers to the notice are waited for.
    #[cfg(feature = "axum")]
    pub(crate) fn notice_left(&self) -> Duration {
        self.notice_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn remember(&mut self, note: Arc<Note>) {
        if self.notes.len() == RECENT_NOTES {
            self.notes.pop_front();
        }
        self.notes.push_back(note);
        self.noted += 1;
    }
}
