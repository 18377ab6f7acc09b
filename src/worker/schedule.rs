//! When each phase of a worker's exit must end. Pure functions of its life and its settings.

use std::time::{Duration, Instant};

use crate::{Settings, lifecycle::life::Life};

/// Kept back from `stop_timeout` for the cut, the last log line and the end of the process.
pub(super) const CLOSING: Duration = Duration::from_millis(400);
/// A retiring worker whose runtime is silent this long serves nobody, and waits for no successor.
const WEDGED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule<'a> {
    pub(super) settings: &'a Settings,
    pub(super) supervised: bool,
    pub(super) has_hooks: bool,
    pub(super) has_sink: bool,
}

impl Schedule<'_> {
    /// The latest time that leaves `reserved` of a stop.
    fn leaving(life: &Life, reserved: Duration, since: Instant) -> Option<Instant> {
        life.stop.map(|stop| stop.end_by.checked_sub(reserved + CLOSING).unwrap_or(since).max(since))
    }

    fn for_flush(&self) -> Duration {
        if self.has_sink { self.settings.flush_timeout } else { Duration::ZERO }
    }

    fn for_hooks_and_flush(&self) -> Duration {
        self.for_flush() + if self.has_hooks { self.settings.hook_timeout } else { Duration::ZERO }
    }

    /// When a worker that retired at `since` stops accepting; `None` while it waits for a successor.
    pub(super) fn drain_at(&self, life: &Life, since: Instant) -> Option<Instant> {
        if life.relieved || life.hurried || life.wedged || life.silent_for >= WEDGED || !life.booted {
            return Some(since);
        }
        match life.stop {
            Some(stop) => Self::leaving(life, self.for_hooks_and_flush(), since).min(Some(stop.drain_at)),
            None if self.supervised => None,
            // With no supervisor, the whole server stops.
            None => Some(since + self.settings.shutdown_delay),
        }
    }

    /// When a drain that began at `since` is cut.
    pub(super) fn cut_at(&self, life: &Life, since: Instant) -> Instant {
        if life.hurried || life.wedged {
            return since;
        }
        let bound = since + self.settings.drain_timeout;
        Self::leaving(life, self.for_hooks_and_flush(), since).map_or(bound, |latest| latest.min(bound))
    }

    /// When the application's own server is no longer waited for, though requests still are. With a
    /// thread stuck it may never say that it has drained.
    pub(super) fn give_up_on_server_at(&self, life: &Life, since: Instant) -> Option<Instant> {
        life.stuck_since.filter(|_| !life.served).map(|stuck| stuck.max(since) + self.settings.notice_timeout)
    }

    /// When hooks that began at `since` are left behind.
    pub(super) fn hooks_end_at(&self, life: &Life, since: Instant) -> Instant {
        let bound = if life.hurried { since } else { since + self.settings.hook_timeout };
        Self::leaving(life, self.for_flush(), since).map_or(bound, |latest| latest.min(bound))
    }

    /// When a flush that began at `since` is given up.
    pub(super) fn flush_ends_at(&self, life: &Life, since: Instant) -> Instant {
        let bound = since + self.settings.flush_timeout;
        life.stop
            .map_or(bound, |stop| stop.end_by.checked_sub(CLOSING / 4).unwrap_or(since).clamp(since, bound))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::lifecycle::phase::{Phase, Reason};

    fn serving() -> Life {
        let mut life = Life::default();
        life.advance(Phase::Serving);
        life
    }

    #[test]
    fn supervised_worker_serves_until_it_is_relieved_or_wedged() {
        let schedule =
            Schedule { settings: &Settings::new(), supervised: true, has_hooks: true, has_sink: true };
        let now = Instant::now();
        assert_eq!(schedule.drain_at(&serving(), now), None);
        assert_eq!(schedule.drain_at(&Life { relieved: true, ..serving() }, now), Some(now));
        assert_eq!(schedule.drain_at(&Life { silent_for: WEDGED, ..serving() }, now), Some(now));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn stop_fits_and_the_flush_is_cut_last(times in prop::array::uniform5(0..40_000u64), has_hooks: bool) {
            let [delay, drain, hooks, flush, stop] = times.map(Duration::from_millis);
            let settings = Settings::new().drain_timeout(drain).hook_timeout(hooks).flush_timeout(flush);
            let schedule = Schedule { settings: &settings, supervised: false, has_hooks, has_sink: true };
            let (mut life, start) = (serving(), Instant::now());
            life.stop(Reason::Application, start, delay, stop);

            let drain_at = schedule.drain_at(&life, start).unwrap();
            let cut_at = schedule.cut_at(&life, drain_at);
            let flush_at = schedule.hooks_end_at(&life, cut_at);
            let end = schedule.flush_ends_at(&life, flush_at);

            prop_assert!(start <= drain_at && drain_at <= cut_at && cut_at <= flush_at && flush_at <= end);
            prop_assert!(end <= start + stop);
            prop_assert!(end - flush_at == flush || flush_at == start);
        }
    }
}
