//! When a connection is told to close, and when it is dropped. No I/O, and the time is an argument.

use crate::util::clock::{NEVER, Nanos, SECOND};

/// How long a connection with no request lives on in a drain. Its client may have just sent one.
const GRACE: Nanos = SECOND;

/// What a connection is being used for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) http2: bool,
    /// Requests whose response has not been written whole.
    pub(super) open: usize,
    /// Those of them whose response listens for the notice.
    pub(super) listening: usize,
    /// Those of them that cannot be ended, because their body blocks the task that would do it.
    pub(super) broken: usize,
    /// The last response listened for the notice.
    pub(super) listened: bool,
    /// Watch streams that are open, or were when the notice went out.
    pub(super) watchers: usize,
    /// An HTTP/2 stream has been upgraded, and its end cannot be seen from here.
    pub(super) tunnels: bool,
    pub(super) quiet_since: Nanos,
    /// Since when a request's head has been owed.
    pub(super) head_since: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) header: Nanos,
    pub(super) idle: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Drain {
    pub(super) since: Nanos,
    pub(super) notice_until: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// Decide again by then.
    Serve(Nanos),
    /// The same, having said that no more requests are taken.
    Shutdown(Nanos),
    Close,
}

impl Usage {
    pub(super) fn new(now: Nanos) -> Self {
        Self {
            http2: false,
            open: 0,
            listening: 0,
            broken: 0,
            listened: false,
            watchers: 0,
            tunnels: false,
            quiet_since: now,
            head_since: now,
        }
    }

    /// Bytes have come in. On HTTP/2 they may be pings.
    pub(super) fn bytes_read(&mut self, now: impl FnOnce() -> Nanos) {
        if self.open == 0 && self.head_since == NEVER && !self.http2 {
            self.head_since = now();
        }
    }

    pub(super) fn decide(
        &self,
        now: Nanos,
        unflushed: bool,
        limits: Limits,
        drain: Option<Drain>,
    ) -> Decision {
        match drain {
            // Closing is the only way left to tell their clients, and waits for the other responses.
            _ if self.broken > 0 && self.broken == self.open && !unflushed => Decision::Close,
            None if self.broken > 0 => Decision::Shutdown(now + SECOND),
            Some(drain) => self.decide_in_drain(now, unflushed, drain),
            None => {
                let head = if unflushed { NEVER } else { self.head_since.saturating_add(limits.header) };
                let idle = self.open == 0 && !self.tunnels;
                let expiry =
                    if idle { head.min(self.quiet_since.saturating_add(limits.idle)) } else { NEVER };
                // No limit that starts after now can pass before this, so requests need not set a timer.
                let latest = now.saturating_add(limits.header.min(limits.idle));
                if expiry <= now { Decision::Close } else { Decision::Serve(expiry.min(latest)) }
            }
        }
    }

    fn decide_in_drain(&self, now: Nanos, unflushed: bool, drain: Drain) -> Decision {
        let (watched, late) = (self.http2 && self.watchers > 0, now >= drain.notice_until);
        if watched && !late {
            return Decision::Serve(drain.notice_until);
        }
        let busy = match late {
            true => self.open > self.listening || (unflushed && !self.listened && self.listening == 0),
            false => self.open > 0 || unflushed || self.tunnels,
        };
        let shut_down_at = if watched { drain.notice_until } else { drain.since };
        let again = match busy {
            true if late => NEVER,
            true => drain.notice_until,
            false if self.listened && !self.http2 && late => now,
            false => self.quiet_since.max(shut_down_at).saturating_add(GRACE),
        };
        // On HTTP/1.1 the next response says `Connection: close`. Winding down would close an idle
        // connection at once, and reset a request that is on its way.
        match self.http2 || self.listening > 0 {
            _ if again <= now => Decision::Close,
            true => Decision::Shutdown(again),
            false => Decision::Serve(again),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Decision::*, *};

    const LIMITS: Limits = Limits { header: 30 * SECOND, idle: 900 * SECOND };
    const DRAIN: Option<Drain> = Some(Drain { since: 100 * SECOND, notice_until: 103 * SECOND });

    fn kept_alive() -> Usage {
        Usage { head_since: NEVER, ..Usage::new(0) }
    }

    fn at(seconds: Nanos, usage: Usage, drain: Option<Drain>) -> Decision {
        usage.decide(seconds * SECOND, false, LIMITS, drain)
    }

    #[test]
    fn header_timeout_spares_a_connection_between_requests() {
        assert_eq!(at(30, Usage::new(0), None), Close);
        assert_eq!(at(30, kept_alive(), None), Serve(60 * SECOND));
        assert_eq!(at(900, kept_alive(), None), Close);
    }

    #[test]
    fn idle_connection_has_a_second_of_grace() {
        assert_eq!(at(100, kept_alive(), DRAIN), Serve(101 * SECOND));
        assert_eq!(at(101, kept_alive(), DRAIN), Close);
    }

    #[test]
    fn watching_connection_gets_no_goaway_until_the_time_is_up() {
        let watching = Usage { http2: true, watchers: 1, ..kept_alive() };
        assert_eq!(at(102, watching, DRAIN), Serve(103 * SECOND));
        assert_eq!(at(103, watching, DRAIN), Shutdown(104 * SECOND));
    }

    #[test]
    fn stalled_subscriber_is_cut_but_not_its_neighbour() {
        let stalled = Usage { open: 1, listening: 1, listened: true, ..kept_alive() };
        assert_eq!(stalled.decide(103 * SECOND, true, LIMITS, DRAIN), Close);
        assert_eq!(at(103, Usage { http2: true, open: 2, ..stalled }, DRAIN), Shutdown(NEVER));
    }
}
