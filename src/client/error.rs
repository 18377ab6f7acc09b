//! Why a request got no answer.

use std::sync::Arc;

use super::Notice;
use crate::BoxError;

/// Shared, because one failure is reported to every caller that was waiting.
type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Why a [`Connector`](super::Connector) could not connect, or a request got no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The origin or the watch path cannot be used.
    #[error("{0}")]
    Setup(String),
    /// No HTTP/2 connection could be made.
    #[error("cannot connect to {origin}: {source}")]
    #[non_exhaustive]
    Connect {
        /// The server that was tried.
        origin: String,
        /// What went wrong.
        source: Cause,
    },
    /// The server gave its shutdown notice, and `reconnect_after` is not set.
    #[error("the server is shutting down ({}) and reconnect_after is not set", .0.reason)]
    ShutDown(Notice),
    /// The connection ended without a notice, and `reconnect_after` is not set.
    #[error("the connection has ended and reconnect_after is not set")]
    Disconnected,
    /// The server turned the request away unprocessed, too often or too far into its body for the
    /// connector to send it again.
    #[error("the server refused the request without processing it")]
    Refused,
    /// The request's own body failed.
    #[error("the request body failed: {0}")]
    Body(#[source] Cause),
    /// The request or its response broke off. The server may have processed it.
    #[error("the request failed in flight: {0}")]
    Transport(#[source] Cause),
}

impl Error {
    /// Whether the server is known not to have processed the request, so that even one that is not
    /// idempotent can be sent again.
    pub fn is_unprocessed(&self) -> bool {
        !matches!(self, Self::Body(_) | Self::Transport(_))
    }

    pub(super) fn transport(cause: impl Into<BoxError>) -> Self {
        Self::Transport(cause.into().into())
    }
}
