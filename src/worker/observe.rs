//! Subscriptions to a worker's requests and phases. A subscriber that stops reading delays nobody.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_core::Stream;
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::Worker;
use crate::{
    lifecycle::{Lifecycle, phase::Phase},
    request::events::RequestEvent,
};

type Waiting<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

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

/// The steps of a worker's requests, as a `Stream`. It ends once the worker has been dropped.
pub struct Observer(Waiting<(Result<RequestEvent, RecvError>, Receiver<RequestEvent>)>);

impl Observer {
    fn of(mut events: Receiver<RequestEvent>) -> Self {
        Self(Box::pin(async move { (events.recv().await, events) }))
    }

    /// Waits for the next step. `None` once the worker has been dropped.
    pub async fn next(&mut self) -> Option<Observation> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }
}

impl Stream for Observer {
    type Item = Observation;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Observation>> {
        let (received, events) = ready!(self.0.as_mut().poll(cx));
        *self = Self::of(events);
        Poll::Ready(match received {
            Ok(event) => Some(Observation::Request(event)),
            Err(RecvError::Lagged(count)) => Some(Observation::Missed(count)),
            Err(RecvError::Closed) => None,
        })
    }
}

/// A worker's phases, as a `Stream`: the current one at first, then the latest whenever it has changed.
/// It ends after the last phase, or when the worker is dropped while it serves.
pub struct Phases {
    lifecycle: Arc<Lifecycle>,
    /// The earliest phase that would be news; `None` after the last.
    wanted: Option<Phase>,
    waiting: Option<Waiting<bool>>,
}

impl Phases {
    /// Waits for the next phase. `None` when there will be no other.
    pub async fn next(&mut self) -> Option<Phase> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }
}

impl Stream for Phases {
    type Item = Phase;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Phase>> {
        let this = self.get_mut();
        let Some(wanted) = this.wanted else { return Poll::Ready(None) };
        let waiting = this.waiting.get_or_insert_with(|| {
            let lifecycle = this.lifecycle.clone();
            Box::pin(async move { lifecycle.reaches(wanted).await })
        });
        let phase = ready!(waiting.as_mut().poll(cx)).then(|| this.lifecycle.phase());
        this.waiting = None;
        this.wanted = phase.and_then(|phase| Phase::ALL.get(phase as usize + 1).copied());
        Poll::Ready(phase)
    }
}

impl Clone for Phases {
    fn clone(&self) -> Self {
        Self { lifecycle: self.lifecycle.clone(), wanted: self.wanted, waiting: None }
    }
}

impl Worker {
    /// Subscribes to the steps of requests from now on. The latest 1,024 wait for a slow reader.
    #[must_use]
    pub fn observe(&self) -> Observer {
        Observer::of(self.group().subscribe())
    }

    /// Subscribes to the worker's phases.
    #[must_use]
    pub fn phases(&self) -> Phases {
        Phases { lifecycle: self.lifecycle().clone(), wanted: Some(Phase::Booting), waiting: None }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").finish_non_exhaustive()
    }
}

impl fmt::Debug for Phases {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Phases").finish_non_exhaustive()
    }
}
