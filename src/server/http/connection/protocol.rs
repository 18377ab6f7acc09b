//! HTTP/1 or HTTP/2 on one connection, as its first bytes say.
//!
//! hyper-util does this too, but can limit a request's head only by limiting the buffer, which would slow
//! every large body.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::requests::Requests;
use crate::server::http::detached::Streams;

/// The largest request head. A larger one is answered 431.
pub(super) const LARGEST_HEAD: usize = 64 << 10;
/// The most requests at once on an HTTP/2 connection. A gRPC client puts all its calls on one, and hyper's
/// default of 200 would make the next wait where no deadline sees it.
const MOST_STREAMS: u32 = 10_000;

#[allow(clippy::large_enum_variant, reason = "every connection begins as the large one")]
pub(super) enum Http<I> {
    /// `None` once it has ended.
    One(Option<http1::UpgradeableConnection<TokioIo<I>, Requests>>),
    Two(Box<http2::Connection<TokioIo<Replayed<I>>, Requests, Streams>>),
}

impl<I: AsyncRead + AsyncWrite + Send + Unpin + 'static> Http<I> {
    pub(super) fn new(io: I, requests: Requests) -> Self {
        let mut http = http1::Builder::new();
        // hyper's own header timeout sets a timer for each request, and also closes idle connections.
        http.header_read_timeout(None).max_header_size(LARGEST_HEAD);
        Self::One(Some(http.serve_connection(TokioIo::new(io), requests).with_upgrades()))
    }

    fn two(http1::Parts { io, read_buf, service, .. }: http1::Parts<TokioIo<I>, Requests>) -> Self {
        let mut http = http2::Builder::new(Streams);
        http.enable_connect_protocol()
            .max_header_list_size(LARGEST_HEAD as u32)
            .max_concurrent_streams(MOST_STREAMS);
        let io = TokioIo::new(Replayed { read: read_buf, rest: io.into_inner() });
        Self::Two(Box::new(http.serve_connection(io, service)))
    }

    /// Takes no more requests.
    pub(super) fn shut_down(self: Pin<&mut Self>) {
        match self.get_mut() {
            Self::One(None) => {}
            Self::One(Some(connection)) => Pin::new(connection).graceful_shutdown(),
            Self::Two(connection) => Pin::new(&mut **connection).graceful_shutdown(),
        }
    }
}

impl<I: AsyncRead + AsyncWrite + Send + Unpin + 'static> Future for Http<I> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let connection = match &mut *self {
            Self::One(connection) => connection,
            Self::Two(connection) => return Pin::new(connection).poll(cx).map(drop),
        };
        let Some(polled) = connection.as_mut().map(|it| Pin::new(it).poll(cx)) else {
            return Poll::Ready(());
        };
        // hyper reports the HTTP/2 preface as an error, and leaves the connection open.
        let is_http2 = ready!(polled).is_err_and(|error| error.is_parse_version_h2());
        let parts = connection.take_if(|_| is_http2).and_then(http1::UpgradeableConnection::into_parts);
        let Some(parts) = parts.filter(|parts| !parts.service.has_served()) else { return Poll::Ready(()) };
        *self = Self::two(parts);
        self.poll(cx)
    }
}

/// A stream with what has been read of it put back.
pub(super) struct Replayed<I> {
    read: Bytes,
    rest: I,
}

impl<I: AsyncRead + Unpin> AsyncRead for Replayed<I> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.read.has_remaining() {
            return Pin::new(&mut self.rest).poll_read(cx, buffer);
        }
        let count = self.read.len().min(buffer.remaining());
        buffer.put_slice(&self.read.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl<I: AsyncWrite + Unpin> AsyncWrite for Replayed<I> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.rest).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.rest).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.rest.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rest).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rest).poll_shutdown(cx)
    }
}
