//! Keeps a connection's task from being trapped on a thread that a handler or a body in another task blocks.
//!
//! tokio keeps the task that a thread woke last where no other thread can take it (tokio#4941). Spawning an
//! empty task pushes it out of there, but then the connection and the stream fight over each frame. So the
//! wake-up that a stream's task gives between two frames is held back until its poll ends. If that poll
//! blocks, the watchdog wakes the connection.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    task::{Wake, Waker},
};

use crate::{
    request::{RequestHandle, watchdog},
    server::http::task,
};

struct Held {
    connection: Arc<Relay>,
    /// It is given after the watchdog's next tick, even if the poll goes on. Reading the clock would cost as
    /// much as a small frame.
    tick: u64,
}

thread_local! {
    static IN_STREAM: Cell<bool> = const { Cell::new(false) };
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

struct Relay(Waker);

/// The waker with which `task` is to poll its connection.
pub(super) fn waker(task: &Waker) -> Waker {
    Waker::from(Arc::new(Relay(task.clone())))
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        if RequestHandle::innermost().is_some() {
            task::wake_for_any_thread(&self.0);
        } else if !IN_STREAM.get() {
            self.0.wake_by_ref();
        } else if let Some(earlier) = HELD.replace(Some(Held { connection: self, tick: watchdog::ticks() })) {
            task::wake_for_any_thread(&earlier.connection.0);
        }
    }
}

/// Lasts for one poll of an HTTP/2 stream's task.
pub(in crate::server::http) struct InStream(());

impl InStream {
    #[inline]
    pub(in crate::server::http) fn enter() -> Self {
        IN_STREAM.set(true);
        Self(())
    }
}

impl Drop for InStream {
    #[inline]
    fn drop(&mut self) {
        IN_STREAM.set(false);
        if let Some(held) = HELD.take() {
            held.connection.0.wake_by_ref();
        }
    }
}

/// To be called before a body is asked for a frame.
#[inline]
pub(in crate::server::http) fn before_frame() {
    let overdue = HELD.with_borrow_mut(|held| held.take_if(|held| held.tick != watchdog::ticks()));
    if let Some(held) = overdue {
        task::wake_for_any_thread(&held.connection.0);
    }
}
