//! When a connection is told to close, and when it is dropped. No I/O, and the time is an argument.

use crate::util::clock::{NEVER, Nanos, SECOND};

/// How long a connection with no request lives on in a drain. Its client may have just sent one.
const GRACE: Nanos = SECOND;
/// How often the output is looked at in one `idle_timeout`.
const LOOKS: Nanos = 8;

/// What a connection is being used for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    http2: bool,
    /// Requests whose response has not been written whole.
    open: usize,
    /// Those of them whose response listens for the notice.
    listening: usize,
    /// The last response listened for the notice.
    listened: bool,
    /// Watch streams that are open, or were when the notice went out.
    watchers: usize,
    /// An HTTP/2 stream has been upgraded, and its end cannot be seen from here.
    tunnels: bool,
    /// hyper has let go of the connection. If it is still open, the application has it.
    upgraded: bool,
    /// When a response last ended, or was last seen to move through a full socket.
    quiet_since: Nanos,
    /// Since when a request's head has been owed.
    head_since: Nanos,
    /// Since when the client has taken nothing from a full socket.
    blocked_since: Nanos,
}

/// What a response listens for the shutdown notice for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subscription {
    #[default]
    None,
    Response,
    /// It is a watch stream.
    Connection,
}

/// How a socket's output has fared since it was last looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Output {
    /// No write has had to wait.
    Unhindered,
    Moving,
    Blocked,
}

/// How many of the open HTTP/2 responses can be ended only by closing their connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stuck {
    None,
    Some,
    All,
}

impl Stuck {
    pub(super) fn of(each: impl Iterator<Item = bool>) -> Self {
        let each = each.map(|stuck| if stuck { Self::All } else { Self::None });
        each.reduce(|one, other| if one == other { one } else { Self::Some }).unwrap_or(Self::None)
    }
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
        Self { quiet_since: now, head_since: now, blocked_since: NEVER, ..Self::default() }
    }

    #[inline]
    pub(super) fn request_began(&mut self, http2: bool) {
        self.http2 = http2;
        self.open += 1;
        self.listened = false;
        self.head_since = NEVER;
    }

    pub(super) fn response_began(&mut self, subscription: Subscription, tunnel: bool) {
        self.listening += usize::from(subscription != Subscription::None);
        self.listened |= subscription != Subscription::None;
        self.watchers += usize::from(subscription == Subscription::Connection);
        self.tunnels |= tunnel;
    }

    #[inline]
    pub(super) fn request_ended(&mut self, subscription: Subscription, draining: bool, now: Nanos) {
        self.open -= 1;
        self.listening -= usize::from(subscription != Subscription::None);
        self.watchers -= usize::from(subscription == Subscription::Connection && !draining);
        self.quiet_since = now;
    }

    pub(super) fn observe(&mut self, output: Output, now: Nanos) {
        match output {
            Output::Unhindered => self.blocked_since = NEVER,
            Output::Moving => {
                self.blocked_since = now;
                self.quiet_since = now;
            }
            Output::Blocked => self.blocked_since = self.blocked_since.min(now),
        }
    }

    pub(super) fn leave_http(&mut self) {
        self.upgraded = true;
    }

    pub(super) fn is_upgraded(&self) -> bool {
        self.upgraded
    }

    pub(super) fn is_http2(&self) -> bool {
        self.http2
    }

    pub(super) fn open(&self) -> usize {
        self.open
    }

    /// Whether it is new, or part of a head has come.
    pub(super) fn owes_head(&self) -> bool {
        self.head_since != NEVER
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
        stuck: Stuck,
        limits: Limits,
        drain: Option<Drain>,
    ) -> Decision {
        match drain {
            // Closing is the only way left to tell their clients, and waits for the other responses.
            _ if stuck == Stuck::All && !unflushed && !self.tunnels => Decision::Close,
            _ if now >= self.blocked_since.saturating_add(limits.idle) => Decision::Close,
            Some(drain) => self.decide_in_drain(now, unflushed, drain),
            None if stuck != Stuck::None => Decision::Shutdown(now + SECOND),
            None => {
                let head = if unflushed { NEVER } else { self.head_since.saturating_add(limits.header) };
                let idle = self.open == 0 && !self.tunnels;
                let expiry =
                    if idle { head.min(self.quiet_since.saturating_add(limits.idle)) } else { NEVER };
                // No limit that starts after now can pass before this, so requests need not set a timer.
                let latest = now.saturating_add(limits.header.min(limits.idle / LOOKS));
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
        usage.decide(seconds * SECOND, false, Stuck::None, LIMITS, drain)
    }

    #[test]
    fn header_timeout_spares_a_connection_between_requests() {
        assert_eq!(at(30, Usage::new(0), None), Close);
        assert_eq!(at(30, kept_alive(), None), Serve(60 * SECOND));
        assert_eq!(at(900, kept_alive(), None), Close);
    }

    #[test]
    fn full_socket_is_idle_only_from_when_it_last_moved() {
        let mut usage = Usage { open: 1, ..kept_alive() };
        usage.observe(Output::Moving, 800 * SECOND);
        usage.observe(Output::Blocked, 1000 * SECOND);
        assert_eq!(at(1000, usage, None), Serve(1030 * SECOND));
        assert_eq!(at(1700, usage, None), Close);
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
        assert_eq!(stalled.decide(103 * SECOND, true, Stuck::None, LIMITS, DRAIN), Close);
        assert_eq!(at(103, Usage { http2: true, open: 2, ..stalled }, DRAIN), Shutdown(NEVER));
    }
}
