//! What a worker has to tell its supervisor, and what it has heard back. The supervisor's link empties
//! and fills it.
#![cfg_attr(not(feature = "supervisor"), allow(dead_code))]

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::sync::watch;

use crate::{
    request::group::RequestGroup,
    util::{error::Error, sync::Mutex},
};

/// What the application has asked of the supervisor.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outgoing {
    pub(crate) stop: bool,
    /// Goes up each time the application asks for the whole server's state.
    pub(crate) status_wanted: u64,
    /// The settings that were changed since this was last taken.
    pub(crate) changes: BTreeMap<String, String>,
}

#[derive(Debug)]
pub(crate) struct Mailbox {
    group: Arc<RequestGroup>,
    outgoing: Mutex<Outgoing>,
    /// The whole server's state, as JSON.
    status: watch::Sender<String>,
    /// Relaxed: the flag guards no other memory.
    supervisor_recovers: AtomicBool,
}

impl Mailbox {
    pub(super) fn new(group: Arc<RequestGroup>) -> Self {
        Self {
            group,
            outgoing: Mutex::default(),
            status: watch::Sender::default(),
            supervisor_recovers: AtomicBool::new(false),
        }
    }

    fn post<T>(&self, change: impl FnOnce(&mut Outgoing) -> T) -> T {
        let result = change(&mut self.outgoing.lock());
        self.group.lifecycle().notify();
        result
    }

    pub(super) fn ask_to_stop(&self) {
        self.post(|outgoing| outgoing.stop = true);
    }

    /// Changes a setting here, and passes it on.
    pub(super) fn change_setting(&self, name: &str, value: &str) -> Result<(), Error> {
        self.post(|outgoing| {
            self.group.live().change(name, value)?;
            outgoing.changes.insert(name.to_owned(), value.to_owned());
            Ok(())
        })
    }

    /// Waits for the supervisor's view of the whole server.
    #[cfg(feature = "serve")]
    pub(super) async fn ask_for_status(&self) -> String {
        let mut answers = self.status.subscribe();
        self.post(|outgoing| outgoing.status_wanted += 1);
        // The sender is in `self`, so this cannot fail.
        let _ = answers.changed().await;
        answers.borrow().clone()
    }

    pub(crate) fn take_outgoing(&self) -> Outgoing {
        let mut outgoing = self.outgoing.lock();
        Outgoing { changes: std::mem::take(&mut outgoing.changes), ..*outgoing }
    }

    pub(crate) fn receive_settings(&self, settings: &BTreeMap<String, String>) {
        // A change of this worker's own that is still on its way is newer than what the supervisor has.
        let outgoing = self.outgoing.lock();
        for (name, value) in settings.iter().filter(|(name, _)| !outgoing.changes.contains_key(*name)) {
            let _ = self.group.live().change(name, value);
        }
    }

    pub(crate) fn receive_status(&self, status: String) {
        self.status.send_replace(status);
    }

    /// Whether a supervisor will deliver the spans that are left in the recorder.
    pub(crate) fn supervisor_recovers(&self) -> bool {
        self.supervisor_recovers.load(Ordering::Relaxed)
    }

    pub(crate) fn set_supervisor_recovers(&self, recovers: bool) {
        self.supervisor_recovers.store(recovers, Ordering::Relaxed);
    }
}
