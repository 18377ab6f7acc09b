//! Several calls of `serve` in one process. When one quits by itself the others do too, because the
//! process would otherwise live on with a dead port, and never be restarted.

use std::{sync::Arc, thread};

use tokio::runtime;

use crate::{
    Phase,
    lifecycle::{Event, Lifecycle},
    util::sync::Mutex,
};

static SERVING: Mutex<Vec<Call>> = Mutex::new(Vec::new());

#[derive(Clone, Debug)]
struct Call {
    lifecycle: Arc<Lifecycle>,
    runtime: runtime::Id,
    on_main_thread: bool,
}

/// Lists a call of `serve` until it is dropped.
#[derive(Debug)]
pub(super) struct Sibling(Call);

impl Sibling {
    pub(super) fn new(lifecycle: Arc<Lifecycle>) -> Self {
        let on_main_thread = thread::current().name() == Some("main");
        let call = Call { lifecycle, runtime: runtime::Handle::current().id(), on_main_thread };
        SERVING.lock().push(call.clone());
        Self(call)
    }

    /// Returns once this call's worker has retired.
    pub(super) async fn retire_together(self) {
        let reason = self.0.lifecycle.reached(Phase::Retiring).await;
        if self.0.lifecycle.state().stop().is_some() {
            return;
        }
        // Tests share a process too, but each has a thread and a runtime of its own.
        let is_related =
            |other: &&Call| other.runtime == self.0.runtime || other.on_main_thread || self.0.on_main_thread;
        for other in SERVING.lock().iter().filter(is_related) {
            other.lifecycle.handle(Event::Retire(reason));
        }
    }
}

impl Drop for Sibling {
    fn drop(&mut self) {
        SERVING.lock().retain(|call| !Arc::ptr_eq(&call.lifecycle, &self.0.lifecycle));
    }
}
