use std::sync::Arc;

use tokio::sync::watch;

use crate::{Error, Settings, Worker, config::Wishes, util::sync::Mutex};

/// Stops a [`Server`](super::Server) or changes its settings, from any thread of any of its processes.
///
/// Neither call waits for anything.
#[derive(Clone, Debug, Default)]
pub struct Handle(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    /// This process's worker, once it has one.
    worker: Mutex<Option<Worker>>,
    /// Until then, and in the supervisor.
    wishes: watch::Sender<Wishes>,
}

impl Handle {
    /// Stops the whole server as TERM would.
    pub fn stop(&self) {
        match &*self.0.worker.lock() {
            Some(worker) => worker.stop_server(),
            None => self.0.wishes.send_modify(|wishes| wishes.stop = true),
        }
    }

    /// See [`Worker::set`].
    ///
    /// # Errors
    /// If the value cannot be read, or the setting cannot change while running.
    pub fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        if let Some(worker) = &*self.0.worker.lock() {
            return worker.set(name, value);
        }
        Settings::new().change(name, value)?;
        self.0.wishes.send_modify(|wishes| drop(wishes.settings.insert(name.to_owned(), value.to_owned())));
        Ok(())
    }

    pub(super) fn bind(&self, worker: &Worker) {
        *self.0.worker.lock() = Some(worker.clone());
        // What was wished before `run` the supervisor has too, and it may have been changed since.
        if !worker.group().is_supervised() {
            let wishes = self.0.wishes.borrow().clone();
            for (name, value) in &wishes.settings {
                let _ = worker.set(name, value);
            }
            if wishes.stop {
                worker.stop_server();
            }
        }
    }

    #[cfg(feature = "supervisor")]
    pub(super) fn wishes(&self) -> watch::Sender<Wishes> {
        self.0.wishes.clone()
    }
}
