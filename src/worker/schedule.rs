//! When each phase of a worker's exit must end. Pure functions of its state and its settings.

use std::time::{Duration, Instant};

use crate::{config::Settings, lifecycle::LifecycleState};

/// Kept back from `stop_timeout` for the cut, the last log line and the end of the process.
pub(super) const CLOSING: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule<'a> {
    pub(super) settings: &'a Settings,
    pub(super) supervised: bool,
    pub(super) own_server: bool,
    pub(super) has_hooks: bool,
    pub(super) has_sink: bool,
}

impl Schedule<'_> {
    /// The latest time that leaves `reserved` of a stop.
    fn leaving(state: &LifecycleState, reserved: Duration, since: Instant) -> Option<Instant> {
        state.stop().map(|stop| stop.end_by.checked_sub(reserved + CLOSING).unwrap_or(since).max(since))
    }

    fn for_flush(&self) -> Duration {
        if self.has_sink { self.settings.flush_timeout } else { Duration::ZERO }
    }

    fn for_hooks_and_flush(&self) -> Duration {
        self.for_flush() + if self.has_hooks { self.settings.hook_timeout } else { Duration::ZERO }
    }

    /// When a worker that retired at `since` stops accepting; `None` while it waits for a successor.
    pub(super) fn drain_at(&self, state: &LifecycleState, since: Instant) -> Option<Instant> {
        // A worker that serves nobody waits for no successor.
        let serves = state.has_booted() && !state.is_unresponsive();
        if !serves || state.is_drained() || state.is_relieved() || state.is_hurried() {
            return Some(since);
        }
        match state.stop() {
            Some(stop) => Self::leaving(state, self.for_hooks_and_flush(), since).min(Some(stop.drain_at)),
            None if self.supervised => None,
            // With no supervisor, the whole server stops.
            None => Some(since + self.settings.shutdown_delay),
        }
    }

    /// When a drain that began at `since` is cut.
    pub(super) fn cut_at(&self, state: &LifecycleState, since: Instant) -> Instant {
        if state.is_hurried() || state.is_wedged() {
            return since;
        }
        let bound = since + self.settings.drain_timeout;
        Self::leaving(state, self.for_hooks_and_flush(), since).map_or(bound, |latest| latest.min(bound))
    }

    /// From when the server counts as drained, though requests are still waited for. A server of the
    /// application's may never say so if a thread is stuck.
    pub(super) fn server_done_at(&self, state: &LifecycleState, since: Instant) -> Option<Instant> {
        if state.is_drained() {
            return Some(since);
        }
        let stuck_since = state.stuck_since().filter(|_| !self.own_server)?;
        Some(stuck_since.max(since) + self.settings.notice_timeout)
    }

    /// When hooks that began at `since` are left behind.
    pub(super) fn hooks_end_at(&self, state: &LifecycleState, since: Instant) -> Instant {
        let bound = if state.is_hurried() { since } else { since + self.settings.hook_timeout };
        Self::leaving(state, self.for_flush(), since).map_or(bound, |latest| latest.min(bound))
    }

    /// When a flush that began at `since` is given up.
    pub(super) fn flush_ends_at(&self, state: &LifecycleState, since: Instant) -> Instant {
        let bound = since + self.settings.flush_timeout;
        state
            .stop()
            .map_or(bound, |stop| stop.end_by.checked_sub(CLOSING / 4).unwrap_or(since).clamp(since, bound))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::lifecycle::{
        Event,
        phase::{Phase, Reason},
    };

    /// The state of a worker that has served, and then seen `event`.
    fn after(event: Event, now: Instant) -> LifecycleState {
        let mut state = LifecycleState::default();
        state.handle(Phase::Booting, Event::Booted, now);
        state.handle(Phase::Serving, event, now);
        state
    }

    #[test]
    fn supervised_worker_serves_until_it_is_relieved_or_unresponsive() {
        let settings = &Settings::new();
        let schedule =
            Schedule { settings, supervised: true, own_server: true, has_hooks: true, has_sink: true };
        let now = Instant::now();
        let drain_at = |event| schedule.drain_at(&after(event, now), now);
        assert_eq!(drain_at(Event::Retire(Reason::Threshold)), None);
        assert_eq!(drain_at(Event::Relieve(Reason::Threshold)), Some(now));
        assert_eq!(drain_at(Event::Runtime { unresponsive: true, wedged: false }), Some(now));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn stop_fits_and_the_flush_is_cut_last(times in prop::array::uniform5(0..40_000u64), has_hooks: bool) {
            let [delay, drain, hooks, flush, stop] = times.map(Duration::from_millis);
            let settings = Settings::new().drain_timeout(drain).hook_timeout(hooks).flush_timeout(flush);
            let schedule = Schedule { settings: &settings, supervised: false, own_server: true, has_hooks, has_sink: true };
            let start = Instant::now();
            let state = after(Event::Stop { reason: Reason::Application, delay, within: stop }, start);

            let drain_at = schedule.drain_at(&state, start).unwrap();
            let cut_at = schedule.cut_at(&state, drain_at);
            let flush_at = schedule.hooks_end_at(&state, cut_at);
            let end = schedule.flush_ends_at(&state, flush_at);

            prop_assert!(start <= drain_at && drain_at <= cut_at && cut_at <= flush_at && flush_at <= end);
            prop_assert!(end <= start + stop);
            prop_assert!(end - flush_at == flush || flush_at == start);
        }
    }
}
