//! A thread that stands by for a flush that may block.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::mpsc,
};

use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};

use crate::util::sync;

/// The thread is started at set-up, because at exit the system may have none to give.
#[derive(Debug)]
pub(crate) struct Flusher(mpsc::Sender<mpsc::Sender<OTelSdkResult>>);

impl Flusher {
    pub(crate) fn start(flush: impl Fn() -> OTelSdkResult + Send + 'static) -> Self {
        let (requests, requested) = mpsc::channel::<mpsc::Sender<OTelSdkResult>>();
        sync::spawn("flush", move || {
            for done in requested {
                let result = panic::catch_unwind(AssertUnwindSafe(&flush));
                let _ = done.send(
                    result.unwrap_or_else(|_| Err(OTelSdkError::InternalFailure("it panicked".into()))),
                );
            }
        });
        Self(requests)
    }

    /// Starts a flush, whose result arrives on the channel.
    pub(crate) fn begin(&self) -> mpsc::Receiver<OTelSdkResult> {
        let (done, result) = mpsc::channel();
        let _ = self.0.send(done);
        result
    }
}
