//! The response body, wrapped so that the request lasts until its end.
//!
//! The layer keeps the service's body type, so it can wrap only the types that hold any other body and
//! whose error it can make.

use std::{
    any::Any,
    fmt::Display,
    io,
    mem::{self, ManuallyDrop},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{
    Full,
    combinators::{BoxBody, UnsyncBoxBody},
};

use crate::{
    note::Cause,
    request::{
        InFlight,
        reply::{self, Protocol},
        sink::Outcome,
    },
    util::error::BoxError,
};

type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

/// A body type that can hold a body made around one of its own.
trait Erased: Body<Data = Bytes, Error: Display + Send + Sync + Unpin> + Default + Unpin + 'static {
    fn of_bytes(bytes: Bytes) -> Self;
    fn of_resumed(body: Resumed<Self>) -> Self;
    fn of_watched(body: Watched<Self>) -> Self;
    fn error(error: io::Error) -> Self::Error;
}

macro_rules! erased {
    ($($(#[$only:meta])* $type:ty, $error:expr;)*) => {
        $($(#[$only])* impl Erased for $type {
            fn of_bytes(bytes: Bytes) -> Self {
                let error = |never: std::convert::Infallible| -> Self::Error { match never {} };
                Self::new(http_body_util::BodyExt::map_err(Full::new(bytes), error))
            }

            fn of_resumed(body: Resumed<Self>) -> Self {
                Self::new(body)
            }

            fn of_watched(body: Watched<Self>) -> Self {
                Self::new(body)
            }

            fn error(error: io::Error) -> Self::Error {
                $error(error)
            }
        })*

        /// Whether the body is of a type that can be watched, and has more to do than hand over bytes
        /// that it has. The application's code may run.
        #[inline]
        pub(super) fn streams<B: 'static>(body: &mut B, cx: &mut Context<'_>) -> bool {
            $($(#[$only])* if let Some(body) = (body as &mut dyn Any).downcast_mut::<$type>() {
                return has_more(body, cx);
            })*
            false
        }

        /// Makes the request last until the end of a body that [`streams`]. It comes back if it has failed first.
        pub(super) fn watch<B: 'static>(response: &mut Response<B>, mut in_flight: InFlight) -> Result<(), InFlight> {
            let (status, grpc_status) = (response.status(), reply::grpc_status(response.headers()));
            let Some(asked) = in_flight.begin_body(status) else { return Err(in_flight) };
            // Any route can be sent a gRPC request, and trailers would make another kind of body look whole.
            let protocol = if asked == Protocol::Http { asked } else { Protocol::of_headers(response.headers()) };
            let declared = content_length(response.headers());
            $($(#[$only])* if let Some(body) = (response.body_mut() as &mut dyn Any).downcast_mut::<$type>() {
                let length = declared.or(body.size_hint().exact());
                let (inner, sent) = (mem::take(body), Sent { protocol, grpc_status, length, bytes: 0 });
                *body = Erased::of_watched(Watched { inner, in_flight: Some(in_flight), status, sent, broken: false });
                return Ok(());
            })*
            Ok(())
        }
    };
}

erased! {
    #[cfg(feature = "axum")]
    axum::body::Body, axum::Error::new;
    #[cfg(feature = "grpc")]
    tonic::body::Body, tonic::Status::from;
    BoxBody<Bytes, BoxError>, BoxError::from;
    UnsyncBoxBody<Bytes, BoxError>, BoxError::from;
    BoxBody<Bytes, io::Error>, io::Error::from;
    UnsyncBoxBody<Bytes, io::Error>, io::Error::from;
}

fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// A box hides whether it holds bytes or a stream of a known length, so such a body is polled once to tell.
#[inline]
fn has_more<B: Erased>(body: &mut B, cx: &mut Context<'_>) -> bool {
    if body.is_end_stream() {
        return false;
    }
    let Some(length) = body.size_hint().exact() else { return true };
    let Poll::Ready(first) = Pin::new(&mut *body).poll_frame(cx) else { return true };
    let first = match first.map(|frame| frame.map(Frame::into_data)) {
        Some(Ok(Ok(bytes))) if body.is_end_stream() && bytes.len() as u64 == length => {
            *body = B::of_bytes(bytes);
            return false;
        }
        other => other.map(|frame| frame.map(|data| data.map_or_else(|trailers| trailers, Frame::data))),
    };
    *body = B::of_resumed(Resumed { first: Some(first), length, rest: mem::take(body) });
    true
}

/// A body of which one frame has been taken, with that frame put back.
struct Resumed<B: Body> {
    first: Option<Option<Result<Frame<Bytes>, B::Error>>>,
    length: u64,
    rest: B,
}

impl<B: Erased> Body for Resumed<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Error> {
        match self.first.take() {
            Some(first) => Poll::Ready(first),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.first.is_some() { SizeHint::with_exact(self.length) } else { self.rest.size_hint() }
    }
}

