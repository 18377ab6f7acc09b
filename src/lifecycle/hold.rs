//! What the drain waits for, other than requests.

use std::sync::{Arc, atomic::Ordering};

use super::Lifecycle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    /// A connection of our own server's, which is waited for until `drain_timeout`.
    Connection,
    /// A subscriber to the notice, which is waited for until `notice_timeout`.
    Subscriber,
}

/// Keeps the drain waiting until it is dropped.
#[derive(Debug)]
pub(crate) struct Hold {
    lifecycle: Arc<Lifecycle>,
    holder: Holder,
}

// SeqCst throughout: see `Lifecycle::phase`.
impl Lifecycle {
    pub(crate) fn hold(self: &Arc<Self>, holder: Holder) -> Hold {
        self.holds[holder as usize].fetch_add(1, Ordering::SeqCst);
        Hold { lifecycle: self.clone(), holder }
    }

    pub(crate) fn holders(&self, holder: Holder) -> usize {
        self.holds[holder as usize].load(Ordering::SeqCst)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let was_last = self.lifecycle.holds[self.holder as usize].fetch_sub(1, Ordering::SeqCst) == 1;
        if was_last && self.lifecycle.is_draining() {
            self.lifecycle.notify();
        }
    }
}
