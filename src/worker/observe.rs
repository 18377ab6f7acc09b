//! Subscriptions to a worker's requests and phases. A subscriber that stops reading delays nobody.

use tokio::sync::{broadcast, watch};

use super::Worker;
use crate::{
    lifecycle::phase::{Phase, Status},
    request::events::RequestEvent,
};

/// How many events are kept for an observer that has fallen behind.
const KEPT: usize = 1024;

/// What an [`Observer`] gets next.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "nearly every observation is the large one")]
pub enum Observation {
    /// A request's step.
    Request(RequestEvent),
    /// The observer fell behind, and missed this many.
    Missed(u64),
}

/// The steps of a worker's requests.
#[derive(Debug)]
pub struct Observer(broadcast::Receiver<RequestEvent>);

impl Observer {
    /// Waits for the next step. `None` once the worker has been dropped.
    pub async fn next(&mut self) -> Option<Observation> {
        match self.0.recv().await {
            Ok(event) => Some(Observation::Request(event)),
            Err(broadcast::error::RecvError::Lagged(count)) => Some(Observation::Missed(count)),
            Err(broadcast::error::RecvError::Closed) => None,
        }
    }
}

/// A worker's phases.
#[derive(Clone, Debug)]
pub struct Phases(watch::Receiver<Status>);

impl Phases {
    /// The current phase at first, then the latest whenever it has changed. `None` once the worker
    /// has been dropped.
    pub async fn next(&mut self) -> Option<Phase> {
        self.0.changed().await.ok()?;
        Some(self.0.borrow_and_update().phase)
    }
}

impl Worker {
    /// Subscribes to the steps of requests from now on. The latest 1,024 wait for a slow reader.
    #[must_use]
    pub fn observe(&self) -> Observer {
        Observer(self.state.events.get_or_init(|| broadcast::Sender::new(KEPT)).subscribe())
    }

    /// Subscribes to the worker's phases.
    #[must_use]
    pub fn phases(&self) -> Phases {
        let mut status = self.state.status.subscribe();
        status.mark_changed();
        Phases(status)
    }
}
