//! A handler that runs apart from the future that answers, so that blocking it does not block the answer.
//!
//! On HTTP/2 both share one task. The stream's future is parked in the exchange while the handler is
//! polled, and if that poll blocks, the watchdog gives the future a task of its own.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum::body::Body;
use pin_project::pin_project;
use tokio::task::JoinHandle;

use super::{
    connection::relay::InStream,
    exchange::{Exchange, StreamFuture},
    routes::Handler,
    task,
};
use crate::{
    note::Cause,
    request::reply::{Protocol, Verdict},
};

pub(super) struct DetachedHandler {
    /// `None` once it has answered.
    handler: Option<Box<Handler>>,
    exchange: Arc<Exchange>,
    /// The HTTP/2 stream, once the handler can no longer block it.
    stream: Option<StreamFuture>,
}

impl DetachedHandler {
    pub(super) fn new(handler: Box<Handler>, exchange: Arc<Exchange>) -> Self {
        Self { handler: Some(handler), exchange, stream: None }
    }
}

impl Future for DetachedHandler {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        this.exchange.set_started();
        if let Some(Poll::Ready(Ok(response))) =
            this.handler.as_mut().map(|handler| Pin::new(handler).poll(cx))
        {
            this.handler = None;
            this.stream = this.exchange.leave(response);
        }
        if this.handler.is_none() {
            return this.stream.as_mut().map_or(Poll::Ready(()), |stream| stream.as_mut().poll(cx));
        }
        // The stream ends if its client resets it, and takes the handler along.
        if let Some(mut stream) = this.exchange.take_stream() {
            if stream.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            this.exchange.park_stream(stream);
        }
        Poll::Pending
    }
}

impl Drop for DetachedHandler {
    fn drop(&mut self) {
        // The stream holds its exchange, so it must not stay there.
        if self.stream.is_none() {
            drop(self.exchange.take_stream());
        }
        // The layer answers a handler's panic. This is for one outside it, as in a destructor.
        if self.exchange.is_awaited() {
            let response =
                Verdict { cause: Cause::Panic, upload: false, protocol: Protocol::Http }.response(None, &[]);
            self.exchange.leave(response.map(Body::from));
        }
    }
}

enum Offer {
    None,
    /// An HTTP/2 stream's task is in its first poll, and would run the stream's handler.
    Open,
    Taken(DetachedHandler),
}

thread_local! {
    /// hyper gives no way to pass a value from a stream's task to the future inside it.
    static OFFER: Cell<Offer> = const { Cell::new(Offer::None) };
}

impl DetachedHandler {
    /// Runs the handler in the task of the stream that is calling, or else in a task of its own, which is returned.
    pub(super) fn start(self) -> Option<JoinHandle<()>> {
        match OFFER.replace(Offer::None) {
            Offer::Open => {
                OFFER.set(Offer::Taken(self));
                None
            }
            other => {
                OFFER.set(other);
                Some(task::spawn(self))
            }
        }
    }
}

/// Starts HTTP/2 streams.
#[derive(Clone, Copy, Debug)]
pub(super) struct Streams;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let mut stream: StreamFuture = Box::pin(stream);
        let work = async move {
            let first_poll = poll_fn(|cx| {
                OFFER.set(Offer::Open);
                Poll::Ready((stream.as_mut().poll(cx), OFFER.replace(Offer::None)))
            });
            match first_poll.await {
                (Poll::Ready(()), _) => {}
                (Poll::Pending, Offer::Taken(handler)) => {
                    handler.exchange.park_stream(stream);
                    handler.await;
                }
                // Such as the other half of an upgraded stream.
                (Poll::Pending, _) => stream.await,
            }
        };
        task::spawn(StreamTask(work));
    }
}

#[pin_project]
struct StreamTask<F>(#[pin] F);

impl<F: Future> Future for StreamTask<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let _in_stream = InStream::enter();
        self.project().0.poll(cx)
    }
}
