//! A response on its way to hyper: its future and its body, which keep their exchange open.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::{body::Body, response::IntoResponse};
use bytes::{Buf, Bytes};
use http::{HeaderValue, Response, StatusCode, header};
use http_body::{Frame, SizeHint};
use tokio::task::JoinHandle;

use super::{detached::DetachedHandler, exchange::OpenExchange, routes::Handler};

pub(super) struct Responding {
    handler: Place,
    token: Option<OpenExchange>,
}

enum Place {
    /// Not polled before hyper asks, which may yet find the client gone, or be unable to answer because
    /// the client has not read an earlier response.
    Here(Box<Handler>),
    /// With its task, unless it shares the stream's.
    Detached { _task: Option<Task> },
}

/// Cancels the handler when the client leaves, as dropping its future would.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Responding {
    #[inline]
    pub(super) fn new(handler: Handler, token: OpenExchange) -> Self {
        Self { handler: Place::Here(Box::new(handler)), token: Some(token) }
    }

    pub(super) fn refusal(status: StatusCode, token: OpenExchange) -> Self {
        token.0.leave(status.into_response());
        Self { handler: Place::Detached { _task: None }, token: Some(token) }
    }
}

impl Future for Responding {
    type Output = Result<Response<Sending>, Infallible>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let exchange = &this.token.as_ref().expect("a response was polled after it completed").0;
        if exchange.is_detached()
            && matches!(this.handler, Place::Here(_))
            && let Place::Here(handler) =
                std::mem::replace(&mut this.handler, Place::Detached { _task: None })
        {
            this.handler =
                Place::Detached { _task: DetachedHandler::new(*handler, exchange.clone()).start().map(Task) };
        }
        let Ok(mut response) = match &mut this.handler {
            Place::Here(handler) => ready!(Pin::new(handler).poll(cx)),
            Place::Detached { .. } => match exchange.left_response(cx.waker()) {
                Some(response) => Ok(response),
                None => return Poll::Pending,
            },
        };
        exchange.respond(response.status());
        let status = response.status();
        let last = exchange.conn.group.lifecycle().is_draining() || status == StatusCode::REQUEST_TIMEOUT;
        if last && !exchange.http2 && status != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let token = this.token.take().expect("the token was just borrowed");
        Poll::Ready(Ok(response.map(|body| Sending { body, token })))
    }
}

pub(super) struct Sending {
    body: Body,
    token: OpenExchange,
}

impl http_body::Body for Sending {
    type Data = Chunk;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, axum::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        if matches!(polled, Poll::Ready(Some(Err(_)))) {
            self.token.0.body_failed();
        }
        polled.map_ok(|frame| {
            frame.map_data(|bytes| Chunk { bytes, _token: self.token.0.http2.then(|| self.token.clone()) })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        // hyper has the end of the response in its buffer, or is about to.
        if !self.token.0.http2 {
            self.token.0.conn.set_unflushed(true);
        }
    }
}

/// HTTP/2 holds a body's bytes back for flow control, long after it has dropped the body.
pub(super) struct Chunk {
    bytes: Bytes,
    _token: Option<OpenExchange>,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
