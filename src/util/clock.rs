//! The clock that deadlines are kept in: nanoseconds since first use.

use std::{
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

/// A reading of [`now`], or the distance between two.
pub(crate) type Nanos = u64;

/// A time that is never reached.
pub(crate) const NEVER: Nanos = Nanos::MAX;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000 * MILLISECOND;

/// The system's monotonic clock. The processor's own counter is cheaper, but a suspend may reset it.
#[inline]
pub(crate) fn now() -> Nanos {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    nanos(ORIGIN.elapsed())
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_secs().saturating_mul(SECOND).saturating_add(duration.subsec_nanos().into())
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
