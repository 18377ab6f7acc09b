//! The request body, wrapped so that time spent waiting for the client is charged to the client.

use std::{
    mem,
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

use self::sealed::Sealed;
use crate::request::{RequestHandle, state::Event};

mod sealed {
    pub trait Sealed {}
}

/// Tells a request's budget when reading its body waits.
#[derive(Debug)]
pub struct Meter {
    request: Option<RequestHandle>,
    waiting: bool,
}

impl Meter {
    /// Without a request, it does nothing.
    #[inline]
    pub(super) fn of(request: Option<RequestHandle>) -> Self {
        Self { request, waiting: false }
    }

    #[inline]
    fn set_waiting(&mut self, waiting: bool) {
        if let Some(request) = self.request.filter(|_| self.waiting != waiting) {
            self.waiting = waiting;
            request.with(|entry| entry.handle(Event::Uploading(waiting)));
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
        Self { inner, meter: Meter::of(None) }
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
/// behind the layer is not affected. hyper's `Incoming` becomes a [`RequestBody`]. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "lastwords cannot tell how long a `{Self}` waits for its client",
    note = "wrap the body in `lastwords::RequestBody::new` before the layer, or use `TimeoutLayer::keep_body`"
)]
pub trait Metered: Sized + Sealed {
    /// The body that the inner service gets.
    type Output;

    #[doc(hidden)]
    fn is_pending(&self) -> bool;
    /// Meters the body where it is, if it keeps its type.
    #[doc(hidden)]
    fn meter(&mut self, _: Meter) {}
    #[doc(hidden)]
    fn wrap(request: Request<Self>, meter: Meter) -> Request<Self::Output>;
}

macro_rules! keeps_its_type {
    ($($(#[$only:meta])* [$($generics:tt)*] $type:ty $(, $boxed:expr)?;)*) => {$(
        $(#[$only])*
        impl<$($generics)*> Sealed for $type {}

        $(#[$only])*
        impl<$($generics)*> Metered for $type {
            type Output = Self;

            #[inline]
            fn is_pending(&self) -> bool {
                !self.is_end_stream()
            }

            $(fn meter(&mut self, meter: Meter) {
                *self = $boxed(RequestBody { inner: mem::take(self), meter });
            })?

            #[inline]
            fn wrap(request: Request<Self>, _: Meter) -> Request<Self> {
                request
            }
        }
    )*};
}

keeps_its_type! {
    #[cfg(feature = "axum")]
    [] axum::body::Body, Self::new;
    #[cfg(feature = "grpc")]
    [] tonic::body::Body, Self::new;
    [D: bytes::Buf + 'static, E: 'static] BoxBody<D, E>, BodyExt::boxed;
    [D: bytes::Buf + 'static, E: 'static] UnsyncBoxBody<D, E>, BodyExt::boxed_unsync;
    [D: bytes::Buf] Full<D>;
    [D: bytes::Buf] Empty<D>;
    [] String;
}

#[cfg(feature = "hyper")]
impl Sealed for hyper::body::Incoming {}
impl<B> Sealed for RequestBody<B> {}
impl Sealed for () {}
impl Sealed for MeterBody {}
impl Sealed for KeepBody {}

#[cfg(feature = "hyper")]
impl Metered for hyper::body::Incoming {
    type Output = RequestBody<Self>;

    #[inline]
    fn is_pending(&self) -> bool {
        !self.is_end_stream()
    }

    #[inline]
    fn wrap(request: Request<Self>, meter: Meter) -> Request<RequestBody<Self>> {
        request.map(|inner| RequestBody { inner, meter })
    }
}

impl<B: Body> Metered for RequestBody<B> {
    type Output = Self;

    #[inline]
    fn is_pending(&self) -> bool {
        !self.is_end_stream()
    }

    fn meter(&mut self, meter: Meter) {
        // The outermost layer has the request.
        if self.meter.request.is_none() {
            self.meter = meter;
        }
    }

    #[inline]
    fn wrap(request: Request<Self>, _: Meter) -> Request<Self> {
        request
    }
}

impl Metered for () {
    type Output = ();

    #[inline]
    fn is_pending(&self) -> bool {
        false
    }

    #[inline]
    fn wrap(request: Request<()>, _: Meter) -> Request<()> {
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

/// How a layer treats a request body of type `B`: [`MeterBody`] or [`KeepBody`]. The trait is sealed.
pub trait BodyMode<B>: Sealed {
    /// The body that the inner service gets.
    type Body;

    #[doc(hidden)]
    const METERS: bool;
    #[doc(hidden)]
    fn is_pending(body: &B) -> bool;
    #[doc(hidden)]
    fn meter(_: &mut B, _: Meter) {}
    #[doc(hidden)]
    fn wrap(request: Request<B>, meter: Meter) -> Request<Self::Body>;
}

impl<B: Metered> BodyMode<B> for MeterBody {
    type Body = B::Output;
    const METERS: bool = true;

    #[inline]
    fn is_pending(body: &B) -> bool {
        body.is_pending()
    }

    #[inline]
    fn meter(body: &mut B, meter: Meter) {
        body.meter(meter);
    }

    #[inline]
    fn wrap(request: Request<B>, meter: Meter) -> Request<B::Output> {
        B::wrap(request, meter)
    }
}

impl<B: Body> BodyMode<B> for KeepBody {
    type Body = B;
    const METERS: bool = false;

    fn is_pending(body: &B) -> bool {
        !body.is_end_stream()
    }

    fn wrap(request: Request<B>, _: Meter) -> Request<B> {
        request
    }
}
