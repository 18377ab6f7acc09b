//! A handler that runs apart from the future that answers, so that blocking it does not block the answer.
//!
//! On HTTP/2 both share one task. The stream's future rests in the exchange while the handler is
//! polled, and if that poll blocks, the watchdog gives the future a task of its own.

use std::{
    cell::Cell,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum::body::Body;
use pin_project::{pin_project, pinned_drop};

use super::{
    exchange::{Exchange, StreamFuture},
    routes::Handler,
};
use crate::{note::Cause, request::reply::Verdict};

#[pin_project(PinnedDrop)]
pub(super) struct DetachedHandler {
    /// `None` once it has answered.
    #[pin]
    handler: Option<Handler>,
    exchange: Arc<Exchange>,
    /// The HTTP/2 stream, once the handler can no longer block it.
    stream: Option<StreamFuture>,
}

impl DetachedHandler {
    pub(super) fn new(handler: Handler, exchange: Arc<Exchange>) -> Self {
        Self { handler: Some(handler), exchange, stream: None }
    }
}

impl Future for DetachedHandler {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        if let Some(Poll::Ready(Ok(response))) =
            this.handler.as_mut().as_pin_mut().map(|handler| handler.poll(cx))
        {
            this.handler.set(None);
            *this.stream = this.exchange.leave(response);
        }
        if this.handler.is_none() {
            return this.stream.as_mut().map_or(Poll::Ready(()), |stream| stream.as_mut().poll(cx));
        }
        // The stream ends if its client resets it, and takes the handler along.
        if let Some(mut stream) = this.exchange.take_stream() {
            if stream.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            this.exchange.rest_stream(stream);
        }
        Poll::Pending
    }
}

#[pinned_drop]
impl PinnedDrop for DetachedHandler {
    fn drop(self: Pin<&mut Self>) {
        // The stream holds its exchange, so it must not stay there.
        if self.stream.is_none() {
            drop(self.exchange.take_stream());
        }
        // The layer answers a handler's panic. This is for one outside it, as in a destructor.
        if self.exchange.is_awaited() {
            let response = Verdict { cause: Cause::Panic, upload: false, grpc: false }.response(None);
            self.exchange.leave(response.map(Body::from));
        }
    }
}

thread_local! {
    static STAGED: Cell<Option<DetachedHandler>> = const { Cell::new(None) };
}

/// Starts HTTP/2 streams. hyper hands each over right after calling the service for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Streams;

impl Streams {
    /// Keeps `handler` for the stream that comes next.
    pub(super) fn stage(handler: DetachedHandler) {
        STAGED.set(Some(handler));
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        match STAGED.take() {
            Some(handler) => {
                handler.exchange.rest_stream(Box::pin(stream));
                tokio::spawn(handler)
            }
            // The other half of an upgraded stream.
            None => tokio::spawn(stream),
        };
    }
}
