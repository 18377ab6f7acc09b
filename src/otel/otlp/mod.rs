//! Sending encoded OTLP requests, over HTTP or gRPC.
//!
//! `opentelemetry-otlp` takes only unencoded records, and hides the status, `Retry-After` and
//! partial success that decide whether a span may be forgotten.

mod blocking;
mod config;
mod connection;
#[cfg(test)]
pub(crate) mod mock;
mod reply;
mod request;
#[cfg(test)]
mod tests;
mod tls;

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;

pub(crate) use self::blocking::BlockingSender;
use self::{config::Config, connection::Connection, reply::Reply};
use super::env::Vars;
use crate::{BoxError, Error};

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
    fn upper(self) -> String {
        self.name().to_ascii_uppercase()
    }
}

/// How one attempt ended. Each text is one line, free of credentials; a `why` names the endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The collector took the request, except for `rejected` records, which must not be sent again.
    Accepted { rejected: u64, message: String },
    /// The same request may succeed later. `answered` is false with no connection or no reply.
    Retry { after: Option<Duration>, answered: bool, why: String },
    /// The request must not be sent again.
    Refused { why: String },
}

/// Where one signal is sent, and how.
///
/// Clones share kept-alive connections, which belong to the runtime that opened them: send from
/// one runtime only.
#[derive(Clone)]
pub(crate) struct Endpoint(Arc<Shared>);

struct Shared {
    config: Config,
    /// A connection comes back here only after a reply, so one that hangs is never used again.
    idle: Mutex<Vec<Connection>>,
}

impl Endpoint {
    /// `None` if the signal is not to be exported. Needs no runtime, and starts no thread.
    pub(crate) fn from_env(signal: Signal) -> Result<Option<Self>, Error> {
        Self::from_vars(signal, &Vars::from_env())
    }

    pub(crate) fn from_vars(signal: Signal, vars: &Vars) -> Result<Option<Self>, Error> {
        let config = Config::from_vars(signal, vars)?;
        Ok(config.map(|config| Self(Arc::new(Shared { config, idle: Mutex::default() }))))
    }

    /// Makes one attempt to deliver an encoded `Export*ServiceRequest`, within the OTLP timeout.
    pub(crate) async fn send(&self, body: Bytes) -> Outcome {
        let config = &self.0.config;
        let unanswered = |why| Outcome::Retry { after: None, answered: false, why };
        match tokio::time::timeout(config.timeout, self.exchange(request::payload(config, body))).await {
            Ok(Ok(reply)) => reply.outcome(config),
            Ok(Err(error)) => unanswered(format!("cannot reach {self}: {}", root_cause(&*error))),
            Err(_) => unanswered(format!("{self} did not answer within {:?}", config.timeout)),
        }
    }

    async fn exchange(&self, payload: Bytes) -> Result<Reply, BoxError> {
        let config = &self.0.config;
        let kept = self.idle().pop();
        if let Some(connection) = kept {
            // The collector may close an idle connection at any moment, which says nothing of its health.
            if let Ok(reply) = connection.exchange(config, payload.clone()).await {
                self.idle().push(connection);
                return Ok(reply);
            }
        }
        let connection = Connection::new(config)?;
        let reply = connection.exchange(config, payload).await?;
        self.idle().push(connection);
        Ok(reply)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.0.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The URL, without its query.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.config.shown)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.0.config.shown).finish()
    }
}

/// The outer errors say only "client error (Connect)" and the like.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    reply::one_line(&error.to_string())
}
