//! When to try again after a failed export, and which outcomes are worth a warning.

use std::{
    mem::{self, Discriminant},
    time::{Duration, Instant},
};

use crate::otel::otlp::{Outcome, Signal};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// A flush has little time, so it tries more often.
const FLUSH_BACKOFF: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Retries {
    signal: Signal,
    /// Failed attempts in a row, and when the last one was.
    failures: u32,
    failed_at: Option<Instant>,
    jitter: f64,
    /// The collector's own `Retry-After`.
    not_before: Option<Instant>,
    /// The kinds of outcome that have been warned of since the last plain success.
    warned: Vec<Discriminant<Outcome>>,
}

impl Retries {
    pub(crate) fn new(signal: Signal) -> Self {
        Self { signal, failures: 0, failed_at: None, jitter: 1.0, not_before: None, warned: Vec::new() }
    }

    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// `None` unless the last attempt failed.
    pub(crate) fn retry_at(&self, flushing: bool) -> Option<Instant> {
        let longest = if flushing { FLUSH_BACKOFF } else { LONGEST_BACKOFF };
        let backoff = FIRST_BACKOFF.saturating_mul(1 << self.failures.checked_sub(1)?.min(16)).min(longest);
        self.failed_at.map(|at| at + backoff.mul_f64(self.jitter)).max(self.not_before)
    }

    /// Whether the last attempt failed, and that was after `since`.
    pub(crate) fn failed_after(&self, since: Instant) -> bool {
        self.failed_at.is_some_and(|at| at > since)
    }

    /// Whether the collector has asked to be left alone until after `deadline`.
    pub(crate) fn is_held_past(&self, deadline: Instant) -> bool {
        self.not_before.is_some_and(|at| at > deadline)
    }

    /// Takes note of an attempt. Returns a warning once for a run of like outcomes: each warning is
    /// itself a log record to export.
    pub(crate) fn record(&mut self, outcome: &Outcome) -> Option<String> {
        if let Outcome::Retry { after, .. } = outcome {
            let now = Instant::now();
            self.failures += 1;
            self.failed_at = Some(now);
            self.jitter = 0.5 + fastrand::f64() / 2.0;
            self.not_before = after.map(|after| now + after);
        } else {
            *self = Self { warned: mem::take(&mut self.warned), ..Self::new(self.signal) };
        }
        if *outcome == Outcome::ACCEPTED {
            self.warned.clear();
            return None;
        }
        if self.warned.contains(&mem::discriminant(outcome)) {
            return None;
        }
        self.warned.push(mem::discriminant(outcome));
        let records = self.signal.records();
        Some(match outcome {
            Outcome::Accepted { rejected: 0, message } => {
                format!("the collector took {records} with a warning: {message}")
            }
            Outcome::Accepted { rejected, message } => {
                format!("the collector rejected {rejected} {records}: {message}")
            }
            Outcome::Retry { why, .. } => {
                format!("{records} cannot be delivered, and are kept for another try: {why}")
            }
            Outcome::TooLarge { why } => {
                format!("a batch of {records} was too large, and is sent in parts: {why}")
            }
            Outcome::Refused { why } => format!(
                "the collector refused a batch of {records}: {why}; if it takes none, set OTEL_{}_EXPORTER=none",
                self.signal.upper()
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long after a failure, with this `Retry-After`, the next try comes at the latest.
    fn fail(retries: &mut Retries, after: Option<Duration>, flushing: bool) -> u128 {
        retries.record(&Outcome::Retry { after, answered: true, why: String::new() });
        retries.jitter = 1.0;
        (retries.retry_at(flushing).unwrap() - retries.failed_at.unwrap()).as_millis()
    }

    #[test]
    fn retries_slow_down_until_a_batch_is_taken() {
        let mut retries = Retries::new(Signal::Traces);
        let waits = [(); 8].map(|()| fail(&mut retries, None, false));
        assert_eq!(waits, [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        retries.record(&Outcome::ACCEPTED);
        assert_eq!((retries.retry_at(false), fail(&mut retries, None, false)), (None, 100));
    }

    #[test]
    fn flush_tries_more_often_but_not_before_the_collector_allows() {
        let mut retries = Retries { failures: 9, ..Retries::new(Signal::Traces) };
        assert_eq!(fail(&mut retries, None, true), 250);
        assert_eq!(fail(&mut retries, Some(Duration::from_secs(7)), true), 7000);
    }

    #[test]
    fn a_run_of_like_outcomes_is_warned_of_once() {
        let mut retries = Retries::new(Signal::Logs);
        let refused = || Outcome::Refused { why: "404".into() };
        let outcomes = [refused(), refused(), Outcome::ACCEPTED, refused()];
        assert_eq!(outcomes.map(|outcome| retries.record(&outcome).is_some()), [true, false, false, true]);
    }
}
