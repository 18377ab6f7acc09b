//! A worker's count of timeouts.

use std::collections::VecDeque;

use crate::util::clock::{NEVER, Nanos};

#[derive(Debug, Default)]
pub(crate) struct Tally {
    total: u64,
    /// When the latest were, while there is a window; never more than the threshold.
    recent: VecDeque<Nanos>,
    tripped: bool,
}

impl Tally {
    /// Counts a timeout. True for the one that reaches `threshold`, and for no later one.
    pub(crate) fn count(&mut self, now: Nanos, threshold: Option<u64>, window: Nanos) -> bool {
        self.total += 1;
        let Some(threshold) = threshold.filter(|_| !self.tripped) else { return false };
        if window != NEVER {
            // Threads may come here in another order than they read the clock.
            self.recent.push_back(self.recent.back().map_or(now, |latest| now.max(*latest)));
            let stale = self.recent.partition_point(|at| now.saturating_sub(*at) > window);
            self.recent.drain(..stale);
        }
        self.tripped = self.standing(window) >= threshold;
        self.tripped
    }

    /// Whether one of the timeouts being handled right now may be the one that retires the worker.
    pub(crate) fn is_near(&self, threshold: Option<u64>, window: Nanos) -> bool {
        /// More than the threads that can be between taking a stack and counting.
        const AT_ONCE: u64 = 16;
        !self.tripped && threshold.is_some_and(|threshold| self.standing(window) + AT_ONCE >= threshold)
    }

    pub(crate) fn total(&self) -> u64 {
        self.total
    }

    fn standing(&self, window: Nanos) -> u64 {
        if window == NEVER { self.total } else { self.recent.len() as u64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nth_timeout_trips() {
        let mut tally = Tally::default();
        let trips: Vec<_> = (0..5).map(|now| tally.count(now, Some(3), NEVER)).collect();
        assert_eq!(trips, [false, false, true, false, false]);
        assert_eq!(tally.total, 5);
    }

    #[test]
    fn timeouts_older_than_the_window_do_not_count() {
        let mut tally = Tally::default();
        let trips: Vec<_> = [0, 11, 22, 30].map(|now| tally.count(now, Some(2), 10)).into();
        assert_eq!(trips, [false, false, false, true]);
    }
}
