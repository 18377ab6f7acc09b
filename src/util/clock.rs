//! The clock that deadlines are kept in: nanoseconds since first use, cheap enough to read per request.

use std::{
    sync::{LazyLock, OnceLock},
    time::{Duration, Instant, SystemTime},
};

use crate::util::sync;

/// A reading of [`now`], or the distance between two.
pub(crate) type Nanos = u64;

/// A time that is never reached.
pub(crate) const NEVER: Nanos = Nanos::MAX;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000 * MILLISECOND;

/// The processor's counter, which is cheaper to read than the system's clock, and its reading at a
/// known time. Calibrating it can take 200 ms, which no start-up should wait for.
static COUNTER: OnceLock<(quanta::Clock, u64, Nanos)> = OnceLock::new();

#[inline]
pub(crate) fn now() -> Nanos {
    match COUNTER.get() {
        Some((counter, origin, at)) => at + counter.delta_as_nanos(*origin, counter.raw()),
        None => while_calibrating(),
    }
}

#[cold]
fn while_calibrating() -> Nanos {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(|| {
        sync::spawn("clock", || {
            let counter = quanta::Clock::new();
            // In this order, a pause between the two readings sets the clock ahead and not back.
            let (origin, at) = (counter.raw(), while_calibrating());
            let _ = COUNTER.set((counter, origin, at));
        });
        Instant::now()
    });
    nanos(ORIGIN.elapsed())
}

pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

/// `None` and [`NEVER`] both mean no limit.
pub(crate) fn limit(duration: Option<Duration>) -> Nanos {
    duration.map_or(NEVER, nanos)
}

pub(crate) fn duration(limit: Nanos) -> Option<Duration> {
    (limit != NEVER).then(|| Duration::from_nanos(limit))
}

/// The wall clock, in nanoseconds since 1970.
pub(crate) fn unix_now() -> Nanos {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counter_takes_over_at_the_system_clocks_time() {
        now();
        COUNTER.wait();
        // The counter may be ahead by a pause during the takeover, but is not behind by more than its drift.
        let (system, counter) = (while_calibrating(), now());
        assert!(
            counter + system / 100 >= system && counter <= while_calibrating() + SECOND,
            "{system} {counter}"
        );
    }
}
