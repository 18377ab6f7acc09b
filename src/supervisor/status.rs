//! The supervisor's probes: what it last knew, and a way to ask the workers for fresh figures.

use std::time::Duration;

use tokio::sync::watch;

use crate::worker::probes::{Source, status::Status};

/// How long `/status` waits for a worker's figures. One that is frozen or booting shows its last.
const POLL_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default)]
pub(super) struct StatusSource {
    /// The status, and the latest poll that every serving worker has answered.
    pub(super) latest: watch::Sender<(Status, u64)>,
    pub(super) polls: watch::Sender<u64>,
}

impl Source for StatusSource {
    fn is_ready(&self) -> bool {
        self.latest.borrow().0.ready
    }

    async fn status(&self) -> String {
        let mut poll = 0;
        self.polls.send_modify(|polls| {
            *polls += 1;
            poll = *polls;
        });
        let mut latest = self.latest.subscribe();
        let _ = tokio::time::timeout(POLL_WAIT, async {
            latest.wait_for(|(_, answered)| *answered >= poll).await.is_ok()
        })
        .await;
        latest.borrow().0.to_json()
    }
}
