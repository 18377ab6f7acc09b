//! A request's body, which stays in its exchange so that it can be taken from a handler that blocks.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::Exchange;
use crate::BoxError;

pub(in crate::server::http) struct Upload(Arc<Exchange>);

impl Upload {
    pub(in crate::server::http) fn new(exchange: &Arc<Exchange>, body: Incoming) -> Self {
        *exchange.upload.lock() = Some(body);
        exchange.conn.set_uploading(!exchange.is_http2());
        Self(exchange.clone())
    }
}

impl Exchange {
    /// Tells hyper that the rest of the body will not be read. Until then, a client that sends all before it
    /// reads would wait, and on HTTP/2 hold the window that its other streams need.
    pub(super) fn drop_upload(&self) {
        let _dropped = self.upload.lock().take();
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut upload = self.0.upload.lock();
        let Some(body) = upload.as_mut() else {
            return Poll::Ready(Some(Err(io::Error::other("the request has been answered").into())));
        };
        let polled = Pin::new(&mut *body).poll_frame(cx);
        if !self.0.is_http2() && (matches!(polled, Poll::Ready(None)) || body.is_end_stream()) {
            self.0.conn.set_uploading(false);
        }
        polled.map_err(BoxError::from)
    }

    fn is_end_stream(&self) -> bool {
        self.0.upload.lock().as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.upload.lock().as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.0.drop_upload();
    }
}
