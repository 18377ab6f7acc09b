//! Limits on what a storm of notes may cost each second.

use crate::util::{
    clock,
    clock::{Nanos, SECOND},
    sync::Mutex,
};

const STACKS_A_SECOND: u32 = 50;
const RECORDS_A_SECOND: u32 = 20;

#[derive(Debug, Default)]
struct Cap {
    since: Nanos,
    used: u32,
}

impl Cap {
    fn allows(&mut self, most: u32) -> bool {
        let now = clock::now();
        if now.saturating_sub(self.since) >= SECOND {
            *self = Self { since: now, used: 0 };
        }
        self.used = self.used.saturating_add(1);
        self.used <= most
    }
}

/// What a client can cause is capped apart from what is `grave`, so that it cannot use up the other's share.
#[derive(Debug, Default)]
pub(crate) struct Caps {
    stacks: Mutex<[Cap; 2]>,
    records: Mutex<[Cap; 2]>,
    left_out: Mutex<u64>,
}

impl Caps {
    pub(crate) fn allows_stack(&self, grave: bool) -> bool {
        self.stacks.lock()[usize::from(grave)].allows(STACKS_A_SECOND)
    }

    pub(crate) fn allows_record(&self, grave: bool) -> bool {
        let allowed = self.records.lock()[usize::from(grave)].allows(RECORDS_A_SECOND);
        *self.left_out.lock() += u64::from(!allowed);
        allowed
    }

    /// Logs how many records were left out since the last call, if any were.
    pub(crate) fn log_left_out(&self) {
        let count = std::mem::take(&mut *self.left_out.lock());
        if count > 0 {
            crate::util::log::warn(format!(
                "{count} more notes were left out of the log; the cap is {RECORDS_A_SECOND} a second"
            ));
        }
    }

    pub(crate) fn has_left_out(&self) -> bool {
        *self.left_out.lock() > 0
    }
}
