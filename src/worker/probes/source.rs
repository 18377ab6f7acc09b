//! A worker's answers to the probes and the pages.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use axum::Router;
use tokio::{sync::watch, time::timeout};

use super::{
    Page, Source, health_routes,
    inspector::Inspector,
    page_routes,
    stacks::{self, Stacks},
    status::Status,
    to_json,
};
use crate::{lifecycle::phase::Phase, note::history::Overview, worker::Worker};

/// How often the application's readiness check runs, and how long it may take.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_WITHIN: Duration = Duration::from_secs(2);
/// How long a worker waits for its supervisor's view before it gives its own.
const SUPERVISOR_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(in crate::worker) struct Probes {
    started: Instant,
    /// How many of the application's checks fail. Relaxed: a plain counter.
    failing_checks: AtomicUsize,
    inspector: Inspector,
}

impl Probes {
    pub(in crate::worker) fn new() -> Self {
        Self { started: Instant::now(), failing_checks: AtomicUsize::new(0), inspector: Inspector::default() }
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
        self.ask_supervisor(Page::Status).await.unwrap_or_else(|| {
            to_json(&Status::of_worker(self, self.is_ready(), self.shared().probes.started.elapsed()))
        })
    }

    async fn stacks(&self) -> Stacks {
        if let Some(Ok(all)) = self.ask_supervisor(Page::Stacks).await.map(|json| serde_json::from_str(&json))
        {
            return all;
        }
        let mut answers = self.own_stacks();
        self.take_stacks();
        let mut stacks = Stacks::default();
        match timeout(stacks::WAIT, answers.changed()).await {
            Ok(_) => stacks = answers.borrow().clone(),
            Err(_) => stacks.add_gap("The worker did not give its stacks in time.".to_owned()),
        }
        if self.group().is_supervised() {
            stacks.add_gap("The supervisor did not answer, so this is one worker's part.".to_owned());
        }
        stacks
    }

    async fn notes(&self) -> Overview {
        match self.ask_supervisor(Page::Notes).await.map(|json| serde_json::from_str(&json)) {
            Some(Ok(all)) => all,
            _ => self.group().history().overview(self.shared().probes.started.elapsed(), SystemTime::now()),
        }
    }
}

impl Worker {
    /// The page for the whole server, as JSON.
    async fn ask_supervisor(&self, page: Page) -> Option<String> {
        let is_served =
            self.group().is_supervised() && (page == Page::Status || self.mailbox().supervisor_has_pages());
        if is_served {
            timeout(SUPERVISOR_WAIT, self.mailbox().ask_for(page.name())).await.ok()
        } else {
            None
        }
    }

    /// Changes with each answer to [`take_stacks`](Self::take_stacks).
    pub(crate) fn own_stacks(&self) -> watch::Receiver<Stacks> {
        self.shared().probes.inspector.answers()
    }

    pub(crate) fn take_stacks(&self) {
        self.shared().probes.inspector.ask(self.group());
    }

    /// Whether its runtime runs tasks, and the application's checks pass.
    pub(crate) fn is_healthy(&self) -> bool {
        self.shared().probes.failing_checks.load(Ordering::Relaxed) == 0
            && !self.lifecycle().state().is_unresponsive()
    }

    /// `/livez`, `/readyz` and `/status`, to merge into the application's own router. There they need
    /// a free thread; on `health_listen` they do not.
    pub fn health_routes<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        health_routes(self.clone(), self.group().settings())
    }

    /// `/stacks` and `/notes`, like [`health_routes`](Self::health_routes).
    pub fn page_routes<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        page_routes(self.clone(), self.group().settings())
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
            let passed = matches!(timeout(CHECK_WITHIN, &mut running).await, Ok(Ok(true)));
            if failing == passed {
                failing = !passed;
                worker.count_check(failing);
            }
            running.abort();
            running.abort_handle()
        };
        let (lifecycle, mut last) = (self.lifecycle().clone(), run().await);
        tokio::spawn(async move {
            while timeout(CHECK_EVERY, lifecycle.reached(Phase::Draining)).await.is_err() {
                // A check that blocks cannot be aborted, and must not take a second thread.
                if last.is_finished() {
                    last = run().await;
                }
            }
        });
    }

    /// A check has begun or ceased to fail.
    fn count_check(&self, failing: bool) {
        let count = &self.shared().probes.failing_checks;
        if failing {
            count.fetch_add(1, Ordering::Relaxed);
        } else {
            count.fetch_sub(1, Ordering::Relaxed);
        }
        self.lifecycle().notify();
    }
}
