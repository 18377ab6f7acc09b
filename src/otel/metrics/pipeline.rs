//! Flushing a meter provider, whose callbacks may block or panic.

use std::{
    sync::mpsc::RecvTimeoutError,
    time::{Duration, Instant},
};

use opentelemetry_sdk::metrics::SdkMeterProvider;

use super::exporter::Exporter;
use crate::{otel::export::Flusher, util::log};

/// How often a flush looks whether it is still worth waiting.
const FLUSH_POLL: Duration = Duration::from_millis(5);

/// A meter provider, and the thread that flushes it.
pub(super) struct Pipeline {
    /// Whose metrics they are, for the log.
    owner: &'static str,
    flusher: Flusher,
    /// `None` for a provider of the user's own.
    exporter: Option<Exporter>,
}

impl Pipeline {
    pub(super) fn new(owner: &'static str, provider: SdkMeterProvider, exporter: Option<Exporter>) -> Self {
        Self { owner, flusher: Flusher::start(move || provider.force_flush()), exporter }
    }

    pub(super) fn is_users_own(&self) -> bool {
        self.exporter.is_none()
    }

    /// Starts an export. The result waits for it, and says in the log why it did not come about.
    pub(super) fn begin_flush(&self, deadline: Instant) -> impl FnOnce() {
        let started = Instant::now();
        if let Some(exporter) = &self.exporter {
            exporter.begin_flush(deadline);
        }
        let flushed = self.flusher.begin();
        move || {
            let why = loop {
                match flushed.recv_timeout(FLUSH_POLL.min(deadline.saturating_duration_since(Instant::now())))
                {
                    Ok(Ok(())) | Err(RecvTimeoutError::Disconnected) => return,
                    Ok(Err(error)) => break format!("an instrument's callback may have panicked ({error})"),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                match &self.exporter {
                    // The exporter has logged that it cannot reach the collector.
                    Some(exporter) if exporter.is_hopeless(started) => return,
                    _ if Instant::now() < deadline => {}
                    Some(exporter) if exporter.is_failing() => {
                        break "the collector did not take them".to_owned();
                    }
                    _ => break "an instrument's callback or the collector did not return in time".to_owned(),
                }
            };
            log::warn(format!("{} metrics were not flushed: {why}", self.owner));
        }
    }
}
