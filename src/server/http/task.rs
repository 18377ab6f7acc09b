//! The server's own tasks.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use pin_project::pin_project;
use tokio::{
    runtime::Handle,
    task::{JoinHandle, coop},
};

/// Spawns a task that is not lost when a handler blocks the thread on which it last ran.
///
/// When a task has used up its budget, tokio leaves its waker with that thread, until the thread has run its
/// other tasks. If one of those blocks, no other thread can wake it. So this task wakes itself at once, which
/// puts it at the back of a queue that other threads can take from.
pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(Requeued(work))
}

/// Like [`spawn`], for a task on which all requests depend, and which any thread must be able to take.
pub(super) fn spawn_vital(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    spawn(async move {
        let (mut work, mut waker) = (pin!(work), None);
        poll_fn(|cx| {
            let waker = waker.get_or_insert_with(|| Waker::from(Arc::new(PushedOut(cx.waker().clone()))));
            work.as_mut().poll(&mut Context::from_waker(waker))
        })
        .await;
    })
}

struct PushedOut(Waker);

impl Wake for PushedOut {
    fn wake(self: Arc<Self>) {
        wake_for_any_thread(&self.0);
    }
}

/// A thread keeps the task that it woke last where no other can take it (tokio#4941), and may run code that
/// blocks first. So the wake-up is followed by an empty task, which pushes this one out of there.
pub(super) fn wake_for_any_thread(task: &Waker) {
    task.wake_by_ref();
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(async {});
    }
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
