//! A response on its way to hyper: its future and its body, which keep their exchange open.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::SystemTime,
};

use axum::body::Body;
use bytes::{Buf, Bytes};
use http::{Request, Response, header};
use http_body::{Frame, SizeHint};
use tokio::task::JoinHandle;

use super::{
    connection::relay,
    detached::DetachedHandler,
    exchange::{Exchange, OpenExchange},
    routes::{self, ConnectionRoutes, Handler},
};

pub(super) struct Responding {
    /// It is routed only at the first poll. Until then hyper may find the client gone, or be unable to answer because
    /// the client has not read an earlier response. On HTTP/2 the first poll is also in the stream's own task.
    request: Option<Request<Body>>,
    routes: ConnectionRoutes,
    handler: HandlerSite,
    open: Option<OpenExchange>,
}

enum HandlerSite {
    Unrouted,
    Here(Box<Handler>),
    /// With its task, unless it shares the stream's.
    Detached {
        _task: Option<Task>,
    },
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
    pub(super) fn new(request: Request<Body>, routes: ConnectionRoutes, open: OpenExchange) -> Self {
        Self { request: Some(request), routes, handler: HandlerSite::Unrouted, open: Some(open) }
    }
}

impl Future for Responding {
    type Output = Result<Response<Sending>, Infallible>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let exchange = this.open.as_ref().expect("a response was polled after it completed");
        if let Some(request) = this.request.take() {
            let handler = Box::new(routes::route(&this.routes, request, Arc::<Exchange>::clone(exchange)));
            this.handler = if exchange.is_detached() {
                HandlerSite::Detached {
                    _task: DetachedHandler::new(handler, Arc::clone(exchange)).start().map(Task),
                }
            } else {
                HandlerSite::Here(handler)
            };
        }
        let Ok(mut response) = match &mut this.handler {
            HandlerSite::Here(handler) => ready!(Pin::new(handler).poll(cx)),
            HandlerSite::Unrouted | HandlerSite::Detached { .. } => {
                match exchange.left_response(cx.waker()) {
                    Some(response) => Ok(response),
                    None => return Poll::Pending,
                }
            }
        };
        exchange.respond(&mut response);
        let open = this.open.take().expect("it was just borrowed");
        Poll::Ready(Ok(response.map(|body| Sending { body, open })))
    }
}

pub(super) struct Sending {
    body: Body,
    open: OpenExchange,
}

impl http_body::Body for Sending {
    type Data = Chunk;
    type Error = axum::Error;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, axum::Error>>> {
        let http2 = self.open.is_http2();
        if http2 {
            relay::before_frame();
        }
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        polled.map_ok(|frame| frame.map_data(|bytes| Chunk { bytes, open: http2.then(|| self.open.clone()) }))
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
        self.open.body_dropped();
    }
}

/// HTTP/2 holds a body's bytes back for flow control, long after it has dropped the body.
pub(super) struct Chunk {
    bytes: Bytes,
    open: Option<OpenExchange>,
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
        if let Some(open) = &self.open {
            open.chunk_moved();
        }
    }
}

/// An HTTP/1.1 response that closes its connection, for a thread that answers without hyper.
pub(super) fn render(response: &Response<Bytes>, is_head: bool) -> Vec<u8> {
    let (status, length) = (response.status(), response.body().len());
    let date = httpdate::fmt_http_date(SystemTime::now());
    let mut bytes =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\ndate: {date}\r\n")
            .into_bytes();
    for (name, value) in response.headers() {
        if name != header::CONNECTION && name != header::DATE {
            bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
    }
    bytes.extend(b"\r\n");
    if !is_head {
        bytes.extend(response.body());
    }
    bytes
}
