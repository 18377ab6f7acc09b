//! The supervisor's probes and pages: what it last knew, and ways to ask the workers for more.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::{sync::watch, time::timeout};

use crate::{
    Phase,
    note::history::{History, Overview},
    util::sync::Mutex,
    worker::probes::{
        self, Source,
        stacks::{self, Stacks},
        status::Status,
    },
};

/// How long a page waits for a worker's figures. One that is frozen or booting shows its last.
const POLL_WAIT: Duration = Duration::from_millis(100);

/// Each count goes up when the workers are to answer anew.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Polls {
    pub(super) figures: u64,
    pub(super) stacks: u64,
}

#[derive(Debug, Default)]
pub(super) struct Snapshot {
    pub(super) status: Status,
    /// The latest poll for figures that every serving worker has answered.
    pub(super) answered: u64,
    /// By process id, each with the time of its arrival.
    pub(super) stacks: BTreeMap<u32, (Instant, Arc<Stacks>)>,
}

#[derive(Clone, Debug)]
pub(super) struct StatusSource {
    started: Instant,
    pub(super) latest: watch::Sender<Snapshot>,
    pub(super) polls: watch::Sender<Polls>,
    pub(super) history: Arc<Mutex<History>>,
}

impl StatusSource {
    pub(super) fn new() -> Self {
        Self {
            started: Instant::now(),
            latest: watch::Sender::default(),
            polls: watch::Sender::default(),
            history: Arc::default(),
        }
    }

    async fn wait_for(&self, limit: Duration, is_complete: impl FnMut(&Snapshot) -> bool) {
        let mut latest = self.latest.subscribe();
        let _ = timeout(limit, async { latest.wait_for(is_complete).await.is_ok() }).await;
    }

    async fn refresh_figures(&self) {
        self.polls.send_modify(|polls| polls.figures += 1);
        let poll = self.polls.borrow().figures;
        self.wait_for(POLL_WAIT, |latest| latest.answered >= poll).await;
    }
}

impl Source for StatusSource {
    fn is_ready(&self) -> bool {
        self.latest.borrow().status.ready
    }

    async fn status(&self) -> String {
        self.refresh_figures().await;
        probes::to_json(&self.latest.borrow().status)
    }

    async fn stacks(&self) -> Stacks {
        let asked = Instant::now();
        self.polls.send_modify(|polls| polls.stacks += 1);
        let part = |latest: &Snapshot, pid| {
            latest.stacks.get(&pid).filter(|(arrived, _)| *arrived >= asked).map(|(_, part)| part.clone())
        };
        self.wait_for(stacks::WAIT, |latest| {
            // One that boots may not read its directives yet.
            latest
                .status
                .workers
                .iter()
                .all(|it| it.phase == Phase::Booting.as_str() || part(latest, it.pid).is_some())
        })
        .await;

        let latest = self.latest.borrow();
        let mut all = Stacks::default();
        for worker in &latest.status.workers {
            match part(&latest, worker.pid) {
                Some(part) => all.merge(Stacks::clone(&part)),
                None if worker.phase == Phase::Booting.as_str() => {}
                None => all.add_gap(format!(
                    "Worker {} (pid {}) did not give its stacks in time; it is {}, and last had {} in flight.",
                    worker.index, worker.pid, worker.phase, worker.in_flight
                )),
            }
        }
        all
    }

    async fn notes(&self) -> Overview {
        self.refresh_figures().await;
        self.history.lock().overview(self.started.elapsed(), SystemTime::now())
    }
}
