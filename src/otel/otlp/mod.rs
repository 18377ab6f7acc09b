//! One attempt to export over OTLP, and how it ended.
//!
//! `opentelemetry-otlp` does the export, on a client or a channel that is configured here. Its own
//! retries are off, because the queues decide when to try again. Spans are queued already encoded, and
//! where the protocol takes those bytes they go out as they are, on the same client or channel.

mod config;
mod connector;
#[cfg(feature = "otlp-grpc")]
mod grpc;
mod http;
#[cfg(test)]
pub(crate) mod mock;
#[cfg(test)]
mod tests;
mod tls;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use ::http::uri::Authority;
use bytes::Bytes;
use opentelemetry::InstrumentationScope;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_sdk::{Resource, logs::SdkLogRecord, metrics::data::ResourceMetrics};
use prost::Message;
use tokio::sync::watch;

use self::{
    config::{Config, Protocol},
    connector::Connector,
};
use super::env::Vars;
use crate::{Error, util::sync::Mutex};

/// A firewall or a NAT may drop an idle connection without a word, so an older one is not used again.
const MAX_IDLE: Duration = Duration::from_secs(1);
/// How long a flush waits for an answer on a reused connection before it tries a new one.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// A longer `Retry-After` is taken for a mistake, which would otherwise stop the export for good.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// The collectors that have answered this process, for any signal.
static ANSWERED: Mutex<Vec<Authority>> = Mutex::new(Vec::new());

/// A kind of telemetry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    Traces,
    Metrics,
    Logs,
}

impl Signal {
    fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
            Self::Logs => "logs",
        }
    }

    /// As it appears in the names of variables.
    pub(crate) fn upper(self) -> String {
        self.name().to_ascii_uppercase()
    }

    /// What messages call its records.
    pub(crate) fn records(self) -> &'static str {
        match self {
            Self::Traces => "spans",
            Self::Metrics => "metric points",
            Self::Logs => "log records",
        }
    }
}

/// What is exported.
#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    /// An encoded `ExportTraceServiceRequest`.
    Spans(&'a Bytes),
    Logs(&'a Resource, &'a [(&'a SdkLogRecord, &'a InstrumentationScope)]),
    Metrics(&'a ResourceMetrics),
}

/// How one attempt ended. Each text is one line, free of credentials; a `why` names the endpoint.
///
/// The text of a refusal is never kept: servers repeat in it the key that they refuse.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The collector took the request, except for `rejected` records, which must not be sent again.
    /// A message without rejected records is a warning.
    Accepted { rejected: u64, message: String },
    /// The same request may succeed later. `answered` is false with no connection or no reply.
    Retry { after: Option<Duration>, answered: bool, why: String },
    /// A smaller request may succeed.
    TooLarge { why: String },
    /// The request must not be sent again.
    Refused { why: String },
}

impl Outcome {
    pub(crate) const ACCEPTED: Self = Self::Accepted { rejected: 0, message: String::new() };

    pub(crate) fn unanswered(why: String) -> Self {
        Self::Retry { after: None, answered: false, why }
    }

    fn is_answer(&self) -> bool {
        !matches!(self, Self::Retry { answered: false, .. })
    }

    /// The protobuf responses of all three signals have the same fields, under different names.
    fn of_response(response: &[u8], config: &Config) -> Self {
        let response = ExportTraceServiceResponse::decode(response).unwrap_or_default();
        let partial = response.partial_success.unwrap_or_default();
        let rejected = partial.rejected_spans.try_into().unwrap_or(0);
        Self::Accepted { rejected, message: config.fit_for_log(&partial.error_message) }
    }

    /// Names the innermost error: the outer ones say only "client error (Connect)" and the like.
    fn unreachable(mut error: &dyn std::error::Error, config: &Config) -> Self {
        while let Some(source) = error.source() {
            error = source;
        }
        Self::unanswered(format!("cannot reach {}: {}", config.shown, config.fit_for_log(&error.to_string())))
    }
}

