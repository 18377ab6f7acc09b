//! What a worker has to tell its supervisor, and what it has heard back. The supervisor's link empties
//! and fills it.
#![cfg_attr(not(feature = "supervisor"), allow(dead_code))]

use std::{
    collections::{BTreeMap, BTreeSet},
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
    /// The pages that were asked for, and the settings that were changed, since this was last taken.
    pub(crate) pages: BTreeSet<&'static str>,
    pub(crate) changes: BTreeMap<String, String>,
}

#[derive(Debug)]
pub(crate) struct Mailbox {
    group: Arc<RequestGroup>,
    outgoing: Mutex<Outgoing>,
    /// For each page that has been asked for, the supervisor's latest answer, as JSON.
    pages: Mutex<BTreeMap<&'static str, watch::Sender<String>>>,
    /// Relaxed, as is the next: the flag guards no other memory.
    supervisor_recovers: AtomicBool,
    supervisor_has_pages: AtomicBool,
}

impl Mailbox {
    pub(super) fn new(group: Arc<RequestGroup>) -> Self {
        Self {
            group,
            outgoing: Mutex::default(),
            pages: Mutex::default(),
            supervisor_recovers: AtomicBool::new(false),
            supervisor_has_pages: AtomicBool::new(false),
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
    pub(super) async fn ask_for(&self, page: &'static str) -> String {
        let mut answers = self.pages.lock().entry(page).or_default().subscribe();
        self.post(|outgoing| outgoing.pages.insert(page));
        // The sender is in `self`, so this cannot fail.
        let _ = answers.changed().await;
        answers.borrow().clone()
    }

    pub(crate) fn take_outgoing(&self) -> Outgoing {
        let mut outgoing = self.outgoing.lock();
        let rest = Outgoing { stop: outgoing.stop, ..Outgoing::default() };
        std::mem::replace(&mut outgoing, rest)
    }

    pub(crate) fn receive_settings(&self, settings: &BTreeMap<String, String>) {
        // A change of this worker's own that is still on its way is newer than what the supervisor has.
        let outgoing = self.outgoing.lock();
        for (name, value) in settings.iter().filter(|(name, _)| !outgoing.changes.contains_key(*name)) {
            let _ = self.group.live().change(name, value);
        }
    }

    pub(crate) fn receive_page(&self, page: &str, json: &str) {
        if let Some(answers) = self.pages.lock().get(page) {
            answers.send_replace(json.to_owned());
        }
    }

    /// Whether a supervisor will deliver the spans that are left in the recorder.
    pub(crate) fn supervisor_recovers(&self) -> bool {
        self.supervisor_recovers.load(Ordering::Relaxed)
    }

    pub(crate) fn set_supervisor_recovers(&self, recovers: bool) {
        self.supervisor_recovers.store(recovers, Ordering::Relaxed);
    }

    /// Whether a supervisor keeps `/stacks` and `/notes`, which one of version 0.1 does not.
    pub(crate) fn supervisor_has_pages(&self) -> bool {
        self.supervisor_has_pages.load(Ordering::Relaxed)
    }

    pub(crate) fn set_supervisor_has_pages(&self, has_pages: bool) {
        self.supervisor_has_pages.store(has_pages, Ordering::Relaxed);
    }
}
