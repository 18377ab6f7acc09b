//! The supervisor's probes: what it last knew, and a way to ask the workers for fresh figures.

use std::time::Duration;

use tokio::sync::watch;

use crate::worker::probes::{Source, status::Status};

/// How long `/status` waits for a worker's figures. One that is frozen or booting shows its last.
const POLL_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default)]
pub(super) struct Board {
    /// The status, and the latest poll that every serving worker has answered.
    pub(super) posted: watch::Sender<(Status, u64)>,
    pub(super) polls: watch::Sender<u64>,
}

impl Source for Board {
    fn is_ready(&self) -> bool {
        self.posted.borrow().0.ready
    }

    async fn status(&self) -> String {
        let mut poll = 0;
        self.polls.send_modify(|polls| {
            *polls += 1;
            poll = *polls;
        });
        let mut posted = self.posted.subscribe();
        let _ = tokio::time::timeout(POLL_WAIT, async {
            posted.wait_for(|(_, answered)| *answered >= poll).await.is_ok()
        })
        .await;
        posted.borrow().0.to_json()
    }
}