/// Connects when it is first used, and has no timer, so an idle one wakes nobody.
enum Connection {
    Http(Box<http::Client>),
    #[cfg(feature = "otlp-grpc")]
    Grpc(grpc::Client),
}

impl Connection {
    fn new(config: &Arc<Config>) -> Self {
        let connector = Connector::new(config);
        match config.protocol {
            Protocol::Http(protocol) => {
                Self::Http(Box::new(http::Client::new(config.clone(), protocol, connector)))
            }
            #[cfg(feature = "otlp-grpc")]
            Protocol::Grpc => Self::Grpc(grpc::Client::new(config.clone(), connector)),
        }
    }

    async fn send(&self, payload: Payload<'_>) -> Outcome {
        match self {
            Self::Http(client) => client.send(payload).await,
            #[cfg(feature = "otlp-grpc")]
            Self::Grpc(client) => client.send(payload).await,
        }
    }
}

/// Where one signal is sent, and how. Its connection belongs to the runtime that opened it.
pub(crate) struct Endpoint {
    config: Arc<Config>,
    /// A connection comes back here only with a reply, so one that hangs is never used again.
    idle: Mutex<Option<(Connection, Instant)>>,
    /// When a flush stops waiting for the attempt that was under way as it began.
    stale_at: watch::Sender<Instant>,
}

impl Endpoint {
    /// `None` if the signal is not to be exported. Needs no runtime, and starts no thread.
    pub(crate) fn from_vars(signal: Signal, vars: &Vars) -> Result<Option<Self>, Error> {
        Ok(Config::from_vars(signal, vars)?.map(|config| Self {
            config: Arc::new(config),
            idle: Mutex::new(None),
            stale_at: watch::Sender::new(Instant::now()),
        }))
    }

    /// Whether this collector has ever answered. One that has not may well not exist.
    pub(crate) fn has_answered(&self) -> bool {
        self.config.uri.authority().is_some_and(|collector| ANSWERED.lock().contains(collector))
    }

    /// Keeps a flush from spending its time on a connection that was dropped silently.
    pub(crate) fn begin_flush(&self, deadline: Instant) {
        let now = Instant::now();
        self.idle.lock().take();
        self.stale_at.send_replace(now + STALE_AFTER.min(deadline.saturating_duration_since(now) / 2));
    }

    /// Makes one attempt, within the OTLP timeout.
    pub(crate) async fn send(&self, payload: Payload<'_>) -> Outcome {
        let Config { timeout, shown, uri, .. } = &*self.config;
        let outcome = tokio::time::timeout(*timeout, self.exchange(payload))
            .await
            .unwrap_or_else(|_| Outcome::unanswered(format!("{shown} did not answer within {timeout:?}")));
        if outcome.is_answer() && !self.has_answered() {
            ANSWERED.lock().extend(uri.authority().cloned());
        }
        outcome
    }

    async fn exchange(&self, payload: Payload<'_>) -> Outcome {
        let mut stale_at = self.stale_at.subscribe();
        let stale = async {
            let _ = stale_at.changed().await;
            let at = *stale_at.borrow();
            tokio::time::sleep_until(at.into()).await;
        };
        let idle = self.idle.lock().take().filter(|(_, since)| since.elapsed() < MAX_IDLE);
        if let Some((connection, _)) = idle {
            tokio::select! {
                // The collector may close an idle connection at any moment, which says nothing of its health.
                outcome = self.send_on(connection, payload) => if outcome.is_answer() {
                    return outcome;
                },
                () = stale => {}
            }
        }
        self.send_on(Connection::new(&self.config), payload).await
    }

    async fn send_on(&self, connection: Connection, payload: Payload<'_>) -> Outcome {
        let outcome = connection.send(payload).await;
        if outcome.is_answer() {
            *self.idle.lock() = Some((connection, Instant::now()));
        }
        outcome
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.config.shown).finish()
    }
}
