//! The request body, wrapped so that time spent waiting for the client is charged to the client.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::Request;
use http_body::{Body, Frame, SizeHint};
use http_body_util::{
    BodyExt, Empty, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};
use pin_project::pin_project;

use crate::flight::Ticket;

/// Tells a request's budget when reading its body waits.
#[derive(Debug)]
pub struct Meter {
    ticket: Option<Ticket>,
    waiting: bool,
}

impl Meter {
    pub(super) const OFF: Self = Self { ticket: None, waiting: false };

    pub(super) fn of(ticket: Ticket) -> Self {
        Self { ticket: Some(ticket), waiting: false }
    }

    fn set_waiting(&mut self, waiting: bool) {
        if let Some(ticket) = self.ticket.filter(|_| self.waiting != waiting) {
            self.waiting = waiting;
            ticket.with(|entry| entry.budget.set_waiting(waiting, entry.worker().now()));
        }
    }
}

impl Drop for Meter {
    #[inline]
    fn drop(&mut self) {
        if self.waiting {
            self.set_waiting(false);
        }
    }
}

/// A request body whose waits are charged to the client.
///
/// A service behind the layer gets this in place of hyper's `Incoming`.
#[pin_project]
#[derive(Debug)]
pub struct RequestBody<B> {
    #[pin]
    inner: B,
    meter: Meter,
}

impl<B> RequestBody<B> {
    /// Makes any body [`Metered`].
    pub fn new(inner: B) -> Self {
        Self { inner, meter: Meter::OFF }
    }
}

impl<B: Body> Body for RequestBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let polled = this.inner.poll_frame(cx);
        this.meter.set_waiting(polled.is_pending());
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

/// A request body that the layer can meter.
///
/// The bodies of axum and tonic, boxed bodies and bodies in memory keep their type, so middleware
/// behind the layer is not affected. hyper's `Incoming` becomes a [`RequestBody`].
#[diagnostic::on_unimplemented(
    message = "lastwords cannot tell how long a `{Self}` waits for its client",
    note = "wrap the body in `lastwords::RequestBody::new` before the layer, or use `TimeoutLayer::keep_body`"
)]
pub trait Metered: Sized {
    /// The body that the inner service gets.
    type Output;

    #[doc(hidden)]
    fn is_pending(&self) -> bool;
    #[doc(hidden)]
    fn metered(request: Request<Self>, meter: Meter) -> Request<Self::Output>;
}

macro_rules! metered {
    ($($(#[$only:meta])* [$($generics:tt)*] $type:ty => $output:ty, |$request:ident, $meter:ident| $wrap:expr;)*) => {$(
        $(#[$only])*
        impl<$($generics)*> Metered for $type {
            type Output = $output;

            #[inline]
            fn is_pending(&self) -> bool {
                !self.is_end_stream()
            }

            #[inline(always)]
            fn metered($request: Request<Self>, $meter: Meter) -> Request<$output> {
                $wrap
            }
        }
    )*};
}

/// Wraps the body and boxes it again, unless there is nothing to meter.
#[inline(always)]
fn reboxed<B: Default>(
    mut request: Request<B>,
    meter: Meter,
    boxed: impl FnOnce(RequestBody<B>) -> B,
) -> Request<B> {
    if meter.ticket.is_some() {
        rebox(request.body_mut(), meter, boxed);
    }
    request
}

#[inline(never)]
fn rebox<B: Default>(body: &mut B, meter: Meter, boxed: impl FnOnce(RequestBody<B>) -> B) {
    *body = boxed(RequestBody { inner: std::mem::take(body), meter });
}

metered! {
    #[cfg(feature = "axum")]
    [] axum::body::Body => Self, |request, meter| reboxed(request, meter, Self::new);
    #[cfg(feature = "grpc")]
    [] tonic::body::Body => Self, |request, meter| reboxed(request, meter, Self::new);
    #[cfg(feature = "hyper")]
    [] hyper::body::Incoming => RequestBody<Self>, |request, meter| request.map(|inner| RequestBody { inner, meter });
    [D: bytes::Buf + 'static, E: 'static] BoxBody<D, E> => Self, |request, meter| reboxed(request, meter, BodyExt::boxed);
    [D: bytes::Buf + 'static, E: 'static] UnsyncBoxBody<D, E> => Self, |request, meter| reboxed(request, meter, BodyExt::boxed_unsync);
    [B: Body] RequestBody<B> => Self, |request, meter| request.map(|body| Self {
        inner: body.inner,
        // The outermost layer has the request.
        meter: if body.meter.ticket.is_some() { body.meter } else { meter },
    });
    [D: bytes::Buf] Full<D> => Self, |request, _meter| request;
    [D: bytes::Buf] Empty<D> => Self, |request, _meter| request;
    [] String => Self, |request, _meter| request;
}

impl Metered for () {
    type Output = ();

    #[inline]
    fn is_pending(&self) -> bool {
        false
    }

    #[inline]
    fn metered(request: Request<()>, _: Meter) -> Request<()> {
        request
    }
}

/// The default way for a layer to treat request bodies: see [`Metered`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MeterBody;

/// The way of [`TimeoutLayer::keep_body`](super::TimeoutLayer::keep_body).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KeepBody;

pub trait Mode<B> {
    type Body;
    const METERS: bool;

    fn is_pending(body: &B) -> bool;
    fn wrap(request: Request<B>, meter: Meter) -> Request<Self::Body>;
}

impl<B: Metered> Mode<B> for MeterBody {
    type Body = B::Output;
    const METERS: bool = true;

    #[inline]
    fn is_pending(body: &B) -> bool {
        body.is_pending()
    }

    #[inline(always)]
    fn wrap(request: Request<B>, meter: Meter) -> Request<B::Output> {
        B::metered(request, meter)
    }
}

impl<B: Body> Mode<B> for KeepBody {
    type Body = B;
    const METERS: bool = false;

    fn is_pending(body: &B) -> bool {
        !body.is_end_stream()
    }

    fn wrap(request: Request<B>, _: Meter) -> Request<B> {
        request
    }
}
