//! Delivery for the SDK's metric and log threads, which have no runtime of their own.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use opentelemetry::Context;
use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, sleep, timeout_at},
};

use super::{Endpoint, Outcome};
use crate::{Error, util::log};

/// The waits before each retry, unless the collector names its own.
const BACKOFF: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

/// Sends on the calling thread, and logs failures itself: the SDK would log one for every export.
#[derive(Debug)]
pub(crate) struct BlockingSender {
    endpoint: Endpoint,
    export_timeout: Duration,
    /// Runs only during an export, so it causes no wake-ups between them. `None` once dropped.
    runtime: Option<Runtime>,
    /// Whether a failure has been logged since the last success.
    warned: AtomicBool,
}

impl BlockingSender {
    pub(crate) fn new(endpoint: Endpoint, export_timeout: Duration) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name("lastwords-dns")
            // The guard is forgotten so that it lasts as long as the thread.
            .on_thread_start(|| std::mem::forget(Context::enter_telemetry_suppressed_scope()))
            .build()
            .map_err(Error::io("start the exporter's runtime"))?;
        Ok(Self { endpoint, export_timeout, runtime: Some(runtime), warned: AtomicBool::new(false) })
    }

    /// Blocks until the request is delivered or given up. Must not be called inside a runtime.
    pub(crate) fn send(&self, request: &impl prost::Message) {
        let Some(runtime) = &self.runtime else { return };
        let _quiet = Context::enter_telemetry_suppressed_scope();
        if let Some(warning) = self.warning(runtime.block_on(self.deliver(request.encode_to_vec().into()))) {
            log::warn(warning);
        }
    }

    /// Retries only for a collector that answers, so that an absent one holds up no exit.
    async fn deliver(&self, body: Bytes) -> Outcome {
        let deadline = Instant::now() + self.export_timeout;
        let mut backoff = BACKOFF.into_iter();
        loop {
            let Ok(outcome) = timeout_at(deadline, self.endpoint.send(body.clone())).await else {
                let why = format!("{} did not answer within {:?}", self.endpoint, self.export_timeout);
                return Outcome::Retry { after: None, answered: false, why };
            };
            let (Outcome::Retry { after, answered: true, .. }, Some(least)) = (&outcome, backoff.next())
            else {
                return outcome;
            };
            let wait = after.unwrap_or_else(|| least.mul_f64(1.0 + fastrand::f64() / 2.0));
            if Instant::now() + wait >= deadline {
                return outcome;
            }
            sleep(wait).await;
        }
    }

    /// One warning for each run of failures.
    pub(super) fn warning(&self, outcome: Outcome) -> Option<String> {
        let signal = self.endpoint.0.config.signal;
        let name = signal.name();
        let warning = match outcome {
            Outcome::Accepted { rejected: 0, .. } => None,
            Outcome::Accepted { rejected, message } => {
                Some(format!("{} rejected {rejected} of the {name} sent: {message}", self.endpoint))
            }
            Outcome::Retry { why, .. } => Some(format!("{name} are not being delivered: {why}")),
            Outcome::Refused { why } => Some(format!(
                "{name} are refused: {why}; if the backend takes none, set OTEL_{}_EXPORTER=none",
                signal.upper()
            )),
        };
        // Relaxed: the flag guards no other memory.
        let warned = self.warned.swap(warning.is_some(), Ordering::Relaxed);
        warning.filter(|_| !warned)
    }
}

impl Drop for BlockingSender {
    fn drop(&mut self) {
        // A plain drop would wait for a hung name lookup, and panics inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
