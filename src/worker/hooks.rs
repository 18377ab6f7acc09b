//! Exit hooks.

use std::{fmt, sync::Arc, time::Instant};

use crate::{
    lifecycle::phase::Reason,
    request::panic,
    util::{
        log,
        sync::{Detached, Mutex},
    },
};

type Hook = Box<dyn FnOnce(Reason) + Send>;

#[derive(Clone, Default)]
pub(crate) struct Hooks(Arc<Mutex<Vec<(String, Hook)>>>);

impl Hooks {
    pub(crate) fn add<F: Future<Output = ()>>(
        &self,
        name: String,
        hook: impl FnOnce(Reason) -> F + Send + 'static,
    ) {
        let blocking = move |reason| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("no runtime for the hook").block_on(async { hook(reason).await });
        };
        self.add_blocking(name, Box::new(blocking));
    }

    pub(crate) fn add_blocking(&self, name: String, hook: Hook) {
        self.0.lock().push((name, hook));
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
        /// How often a wait looks whether the deadline has been brought forward.
        const GLANCE: std::time::Duration = std::time::Duration::from_millis(50);

        let mut hooks = std::mem::take(&mut *self.0.lock());
        while let Some((name, hook)) = hooks.pop() {
            let started = Instant::now();
            let share = deadline().saturating_duration_since(started) / (hooks.len() as u32 + 1);
            if share.is_zero() {
                log::warn(format!("exit hook {name:?} was skipped, because no time was left"));
                // Dropping what it holds may block.
                std::mem::forget(hook);
                continue;
            }
            let work = Detached::start("hook", move || hook(reason));
            let ended = loop {
                let until = deadline().min(started + share);
                match work.wait(until.min(Instant::now() + GLANCE)) {
                    None if Instant::now() < until => {}
                    ended => break ended,
                }
            };
            match ended {
                Some(Ok(())) => {}
                Some(Err(payload)) => {
                    log::error(format!("exit hook {name:?} panicked: {}", panic::message(&*payload)))
                }
                None => log::error(format!(
                    "exit hook {name:?} did not finish in {:.3} s",
                    started.elapsed().as_secs_f64()
                )),
            }
        }
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.lock().iter().map(|(name, _)| name)).finish()
    }
}
