//! The clock that deadlines are kept in: nanoseconds since first use, cheap enough to read per request.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

/// A reading of [`now`], or the distance between two.
pub(crate) type Nanos = u64;

/// A time that is never reached.
pub(crate) const NEVER: Nanos = Nanos::MAX;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000 * MILLISECOND;

static CLOCK: LazyLock<(quanta::Clock, u64)> = LazyLock::new(|| {
    let clock = quanta::Clock::new();
    let origin = clock.raw();
    (clock, origin)
});

#[inline]
pub(crate) fn now() -> Nanos {
    let (clock, origin) = &*CLOCK;
    clock.delta_as_nanos(*origin, clock.raw())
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
