//! The settings that can change while a worker runs, readable without a lock.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{
    Error, Settings,
    util::{
        clock,
        clock::{NEVER, Nanos},
        sync::Mutex,
    },
};

/// Relaxed throughout: each value stands alone, and a request may see either side of a change.
#[derive(Debug, Default)]
pub(crate) struct Value(AtomicU64);

impl Value {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }
}

/// Times are [`NEVER`] where a setting is off.
#[derive(Debug, Default)]
pub(crate) struct Live {
    settings: Mutex<Settings>,
    pub(crate) service_timeout: Value,
    pub(crate) slow_after: Value,
    pub(crate) stall_timeout: Value,
    pub(crate) wait_timeout: Value,
    pub(crate) timeout_window: Value,
    wait_overtime: Value,
    service_past_wait: Value,
    term_on_timeout: Value,
}

impl Live {
    pub(crate) fn new(settings: &Settings) -> Self {
        let live = Self { settings: Mutex::new(settings.clone()), ..Self::default() };
        live.publish(settings);
        live
    }

    pub(crate) fn change(&self, name: &str, value: &str) -> Result<(), Error> {
        let mut settings = self.settings.lock();
        settings.change(name, value)?;
        self.publish(&settings);
        Ok(())
    }

    fn publish(&self, settings: &Settings) {
        self.service_timeout.set(clock::limit(settings.service_timeout));
        self.slow_after.set(clock::limit(settings.slow_after));
        self.stall_timeout.set(clock::limit(settings.stall_timeout));
        self.wait_timeout.set(clock::limit(settings.wait_timeout));
        self.timeout_window.set(clock::limit(settings.timeout_window));
        self.wait_overtime.set(clock::nanos(settings.wait_overtime));
        self.service_past_wait.set(settings.service_past_wait.into());
        self.term_on_timeout.set(settings.term_on_timeout.unwrap_or(0));
    }

    pub(crate) fn threshold(&self) -> Option<u64> {
        Some(self.term_on_timeout.get()).filter(|count| *count > 0)
    }

    /// The most that a request which has queued for `wait` may be granted; `None` if it has expired.
    pub(crate) fn after_waiting(&self, wait: Nanos, has_body: bool) -> Option<Nanos> {
        let overtime = if has_body { self.wait_overtime.get() } else { 0 };
        let left =
            self.wait_timeout.get().saturating_add(overtime).checked_sub(wait).filter(|left| *left > 0)?;
        Some(if self.service_past_wait.get() == 0 { left } else { NEVER })
    }
}
