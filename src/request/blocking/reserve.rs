//! A thread of the runtime that waits in a task, and so is still there when all the others have blocked.

use std::{
    pin::pin,
    sync::{
        Arc, Condvar,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Wake, Waker},
};

use tokio::{runtime::Handle, task::yield_now};

use super::block_in_place;
use crate::util::sync::{self, Mutex};

/// Each try takes microseconds, and fails only if another thread is quicker to the runtime's share.
const MOST_TRIES: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Released,
    Parking,
    Parked,
    #[cfg_attr(not(feature = "supervisor"), allow(dead_code))]
    Closed,
}

#[derive(Clone, Debug, Default)]
pub(in crate::request) struct Reserve(Arc<(Mutex<Stage>, Condvar)>);

impl Reserve {
    pub(in crate::request) fn is_parked(&self) -> bool {
        *self.0.0.lock() == Stage::Parked
    }

    /// Lets the thread serve.
    pub(in crate::request) fn release(&self) {
        let mut stage = self.0.0.lock();
        if *stage != Stage::Closed {
            *stage = Stage::Released;
        }
        self.0.1.notify_all();
    }

    #[cfg(feature = "supervisor")]
    pub(in crate::request) fn close(&self) {
        *self.0.0.lock() = Stage::Closed;
        self.0.1.notify_all();
    }

    /// Takes a thread out of service soon, unless one is out or about to be.
    pub(in crate::request) fn park(&self, runtime: &Handle) {
        let mut stage = self.0.0.lock();
        if *stage == Stage::Released {
            *stage = Stage::Parking;
            drop(stage);
            runtime.spawn(self.clone().wait());
        }
    }

    async fn wait(self) {
        for _ in 0..MOST_TRIES {
            // A worker keeps some woken tasks where no other can take them. This moves them out.
            block_in_place(|| ());
            if is_worker() {
                break;
            }
            yield_now().await;
        }
        let mut stage = self.0.0.lock();
        if *stage == Stage::Parking {
            *stage = Stage::Parked;
            while *stage == Stage::Parked {
                stage = sync::wait(&self.0.1, stage, None);
            }
        }
    }
}

/// Whether this thread still has its share of the runtime, which `block_in_place` may have given away
/// for good. A worker puts off the wake-up of a task that yields, and any other thread gives it at once.
fn is_worker() -> bool {
    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            // Relaxed: it matters only if this thread sets it.
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let woken = Arc::<Woken>::default();
    let _ = pin!(yield_now()).poll(&mut Context::from_waker(&Waker::from(woken.clone())));
    !woken.0.load(Ordering::Relaxed)
}
