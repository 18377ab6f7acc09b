//! The facts that decide how a worker goes on, and the events that change them. No I/O, and the time is
//! an argument.

use std::time::{Duration, Instant};

use super::phase::{Phase, Reason};

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "supervisor"), allow(dead_code))]
pub(crate) enum Event {
    Booted,
    BootFailed(String),
    /// The worker asks to be replaced.
    Retire(Reason),
    /// The supervisor has a successor ready, or wants none.
    Relieve(Reason),
    /// The whole server stops: it serves on for `delay`, and is gone `within` that long.
    Stop {
        reason: Reason,
        delay: Duration,
        within: Duration,
    },
    /// A second INT: skip to the flush.
    Hurry,
    /// A thread or the whole runtime has not come back within `stuck_timeout`.
    Stuck,
    /// It has outgrown `max_memory`, which retires it.
    Oversized,
    /// How the runtime answers the watchdog.
    Runtime {
        unresponsive: bool,
        wedged: bool,
    },
    /// The drain begins, and subscribers to the notice are waited for this long.
    BeginDrain(Duration),
    /// The server accepts no more, and has no connection that a `Hold` does not account for.
    Drained,
    BeginHooks,
    BeginFlush,
    Exit,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LifecycleState {
    boot: Boot,
    /// `Some` from retiring on. The first reason is kept.
    reason: Option<Reason>,
    stop: Option<Stop>,
    relieved: bool,
    hurried: bool,
    drained: bool,
    unresponsive: bool,
    wedged: bool,
    oversized: bool,
    stuck_since: Option<Instant>,
    notice_until: Option<Instant>,
    flush_started: Option<Instant>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Boot {
    #[default]
    Pending,
    Done,
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stop {
    pub(crate) drain_at: Instant,
    /// When the process must be gone.
    pub(crate) end_by: Instant,
}

impl LifecycleState {
    /// Returns the next phase, which is never an earlier one.
    pub(crate) fn handle(&mut self, phase: Phase, event: Event, now: Instant) -> Phase {
        let next = match event {
            Event::Booted => {
                if phase == Phase::Booting {
                    self.boot = Boot::Done;
                }
                Phase::Serving
            }
            Event::BootFailed(error) => {
                self.boot = Boot::Failed(error);
                self.drained = true;
                self.retire(Reason::BootFailed)
            }
            Event::Retire(reason) => self.retire(reason),
            Event::Relieve(reason) => {
                self.relieved = true;
                self.retire(reason)
            }
            Event::Stop { reason, delay, within } => {
                // A later stop can only bring the times forward.
                let stop = self.stop.get_or_insert(Stop { drain_at: now + delay, end_by: now + within });
                stop.drain_at = stop.drain_at.min(now + delay);
                stop.end_by = stop.end_by.min(now + within);
                self.retire(reason)
            }
            Event::Hurry => {
                self.hurried = true;
                phase
            }
            Event::Stuck => {
                self.stuck_since.get_or_insert(now);
                phase
            }
            Event::Oversized => {
                self.oversized = true;
                self.retire(Reason::Memory)
            }
            Event::Runtime { unresponsive, wedged } => {
                self.unresponsive = unresponsive;
                self.wedged = wedged;
                phase
            }
            Event::BeginDrain(notice_timeout) => {
                self.notice_until = Some(now + notice_timeout);
                Phase::Draining
            }
            Event::Drained => {
                self.drained = true;
                phase
            }
            Event::BeginHooks => Phase::Exiting,
            Event::BeginFlush => {
                self.flush_started = Some(now);
                phase
            }
            Event::Exit => Phase::Exited,
        };
        phase.max(next)
    }

    fn retire(&mut self, reason: Reason) -> Phase {
        self.reason.get_or_insert(reason);
        Phase::Retiring
    }

    /// Whether it has ever served.
    pub(crate) fn has_booted(&self) -> bool {
        self.boot == Boot::Done
    }

    pub(crate) fn boot_error(&self) -> Option<&str> {
        match &self.boot {
            Boot::Failed(error) => Some(error),
            _ => None,
        }
    }

    pub(crate) fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// `Some` if the whole server stops.
    pub(crate) fn stop(&self) -> Option<Stop> {
        self.stop
    }

    pub(crate) fn is_relieved(&self) -> bool {
        self.relieved
    }

    pub(crate) fn is_hurried(&self) -> bool {
        self.hurried
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.drained
    }

    /// Whether the runtime has run no task for so long that the worker is not ready.
    pub(crate) fn is_unresponsive(&self) -> bool {
        self.unresponsive
    }

    /// Whether that has lasted for `stuck_timeout`, and no request's deadline explains it.
    pub(crate) fn is_wedged(&self) -> bool {
        self.wedged
    }

    /// Whether it gets worse by serving on, whatever it first retired for.
    #[cfg(feature = "supervisor")]
    pub(crate) fn needs_successor_soon(&self) -> bool {
        self.oversized || self.stuck_since.is_some()
    }

    pub(crate) fn stuck_since(&self) -> Option<Instant> {
        self.stuck_since
    }

    /// When subscribers to the notice are no longer waited for.
    pub(crate) fn notice_until(&self) -> Option<Instant> {
        self.notice_until
    }

    #[cfg(feature = "axum")]
    pub(crate) fn notice_left(&self) -> Duration {
        self.notice_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn flush_started(&self) -> Option<Instant> {
        self.flush_started
    }

    /// The process's exit status. A worker that nobody stopped and nobody replaces fails, so that it is
    /// started again.
    pub(crate) fn exit_status(&self) -> u8 {
        u8::from(self.boot_error().is_some() || !(self.stop.is_some() || self.relieved))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(events: impl IntoIterator<Item = Event>, now: Instant) -> (Phase, LifecycleState) {
        let mut state = LifecycleState::default();
        let phase = events.into_iter().fold(Phase::Booting, |phase, event| state.handle(phase, event, now));
        (phase, state)
    }

    #[test]
    fn phases_only_go_forward_and_the_first_reason_is_kept() {
        let events = [
            Event::Booted,
            Event::Retire(Reason::Threshold),
            Event::BeginDrain(Duration::ZERO),
            Event::Relieve(Reason::Application),
        ];
        let (phase, state) = after(events, Instant::now());
        assert_eq!((phase, state.reason()), (Phase::Draining, Some(Reason::Threshold)));
    }

    #[test]
    fn worker_that_retired_while_booting_has_not_booted() {
        let (phase, state) = after([Event::Retire(Reason::Application), Event::Booted], Instant::now());
        assert_eq!((phase, state.has_booted()), (Phase::Retiring, false));
    }

    #[test]
    fn later_stop_can_only_bring_the_times_forward() {
        let (now, seconds) = (Instant::now(), Duration::from_secs);
        let stop = |delay, within| Event::Stop {
            reason: Reason::Application,
            delay: seconds(delay),
            within: seconds(within),
        };
        let (_, state) = after([stop(5, 20), stop(0, 28)], now);
        assert_eq!(state.stop(), Some(Stop { drain_at: now, end_by: now + seconds(20) }));
    }
}
