//! A request body on its way out, with enough of it kept to start over.

use std::{
    collections::VecDeque,
    future::poll_fn,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use h2::{Reason, SendStream};
use http::HeaderMap;
use http_body::Body;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};

use crate::BoxError;

/// A body that goes on after this many bytes can no longer be sent again. A body that is one chunk
/// always can: it was in memory anyway.
const REPLAY_LIMIT: usize = 1 << 20;

#[derive(Clone)]
enum Piece {
    Data { bytes: Bytes, last: bool },
    Trailers(HeaderMap),
}

pub(super) struct Upload {
    body: UnsyncBoxBody<Bytes, BoxError>,
    length: Option<u64>,
    /// Taken from the body, and not yet on the current stream.
    unsent: VecDeque<Piece>,
    /// All that is on the current stream; `None` once some of it has been let go.
    sent: Option<Vec<Piece>>,
    sent_bytes: usize,
    done: bool,
}

impl Upload {
    pub fn new<B>(body: B) -> Self
    where
        B: Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let (length, done) = (body.size_hint().exact(), body.is_end_stream());
        let body = body
            .map_frame(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
            .map_err(Into::into)
            .boxed_unsync();
        Self { body, length, unsent: VecDeque::new(), sent: Some(Vec::new()), sent_bytes: 0, done }
    }

    pub fn length(&self) -> Option<u64> {
        self.length
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Goes back to the first byte, for a new stream, if that is still possible.
    pub fn rewind(&mut self) -> bool {
        let Some(sent) = &mut self.sent else { return false };
        for piece in mem::take(sent).into_iter().rev() {
            self.unsent.push_front(piece);
            self.done = false;
        }
        self.sent_bytes = 0;
        true
    }

    /// The response has begun, so the request will not be sent again, but its body may go on.
    pub fn finish_in_background(mut self, mut sink: SendStream<Bytes>) {
        if !self.done {
            self.sent = None;
            tokio::spawn(async move {
                if let Err(error) = poll_fn(|cx| self.poll_send(&mut sink, cx)).await {
                    tracing::debug!(%error, "the request body failed after the response had begun");
                }
            });
        }
    }

    /// Ready when the body or the stream has ended. Fails only if the body does: the response
    /// reports what happened to the stream.
    pub fn poll_send(
        &mut self,
        sink: &mut SendStream<Bytes>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BoxError>> {
        while !self.done && sink.poll_reset(cx).is_pending() {
            if self.unsent.is_empty() {
                let piece = ready!(self.poll_piece(cx)).inspect_err(|_| sink.send_reset(Reason::CANCEL))?;
                self.unsent.push_back(piece);
            }
            let size = self.unsent.front().map_or(0, Piece::size);
            if size > 0 && !ready!(poll_room(sink, cx)) {
                break;
            }
            let Some(piece) = self.unsent.pop_front() else { break };
            self.keep(&piece);
            self.done = !matches!(piece, Piece::Data { last: false, .. });
            let sent = match piece {
                Piece::Data { bytes, last } => sink.send_data(bytes, last),
                Piece::Trailers(trailers) => sink.send_trailers(trailers),
            };
            if sent.is_err() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, BoxError>> {
        loop {
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()? else {
                return Poll::Ready(Ok(Piece::Data { bytes: Bytes::new(), last: true }));
            };
            match frame.into_data().map_err(http_body::Frame::into_trailers) {
                Ok(bytes) if bytes.is_empty() => {}
                Ok(bytes) => return Poll::Ready(Ok(Piece::Data { bytes, last: self.body.is_end_stream() })),
                Err(Ok(trailers)) => return Poll::Ready(Ok(Piece::Trailers(trailers))),
                Err(Err(_unknown_kind)) => {}
            }
        }
    }

    fn keep(&mut self, piece: &Piece) {
        if piece.size() > 0 && self.sent_bytes >= REPLAY_LIMIT {
            self.sent = None;
        }
        if let Some(sent) = &mut self.sent {
            self.sent_bytes += piece.size();
            sent.push(piece.clone());
        }
    }
}

impl Piece {
    /// What it counts against flow control.
    fn size(&self) -> usize {
        match self {
            Self::Data { bytes, .. } => bytes.len(),
            Self::Trailers(_) => 0,
        }
    }
}

/// Waits for the peer to have room for one more byte; false if the stream has ended. `h2` holds the
/// rest of a chunk, so no more than one chunk is ever buffered beyond the window.
fn poll_room(sink: &mut SendStream<Bytes>, cx: &mut Context<'_>) -> Poll<bool> {
    sink.reserve_capacity(1);
    while sink.capacity() == 0 {
        if !matches!(ready!(sink.poll_capacity(cx)), Some(Ok(_))) {
            return Poll::Ready(false);
        }
    }
    Poll::Ready(true)
}
