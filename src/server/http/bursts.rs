//! Sends a burst of small chunks in few HTTP/2 frames, each of which costs both ends far more than copying a chunk.
//!
//! No chunk is kept back when the body is pending. This is inside the layer, so that such a body
//! does not count as standing still while its client has yet to read the joined chunks.

use std::{
    convert::Infallible,
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use axum::{body::Body, response::Response, routing::future::RouteFuture};
use bytes::{Bytes, BytesMut};
use http_body::{Body as _, Frame};

use crate::request::{reply::Protocol, watchdog};

const LARGEST_JOINED: usize = 1 << 10;
/// Joining stops at this size, which is well within the frame size that every client must take.
const ENOUGH: usize = 8 << 10;
/// So many small chunks within one tick of the watchdog are a burst. A body that is slow to make each chunk
/// has none, so its chunks do not wait for each other.
const BURST: usize = 16;

type Item = Option<Result<Frame<Bytes>, axum::Error>>;

/// A route's future.
pub(super) struct Routed {
    pub(super) future: RouteFuture<Infallible>,
    pub(super) is_http2: bool,
}

impl Future for Routed {
    type Output = Result<Response, Infallible>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut polled = Pin::new(&mut self.future).poll(cx);
        // tonic joins its own messages, and gRPC-Web's status is looked for at the start of a chunk.
        if self.is_http2
            && let Poll::Ready(Ok(response)) = &mut polled
            && response.body().size_hint().exact().is_none()
            && Protocol::of_headers(response.headers()) == Protocol::Http
        {
            let body = response.body_mut();
            *body = Body::new(Joining::new(mem::take(body), watchdog::ticks));
        }
        polled
    }
}

struct Joining<T> {
    inner: Body,
    ticks: T,
    /// How many small chunks in a row have been ready, and the tick in which they were.
    streak: (usize, u64),
    /// What came after the chunks that were joined last.
    next: Option<Box<Poll<Item>>>,
}

impl<T: Fn() -> u64> Joining<T> {
    fn new(inner: Body, ticks: T) -> Self {
        Self { inner, ticks, streak: (0, 0), next: None }
    }

    /// Counts what a poll gave, and returns it if it is a chunk of a burst.
    fn in_burst<'a>(&mut self, polled: &'a Poll<Item>) -> Option<&'a Bytes> {
        let small = match polled {
            Poll::Ready(Some(Ok(frame))) => frame.data_ref().filter(|data| data.len() <= LARGEST_JOINED),
            _ => None,
        };
        let ((count, since), tick) = (self.streak, (self.ticks)());
        self.streak = (if small.is_some() && tick == since { count + 1 } else { 0 }, tick);
        small.filter(|_| self.streak.0 > BURST)
    }
}

impl<T: Fn() -> u64 + Unpin> http_body::Body for Joining<T> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Item> {
        if let Some(next) = self.next.take() {
            // The body may be yielding to other tasks. Its own wake-up may have been spent since.
            if next.is_pending() {
                cx.waker().wake_by_ref();
            }
            return *next;
        }
        let mut joined = BytesMut::new();
        while joined.is_empty() || (joined.len() < ENOUGH && !self.inner.is_end_stream()) {
            let polled = Pin::new(&mut self.inner).poll_frame(cx);
            match self.in_burst(&polled) {
                Some(data) if !data.is_empty() => joined.extend_from_slice(data),
                _ if joined.is_empty() => return polled,
                _ => {
                    self.next = Some(Box::new(polled));
                    break;
                }
            }
        }
        Poll::Ready(Some(Ok(Frame::data(joined.freeze()))))
    }

    fn is_end_stream(&self) -> bool {
        self.next.is_none() && self.inner.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, task::Waker};

    use futures_util::stream;
    use http::HeaderMap;
    use http_body_util::StreamBody;
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug, PartialEq)]
    enum Step {
        Data(Vec<u8>),
        Pending,
        Trailers,
        Error,
    }

    /// What polling a body of these steps gives, up to its end.
    fn joined(steps: Vec<Step>, ticks: impl Fn() -> u64 + Unpin) -> Vec<Step> {
        let (mut steps, mut ended) = (steps.into_iter(), false);
        let frames = stream::poll_fn(move |_| {
            assert!(!ended, "it was polled after its end");
            let step = steps.next();
            ended = step.is_none();
            Poll::Ready(match step {
                Some(Step::Pending) => return Poll::Pending,
                Some(Step::Data(data)) => Some(Ok(Frame::data(Bytes::from(data)))),
                Some(Step::Trailers) => Some(Ok(Frame::trailers(HeaderMap::new()))),
                Some(Step::Error) => Some(Err("broken")),
                None => None,
            })
        });
        let mut body = Joining::new(Body::new(StreamBody::new(frames)), ticks);
        let poll = || match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending => Some(Step::Pending),
            Poll::Ready(item) => Some(match item? {
                Ok(frame) => frame.into_data().map_or(Step::Trailers, |data| Step::Data(data.into())),
                Err(_) => Step::Error,
            }),
        };
        std::iter::from_fn(poll).collect()
    }

    fn bytes(steps: &[Step]) -> Vec<u8> {
        steps
            .iter()
            .flat_map(|step| if let Step::Data(data) = step { data.clone() } else { Vec::new() })
            .collect()
    }

    fn rows(count: usize) -> Vec<Step> {
        vec![Step::Data(b"row".to_vec()); count]
    }

    #[test]
    fn burst_is_joined_up_to_where_the_body_waits() {
        let steps = [rows(BURST + 3), vec![Step::Pending], rows(2)].concat();
        let expected =
            [rows(BURST), vec![Step::Data(b"rowrowrow".to_vec()), Step::Pending], rows(2)].concat();
        assert_eq!(joined(steps, || 0), expected);
    }

    #[test]
    fn chunks_that_are_slow_to_make_go_out_singly() {
        let polls = Cell::new(0);
        assert_eq!(joined(rows(100), || polls.replace(polls.get() + 1) / BURST as u64), rows(100));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn bytes_waits_and_the_end_keep_their_order(
            steps in prop::collection::vec(
                prop_oneof![
                    1 => Just(Step::Pending),
                    80 => (any::<u8>(), 0..LARGEST_JOINED + 10).prop_map(|(byte, len)| Step::Data(vec![byte; len])),
                ],
                0..120,
            ),
            end in prop::option::of(prop_oneof![Just(Step::Trailers), Just(Step::Error)]),
        ) {
            let mut sent = joined(steps.iter().cloned().chain(end.clone()).collect(), || 0);
            prop_assert_eq!(sent.pop_if(|last| matches!(last, Step::Trailers | Step::Error)), end);
            let between_waits = |steps: &[Step]| Vec::from_iter(steps.split(|step| *step == Step::Pending).map(bytes));
            prop_assert_eq!(between_waits(&sent), between_waits(&steps));
            prop_assert!(sent.iter().all(|step| !matches!(step, Step::Data(data) if data.len() > ENOUGH + LARGEST_JOINED)));
        }
    }
}
