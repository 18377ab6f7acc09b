//! Limits on what a storm of notes may cost each second.

use crate::util::{
    clock::{self, Nanos, SECOND},
    log,
    sync::Mutex,
};

const STACKS_A_SECOND: usize = 50;
const RECORDS_A_SECOND: usize = 20;
/// The second half of these is kept for samples that are urgent.
const SAMPLES_A_SECOND: usize = 1000;

#[derive(Debug, Default)]
struct Cap {
    since: Nanos,
    used: usize,
}

impl Cap {
    fn take(&mut self, count: usize, most: usize) -> bool {
        let now = clock::now();
        if self.used == 0 || now.saturating_sub(self.since) >= SECOND {
            *self = Self { since: now, used: 0 };
        }
        let allowed = self.used < most;
        if allowed {
            self.used += count;
        }
        allowed
    }
}

/// What a client can cause is capped apart from the server's own faults, so that it cannot use up their share.
#[derive(Debug, Default)]
pub(crate) struct Caps {
    stacks: Mutex<[Cap; 2]>,
    records: Mutex<[Cap; 2]>,
    samples: Mutex<Cap>,
    left_out: Mutex<u64>,
}

impl Caps {
    pub(super) fn allows_stack(&self, server_fault: bool) -> bool {
        self.stacks.lock()[usize::from(server_fault)].take(1, STACKS_A_SECOND)
    }

    pub(super) fn allows_sample(&self, urgent: bool) -> bool {
        self.samples.lock().take(1, if urgent { SAMPLES_A_SECOND } else { SAMPLES_A_SECOND / 2 })
    }

    /// Counts the samples of a request's children, which go with one that was allowed.
    pub(super) fn charge_samples(&self, count: usize) {
        self.samples.lock().take(count, usize::MAX);
    }

    pub(super) fn allows_record(&self, server_fault: bool) -> bool {
        let allowed = self.records.lock()[usize::from(server_fault)].take(1, RECORDS_A_SECOND);
        *self.left_out.lock() += u64::from(!allowed);
        allowed
    }

    /// Logs how many records were left out since the last call, if any were.
    pub(crate) fn log_left_out(&self) {
        let count = std::mem::take(&mut *self.left_out.lock());
        if count > 0 {
            log::warn(format!(
                "{count} more notes were left out of the log; the cap is {RECORDS_A_SECOND} a second"
            ));
        }
    }
}
