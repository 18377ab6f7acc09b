//! The body of a response.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::RecvStream;
use http_body::{Body, Frame};

use super::Error;

/// The body of a response to a [`Connector`](super::Connector), trailers included.
///
/// Its request is in flight, and keeps its connection open, until this ends or is dropped.
#[derive(Debug, Default)]
pub struct ResponseBody {
    /// `None` once it has ended, because `h2` keeps a connection open for any handle to a stream.
    stream: Option<RecvStream>,
}

impl ResponseBody {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self { stream: Some(stream).filter(|stream| !stream.is_end_stream()) }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let last = match ready!(stream.poll_data(cx)) {
            Some(Ok(bytes)) => {
                let _ = stream.flow_control().release_capacity(bytes.len());
                self.stream.take_if(|stream| stream.is_end_stream());
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
            Some(Err(error)) => Err(error),
            None => ready!(stream.poll_trailers(cx)),
        };
        self.stream = None;
        Poll::Ready(last.map_err(Error::transport).transpose().map(|last| last.map(Frame::trailers)))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_none()
    }
}
