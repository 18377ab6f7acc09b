//! Children that a note's stack goes on into.

use std::{
    fmt,
    panic::{Location, resume_unwind},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use pin_project::pin_project;
use tokio::task::JoinHandle;
use tracing::{Instrument, Span, instrument::Instrumented};

use crate::{
    note::stack,
    request::{
        Failed, InFlight,
        tasks::{self, Started},
    },
};

/// Wraps a child for `JoinSet`, `FuturesUnordered`, `buffer_unordered` or `join_all`, so that the stack in
/// a note goes on into it. It carries the current span and [`Deadline`](crate::Deadline).
///
/// Outside any request it is listed in the notes of others, as an actor or a loop should be. Where no worker
/// exists, it is a plain future.
///
/// ```
/// use futures_util::{StreamExt, stream};
/// # async fn fetch(_: u32) {}
///
/// async fn all() -> usize {
///     stream::iter(0..100).map(|id| lastwords::follow(fetch(id))).buffer_unordered(8).count().await
/// }
/// ```
#[track_caller]
pub fn follow<F: IntoFuture>(future: F) -> Follow<F::IntoFuture> {
    Follow::new(future.into_future(), Started::Followed)
}

/// `tokio::spawn`, with the task [followed](follow). If a request or a job spawns it, the drain waits for
/// it, and it gets a note if the drain cuts it.
///
/// # Panics
/// Outside a runtime.
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    tokio::spawn(Follow::new(future, Started::Spawned))
}

/// `tokio::task::spawn_blocking`, with the closure followed as by [`spawn`].
///
/// # Panics
/// Outside a runtime.
#[track_caller]
pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let (in_flight, span) = (tasks::start(Started::SpawnedBlocking, Location::caller()), Span::current());
    tokio::task::spawn_blocking(move || match in_flight {
        Some(in_flight) => {
            in_flight.run_blocking(|| span.in_scope(work)).unwrap_or_else(|payload| resume_unwind(payload))
        }
        None => span.in_scope(work),
    })
}

/// The future of [`follow`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct Follow<F> {
    #[pin]
    inner: Instrumented<F>,
    /// `None` where no worker exists, after its end, and once the drain has given up on it.
    in_flight: Option<InFlight>,
    /// Shows a parent whose stack is being taken that it still waits for this child.
    probe: Option<Waker>,
}

impl<F: Future> Follow<F> {
    #[track_caller]
    fn new(future: F, how: Started) -> Self {
        Self {
            inner: future.in_current_span(),
            in_flight: tasks::start(how, Location::caller()),
            probe: None,
        }
    }
}

impl<F: Future> Future for Follow<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        let Some(in_flight) = this.in_flight else { return this.inner.poll(cx) };
        let Poll::Ready(polled) = in_flight.poll(cx, |cx| this.inner.as_mut().poll(cx)) else {
            *this.probe = stack::awaits_followed_child(cx.waker());
            return Poll::Pending;
        };
        *this.in_flight = None;
        match polled {
            Ok(output) => Poll::Ready(output),
            Err(Failed::TaskPanic(payload)) => resume_unwind(payload),
            // It has no other output to give, so it runs on for as long as the process does.
            Err(Failed::Noted) => this.inner.poll(cx),
        }
    }
}

impl<F> fmt::Debug for Follow<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follow").finish_non_exhaustive()
    }
}
