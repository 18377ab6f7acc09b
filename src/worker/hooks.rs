//! Exit hooks. Each has its thread from the moment it is added, because a process may have none to give
//! by the time it exits.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use crate::{
    lifecycle::phase::Reason,
    request::panic,
    util::{
        log,
        sync::{self, Mutex},
    },
};

/// How often a wait looks whether its deadline has been brought forward.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

struct Hook {
    name: String,
    start: mpsc::Sender<Reason>,
    ended: mpsc::Receiver<thread::Result<()>>,
}

#[derive(Clone, Default)]
pub(crate) struct Hooks(Arc<Mutex<Vec<Hook>>>);

impl Hooks {
    pub(crate) fn add<F: Future<Output = ()>>(
        &self,
        name: String,
        hook: impl FnOnce(Reason) -> F + Send + 'static,
    ) {
        self.add_blocking(name, move |reason| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("no runtime for the hook").block_on(async { hook(reason).await });
        });
    }

    pub(crate) fn add_blocking(&self, name: String, hook: impl FnOnce(Reason) + Send + 'static) {
        let (start, started) = mpsc::channel();
        let (end, ended) = mpsc::channel();
        sync::spawn("hook", move || {
            if let Ok(reason) = started.recv() {
                let _ = end.send(catch_unwind(AssertUnwindSafe(|| hook(reason))));
            }
        });
        self.0.lock().push(Hook { name, start, ended });
    }

    #[cfg(feature = "supervisor")]
    pub(crate) fn take_from(&self, other: &Self) {
        self.0.lock().append(&mut other.0.lock());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Runs the hooks, last added first. Each gets an equal share of the time still left until
    /// `deadline`, and one that overruns goes on beside the next.
    pub(crate) fn run(&self, reason: Reason, deadline: impl Fn() -> Instant) {
        let mut hooks = std::mem::take(&mut *self.0.lock());
        while let Some(Hook { name, start, ended }) = hooks.pop() {
            let started = Instant::now();
            let share = deadline().saturating_duration_since(started) / (hooks.len() as u32 + 1);
            if share.is_zero() {
                log::warn(format!("exit hook {name:?} was skipped, because no time was left"));
                continue;
            }
            let _ = start.send(reason);
            let outcome = loop {
                let left = deadline().min(started + share).saturating_duration_since(Instant::now());
                match ended.recv_timeout(left.min(POLL_INTERVAL)) {
                    Err(mpsc::RecvTimeoutError::Timeout) if !left.is_zero() => {}
                    outcome => break outcome,
                }
            };
            match outcome {
                Ok(Ok(())) => {}
                Ok(Err(payload)) => {
                    log::error(format!("exit hook {name:?} panicked: {}", panic::message(&*payload)));
                }
                Err(_) => log::error(format!(
                    "exit hook {name:?} did not finish in {:.3} s",
                    started.elapsed().as_secs_f64()
                )),
            }
        }
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.lock().iter().map(|hook| &hook.name)).finish()
    }
}
