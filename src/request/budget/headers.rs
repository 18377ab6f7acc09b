//! The request headers that say something about time.

use crate::util::clock::{MILLISECOND, Nanos, SECOND};

/// 2001-09-09, since when a Unix time has had ten digits. An earlier stamp is garbage.
const EARLIEST: Nanos = 1_000_000_000 * SECOND;

/// How long a request has queued, by its `X-Request-Start` and the Unix time `now`.
///
/// The unit is told by the number of digits: seconds, milliseconds, microseconds or nanoseconds.
/// `None` for a stamp that is garbled or in the future.
pub(crate) fn queued(stamp: &[u8], now: Nanos) -> Option<Nanos> {
    // Of a list, the first entry is the outermost proxy's. Apache may add `D=` after a space.
    let stamp = str::from_utf8(stamp).ok()?.trim_start().split([',', ';', ' ', '\t']).next()?;
    let stamp = stamp.strip_prefix("t=").unwrap_or(stamp);
    let (whole, fraction) = stamp.split_once('.').unwrap_or((stamp, ""));
    let (seconds, rest) = whole.split_at_checked(10)?;
    let unit = match rest.len() {
        0 => SECOND,
        3 => MILLISECOND,
        // HAProxy's `%[date()]%[date_us()]` does not pad the microseconds to six digits.
        1..=6 => 1_000,
        9 => 1,
        _ => return None,
    };
    if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let places = std::iter::successors(Some(unit / 10), |place| Some(place / 10));
    let fraction: Nanos =
        fraction.bytes().zip(places).map(|(digit, place)| Nanos::from(digit - b'0') * place).sum();
    // Ten digits of seconds and less than one more fit in 64 bits of nanoseconds.
    let at = seconds.parse::<Nanos>().ok()? * SECOND + rest.parse::<Nanos>().unwrap_or(0) * unit + fraction;
    now.checked_sub(at).filter(|_| at >= EARLIEST)
}

/// A `grpc-timeout`: at most eight digits, and a unit.
pub(crate) fn grpc_timeout(value: &[u8]) -> Option<Nanos> {
    let (unit, digits) = value.trim_ascii().split_last()?;
    let unit = match unit {
        b'H' => 3600 * SECOND,
        b'M' => 60 * SECOND,
        b'S' => SECOND,
        b'm' => MILLISECOND,
        b'u' => 1_000,
        b'n' => 1,
        _ => return None,
    };
    if digits.len() > 8 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    Some(str::from_utf8(digits).ok()?.parse::<Nanos>().ok()?.saturating_mul(unit))
}
