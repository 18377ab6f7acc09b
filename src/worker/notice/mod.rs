//! The shutdown notice, for responses that would otherwise go on for ever.

mod stream;
#[cfg(feature = "axum")]
mod watch;

use std::sync::Arc;

pub use stream::UntilNotice;
#[cfg(feature = "axum")]
pub use watch::watch;

use super::Worker;
use crate::{
    lifecycle::{
        Hold, Holder, Lifecycle,
        phase::{Phase, Reason},
    },
    request::RequestHandle,
};

/// Where the watch endpoint is mounted, and where the connector looks for it by default.
pub const WATCH_PATH: &str = "/.well-known/lastwords";

/// A subscription to the notice that goes out when the drain begins. An axum extractor.
///
/// While it is held the drain waits, for at most `notice_timeout`. Under `serve` and `run`, the
/// response of the request that took it is cut at that time.
///
/// ```
/// use axum::response::{IntoResponse, sse::{Event, Sse}};
/// use futures_util::stream;
///
/// async fn events(notice: lastwords::Notice) -> impl IntoResponse {
///     let news = stream::pending::<Result<Event, axum::Error>>();
///     Sse::new(notice.end_stream(news, |reason| Some(Ok(Event::default().event("shutdown").data(reason.as_str())))))
/// }
/// ```
#[derive(Debug)]
pub struct Notice {
    lifecycle: Arc<Lifecycle>,
    _hold: Hold,
}

impl Notice {
    /// Subscribes for the request whose handler is calling.
    #[must_use]
    pub fn current() -> Option<Self> {
        Self::for_request(false)
    }

    fn for_request(watching: bool) -> Option<Self> {
        let (lifecycle, responder) = RequestHandle::innermost()?
            .with(|entry| (entry.group().lifecycle().clone(), entry.responder().cloned()))?;
        if let Some(responder) = responder {
            responder.subscribe(watching);
        }
        Some(Self::of(lifecycle))
    }

    fn of(lifecycle: Arc<Lifecycle>) -> Self {
        Self { _hold: lifecycle.hold(Holder::Subscriber), lifecycle }
    }

    /// Resolves with the reason when the notice goes out, or at once if it has.
    pub fn given(&self) -> impl Future<Output = Reason> + Send + use<> {
        self.lifecycle.reached(Phase::Draining)
    }

    /// Ends `stream` on the notice, after the item that `last` makes of the reason, if any.
    pub fn end_stream<S, F>(self, stream: S, last: F) -> UntilNotice<S, F>
    where
        S: futures_core::Stream,
        F: FnOnce(Reason) -> Option<S::Item>,
    {
        UntilNotice::new(self, stream, last)
    }
}

impl Clone for Notice {
    fn clone(&self) -> Self {
        Self::of(self.lifecycle.clone())
    }
}

impl Worker {
    /// Subscribes to the shutdown notice outside a request, as a background task would.
    #[must_use]
    pub fn notice(&self) -> Notice {
        Notice::of(self.lifecycle().clone())
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Notice {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(_: &mut http::request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        Self::current().ok_or(crate::request::reply::NO_LAYER)
    }
}
