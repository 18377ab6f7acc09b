//! How long a task that was woken for its last poll is waited for. Giving up costs the note its stack.

use super::TICK;
use crate::util::clock::{MILLISECOND, Nanos, SECOND};

/// How long a busy machine or a CPU quota may keep a thread from running. Such a thread looks blocked.
pub(super) const BUSY_MACHINE: Nanos = 250 * MILLISECOND;
/// The wait while requests hold every thread.
pub(super) const SHORTEST: Nanos = 2 * TICK;
/// A poll this long is taken to hold its thread.
pub(super) const HELD: Nanos = 100 * MILLISECOND;
/// The wait while other requests run and a thread is blocked, in whose own queue the task may be
/// trapped (tokio#4941).
const TRAPPED: Nanos = SECOND;
/// The wait whatever the threads do. The task may be on another runtime, or nobody polls its future.
const LONGEST: Nanos = 5 * SECOND;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Waiting {
    /// Since the task was woken.
    pub(super) waited: Nanos,
    /// Since any thread entered or left a request.
    pub(super) still_for: Nanos,
    /// Some poll has outlasted a tick.
    pub(super) any_blocked: bool,
    /// Requests hold as many threads as the runtime has.
    pub(super) all_held: bool,
}

pub(super) fn is_starved(Waiting { waited, still_for, any_blocked, all_held }: Waiting) -> bool {
    let patience = if all_held { SHORTEST } else { BUSY_MACHINE };
    waited.min(still_for) >= patience || waited >= if any_blocked { TRAPPED } else { LONGEST }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many milliseconds the watchdog gives up.
    fn patience(moving: bool, any_blocked: bool, all_held: bool) -> Option<u64> {
        (0..60_000).find(|waited| {
            let waited = waited * MILLISECOND;
            is_starved(Waiting { waited, still_for: if moving { 0 } else { waited }, any_blocked, all_held })
        })
    }

    #[test]
    fn only_a_runtime_whose_threads_are_all_held_is_given_up_on_at_once() {
        assert_eq!(patience(false, true, true), Some(10));
        assert_eq!(patience(false, true, false), Some(250));
    }

    #[test]
    fn task_that_is_never_polled_is_given_up_on_although_others_run() {
        assert_eq!(patience(true, true, false), Some(1_000));
        assert_eq!(patience(true, false, false), Some(5_000));
    }
}
