//! Keeps a connection's task from being trapped on a thread that a handler or a body in another task blocks.
//!
//! tokio keeps the task that a thread woke last where no other thread can take it (tokio#4941). Spawning an
//! empty task pushes it out of there.

use std::{
    cell::Cell,
    sync::Arc,
    task::{Wake, Waker},
};

use crate::request::RequestHandle;

thread_local! {
    /// This thread has woken a connection's task, and has not pushed it out.
    static MAY_HOLD: Cell<bool> = const { Cell::new(false) };
}

struct Relay(Waker);

/// The waker with which `task` is to poll its connection.
pub(super) fn waker(task: &Waker) -> Waker {
    Waker::from(Arc::new(Relay(task.clone())))
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake_by_ref();
        MAY_HOLD.set(true);
        if RequestHandle::innermost().is_some() {
            release_connection();
        }
    }
}

/// To be called before code that may block.
#[inline]
pub(in crate::server::http) fn release_connection() {
    if MAY_HOLD.replace(false)
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        runtime.spawn(async {});
    }
}
