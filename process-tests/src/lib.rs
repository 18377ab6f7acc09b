//! What the process tests share: a collector, a server process, a database and a plain HTTP/1.1 client.
#![allow(missing_docs, missing_debug_implementations, reason = "only this package's tests use it")]

mod client;
mod collector;
mod postgres;
mod process;
pub mod rig;

use std::{
    sync::{Condvar, Mutex},
    time::{Duration, Instant},
};

pub use client::{CALLER_SPAN, Client, Reply, new_trace_id};
pub use collector::{Behaviour, Collector, Received, Span, plain, source_line};
pub use postgres::Postgres;
pub use process::{Launch, Server, alive, example, full_log, is_running, signal};
pub use rustix::process::Signal;

/// How long anything may take before a test fails. Nothing is meant to come close.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// The probe's first answer, for what announces no change.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A value whose changes can be waited for.
#[derive(Default)]
pub struct Watched<T>(Mutex<T>, Condvar);

impl<T> Watched<T> {
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
        self.1.notify_all();
        result
    }

    /// `None` if `find` has found nothing within [`PATIENCE`].
    pub fn wait<R>(&self, mut find: impl FnMut(&T) -> Option<R>) -> Option<R> {
        let (deadline, mut value) = (Instant::now() + PATIENCE, self.0.lock().unwrap());
        loop {
            if let Some(found) = find(&value) {
                return Some(found);
            }
            value = self.1.wait_timeout(value, deadline.checked_duration_since(Instant::now())?).unwrap().0;
        }
    }
}
