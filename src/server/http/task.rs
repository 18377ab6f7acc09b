//! The server's own tasks.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project::pin_project;
use tokio::task::{JoinHandle, coop};

/// Spawns a task that is not lost when a handler blocks the thread on which it last ran.
///
/// When a task has used up its budget, tokio leaves its waker with that thread, until the thread has run its
/// other tasks. If one of those blocks, no other thread can wake it. So this task wakes itself at once, which
/// puts it at the back of a queue that other threads can take from.
pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(Requeued(work))
}

#[pin_project]
struct Requeued<F>(#[pin] F);

impl<F: Future> Future for Requeued<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let polled = self.project().0.poll(cx);
        if polled.is_pending() && !coop::has_budget_remaining() {
            cx.waker().wake_by_ref();
        }
        polled
    }
}
