//! The watch endpoint: the notice as server-sent events.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_core::Stream;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use tokio::time::{Interval, MissedTickBehavior};

use super::Notice;
use crate::{lifecycle::phase::Reason, request::reply::NO_LAYER};

/// Shorter than the time after which common proxies close a quiet stream.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The handler of the watch endpoint, which `curl`, `EventSource` and the connector can subscribe to.
///
/// ```
/// use axum::{Router, routing::get};
///
/// let app: Router = Router::new().route(lastwords::WATCH_PATH, get(lastwords::watch));
/// ```
pub async fn watch() -> Response {
    let Some(notice) = Notice::for_request(true) else { return NO_LAYER.into_response() };
    let lifecycle = notice.lifecycle.clone();
    let shutdown = move |reason: Reason| {
        let left = lifecycle.state().notice_left().as_millis();
        Some(Ok(event("shutdown", &format!(r#"{{"reason":"{}","timeout_ms":{left}}}"#, reason.as_str()))))
    };
    let mut beats = tokio::time::interval_at(tokio::time::Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let events = notice.end_stream(Watching { greeted: false, beats }, shutdown);
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-store"),
        // Or nginx holds the events back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(events)).into_response()
}

fn event(name: &str, data: &str) -> Bytes {
    format!("event: {name}\nretry: 250\ndata: {data}\n\n").into()
}

/// The greeting, then comments that keep the stream open.
struct Watching {
    greeted: bool,
    beats: Interval,
}

impl Stream for Watching {
    type Item = Result<Bytes, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if !std::mem::replace(&mut self.greeted, true) {
            return Poll::Ready(Some(Ok(event("watching", "{}"))));
        }
        self.beats.poll_tick(cx).map(|_| Some(Ok(Bytes::from_static(b":\n\n"))))
    }
}
