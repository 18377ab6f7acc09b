//! A worker's own answers to the probes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use axum::Router;

use super::{Source, routes, status::Status};
use crate::{lifecycle::phase::Phase, worker::Worker};

/// How often the application's readiness check runs, and how long it may take.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_WITHIN: Duration = Duration::from_secs(2);
/// How long a worker waits for its supervisor's view before it gives its own.
const SUPERVISOR_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(in crate::worker) struct Readiness {
    started: Instant,
    /// How many of the application's checks fail. Relaxed: a plain counter.
    failing_checks: AtomicUsize,
}

impl Readiness {
    pub(in crate::worker) fn new() -> Self {
        Self { started: Instant::now(), failing_checks: AtomicUsize::new(0) }
    }
}

impl Source for Worker {
    /// Being replaced is not a reason to take the server out of rotation.
    fn is_ready(&self) -> bool {
        let state = self.lifecycle().state();
        let stopping =
            state.stop().is_some() || (!self.group().is_supervised() && self.phase() > Phase::Serving);
        state.has_booted() && self.is_healthy() && !stopping
    }

    async fn status(&self) -> String {
        if self.group().is_supervised()
            && let Ok(status) = tokio::time::timeout(SUPERVISOR_WAIT, self.mailbox().ask_for_status()).await
        {
            return status;
        }
        Status::of_worker(self, self.is_ready(), self.shared().readiness.started.elapsed()).to_json()
    }
}

impl Worker {
    /// Whether its runtime runs tasks, and the application's checks pass.
    pub(crate) fn is_healthy(&self) -> bool {
        self.shared().readiness.failing_checks.load(Ordering::Relaxed) == 0
            && !self.lifecycle().state().is_unresponsive()
    }

    /// `/livez`, `/readyz` and `/status`, to merge into the application's own router. There they need
    /// a free thread; on `health_listen` they do not.
    pub fn health_routes<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        routes(self.clone(), self.group().settings().status_public)
    }

    /// Makes readiness depend on `check`, which runs now and then every second. It has failed if it
    /// panics, or takes more than two seconds.
    pub async fn ready_when<F>(&self, check: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let (worker, check) = (self.clone(), Arc::new(check));
        let mut failing = false;
        let mut run = async move || {
            let check = check.clone();
            let mut running = tokio::spawn(async move { check().await });
            let passed = matches!(tokio::time::timeout(CHECK_WITHIN, &mut running).await, Ok(Ok(true)));
            if failing == passed {
                failing = !passed;
                worker.count_check(failing);
            }
            running.abort();
            running.abort_handle()
        };
        let (lifecycle, mut last) = (self.lifecycle().clone(), run().await);
        tokio::spawn(async move {
            while tokio::time::timeout(CHECK_EVERY, lifecycle.reached(Phase::Draining)).await.is_err() {
                // A check that blocks cannot be aborted, and must not take a second thread.
                if last.is_finished() {
                    last = run().await;
                }
            }
        });
    }

    /// A check has begun or ceased to fail.
    fn count_check(&self, failing: bool) {
        let count = &self.shared().readiness.failing_checks;
        if failing {
            count.fetch_add(1, Ordering::Relaxed);
        } else {
            count.fetch_sub(1, Ordering::Relaxed);
        }
        self.lifecycle().notify();
    }
}