/// What a response's head and its frames so far say of it.
struct Sent {
    protocol: Protocol,
    grpc_status: Option<u8>,
    /// Its `Content-Length`.
    length: Option<u64>,
    bytes: u64,
}

impl Sent {
    #[inline]
    fn add(&mut self, frame: &Frame<Bytes>) {
        if self.protocol != Protocol::Http {
            self.grpc_status = self.protocol.status_in(frame).or(self.grpc_status);
        }
        self.bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
    }

    #[inline]
    fn is_too_long(&self) -> bool {
        self.length.is_some_and(|length| self.bytes > length)
    }

    /// What is wrong with a body that ends here.
    fn wrong_length(&self) -> Option<String> {
        let length = self.length.filter(|length| *length != self.bytes)?;
        Some(match length.checked_sub(self.bytes) {
            Some(owed) => format!("it ended {owed} bytes short of its Content-Length"),
            None => format!("it went past its Content-Length of {length}"),
        })
    }
}

struct Watched<B: Erased> {
    inner: B,
    /// `None` once the request has ended.
    in_flight: Option<InFlight>,
    status: StatusCode,
    sent: Sent,
    /// It has been ended in the application's place.
    broken: bool,
}

impl<B: Erased> Watched<B> {
    /// As the request's code, so that the watchdog sees a destructor that blocks.
    fn drop_inner(&mut self) {
        if let Some(in_flight) = &self.in_flight {
            let _ = in_flight.run(|| self.inner = B::default());
        }
    }

    fn complete(&mut self) -> Result<(), InFlight> {
        self.drop_inner();
        let outcome =
            Outcome { status: Some(self.status), grpc_status: self.sent.grpc_status, ..Outcome::default() };
        self.in_flight.take().map_or(Ok(()), |in_flight| in_flight.complete(|| outcome))
    }

    /// Ends the request with the last thing that the body gave.
    #[inline(never)]
    fn end(&mut self, last: Option<Result<Frame<Bytes>, B::Error>>) -> Polled<B::Error> {
        let Some(in_flight) = &self.in_flight else { return Poll::Ready(last) };
        if let Some(Err(error)) = &last {
            in_flight.fail(Cause::BodyError, Some(error.to_string()));
            self.broken = true;
            self.drop_inner();
            self.in_flight = None;
            return Poll::Ready(last);
        }
        if let Some(error) = self.sent.wrong_length() {
            in_flight.fail(Cause::BodyError, Some(error));
        }
        if let Err(failed) = self.complete() {
            self.in_flight = Some(failed);
            return self.break_off();
        }
        Poll::Ready(last)
    }

    /// Ends the body so that the client cannot take it for whole.
    #[cold]
    fn break_off(&mut self) -> Polled<B::Error> {
        self.broken = true;
        self.drop_inner();
        let cause = self.in_flight.take().and_then(|failed| failed.cause()).unwrap_or(Cause::BodyError);
        Poll::Ready(Some(match self.sent.protocol {
            Protocol::Grpc => Ok(Frame::trailers(reply::grpc_trailers(cause))),
            _ => Err(B::error(io::Error::other(reply::text(cause).trim_end()))),
        }))
    }
}

impl<B: Erased> Body for Watched<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Error> {
        let this = self.get_mut();
        let Some(in_flight) = &mut this.in_flight else { return Pin::new(&mut this.inner).poll_frame(cx) };
        // A frame is large, so it is written here and not passed up as the poll's result. With `ManuallyDrop`,
        // the assignment has no earlier value to drop. That value is only ever `Pending`.
        let mut polled = ManuallyDrop::new(Poll::Pending);
        let poll = |cx: &mut Context<'_>| {
            let frame = Pin::new(&mut this.inner).poll_frame(cx);
            let has_more = match &frame {
                Poll::Pending => return Poll::Pending,
                Poll::Ready(Some(Ok(frame))) => {
                    this.sent.add(frame);
                    frame.is_data() && !this.sent.is_too_long() && !this.inner.is_end_stream()
                }
                Poll::Ready(_) => false,
            };
            polled = ManuallyDrop::new(frame);
            Poll::Ready(has_more)
        };
        match ready!(in_flight.poll(cx, poll)) {
            Ok(true) => {
                in_flight.progress();
                ManuallyDrop::into_inner(polled)
            }
            Ok(false) => this.end(ready!(ManuallyDrop::into_inner(polled))),
            Err(_) => this.break_off(),
        }
    }

    fn is_end_stream(&self) -> bool {
        !self.broken && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.broken { SizeHint::default() } else { self.inner.size_hint() }
    }
}

impl<B: Erased> Drop for Watched<B> {
    fn drop(&mut self) {
        let Some(in_flight) = &mut self.in_flight else { return };
        in_flight.cancel(|cx| Pin::new(&mut self.inner).poll_frame(cx).map(drop));
        if self.sent.protocol != Protocol::Http {
            self.sent.grpc_status.get_or_insert(Cause::Cancelled.grpc_status());
        }
        let _ = self.complete();
    }
}
