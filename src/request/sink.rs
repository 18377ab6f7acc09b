//! What the lower tiers ask of telemetry, without knowing OpenTelemetry.
#![cfg_attr(not(feature = "otel"), allow(dead_code))]

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use http::StatusCode;

use crate::{
    note::{Note, TraceIds},
    request::head::Head,
    util::log,
};

pub(crate) trait Sink: Send + Sync {
    /// Starts a request's server span, or a job's span.
    fn start(&self, head: &Head<'_>, peer: Option<&Peer>) -> Arc<dyn Trace>;
    /// Exports a note that has no [`Trace`].
    fn note(&self, note: &Note);
    fn count_exit(&self, reason: &'static str);
    /// Exports what a worker left, and completes its notes from that.
    #[cfg_attr(not(unix), allow(dead_code, reason = "there is no recorder to inherit"))]
    fn inherit(&self, recovered: &mut crate::recorder::recovery::Recovered);
    /// Delivers what is queued, and returns by `deadline`. With `hand_over`, what fails once is left for the
    /// supervisor.
    fn flush(&self, deadline: Instant, hand_over: bool) -> Delivery;
}

/// One request's spans.
pub(crate) trait Trace: Send + Sync {
    /// A trace id of zero means that it has no span.
    fn ids(&self) -> &TraceIds;
    /// Makes the server span this thread's current one, until `exit`. Several threads may be inside at once.
    fn enter(&self);
    fn exit(&self);
    fn set_route(&self, route: &str);
    /// For an id that middleware inside the layer has generated.
    fn set_request_id(&self, id: &str);
    /// For a request that has become old: puts its open spans in the recorder, sampled or not. Any
    /// thread may call it, any number of times. Runs no code of the application's.
    fn checkpoint(&self);
    fn finish(&self, outcome: Outcome);
    /// Keeps the spans that are open now for the note. Runs no code of the application's.
    fn interrupt(&self);
    /// Puts the note on the server span and exports the request's finished spans. Unless the request runs
    /// on, it ends the open spans and adds their names to the note. A note that is not `forced` follows the sampler.
    fn note(&self, note: &mut Note, forced: bool);
    /// Exports nothing, because another trace speaks for this request.
    fn discard(&self);
}

/// What our own server knows of a connection.
#[derive(Debug, Default)]
pub(crate) struct Peer {
    pub(crate) address: Option<std::net::SocketAddr>,
    pub(crate) secure: bool,
    /// The address as text, made once for all the connection's requests.
    pub(crate) host: std::sync::OnceLock<String>,
}

/// How a request ended that needs no note.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    /// `None` if there was no response.
    pub(crate) status: Option<StatusCode>,
    pub(crate) grpc_status: Option<u8>,
    /// The service returned an error.
    pub(crate) failed: bool,
    pub(crate) elapsed: Duration,
}

/// What became of a process's spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Delivery {
    pub(crate) delivered: u64,
    pub(crate) lost: u64,
    pub(crate) handed_over: u64,
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} spans delivered, {} not delivered", self.delivered, self.lost + self.handed_over)?;
        match self.handed_over {
            0 => Ok(()),
            count => write!(f, " ({count} of them passed to the supervisor)"),
        }
    }
}

/// Flushes `sink` on this thread, since there may be no other to be had, and says what became of the spans.
pub(crate) fn flush(sink: Option<Arc<dyn Sink>>, deadline: Instant, hand_over: bool) -> String {
    let Some(sink) = sink else { return "no telemetry to flush".to_owned() };
    sink.flush(deadline, hand_over).to_string()
}

/// How many sinks have been set up and given to no worker.
pub(crate) static UNATTACHED: AtomicUsize = AtomicUsize::new(0);

/// To be called when a worker that has no sink starts to serve.
pub(crate) fn warn_if_unattached() {
    static WARNED: std::sync::Once = std::sync::Once::new();
    // Relaxed: a plain counter.
    if UNATTACHED.load(Ordering::Relaxed) > 0 {
        WARNED.call_once(|| {
            log::error(
                "telemetry is set up but was not given to this worker, so requests have no server span and \
                 nothing is flushed at exit; call Server::telemetry or Telemetry::attach"
                    .to_owned(),
            );
        });
    }
}
