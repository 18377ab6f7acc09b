//! The responses that lastwords gives in place of a handler's.

use std::{any::Any, convert::Infallible};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{
    BodyExt, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};

use crate::{BoxError, note::Cause};

/// An extractor's rejection.
#[cfg(feature = "axum")]
pub(crate) const NO_LAYER: (StatusCode, &str) =
    (StatusCode::INTERNAL_SERVER_ERROR, "this handler must run behind lastwords' TimeoutLayer, serve or run");

/// Which response a request gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub(crate) cause: Cause,
    /// The client's own upload ran out the time.
    pub(crate) upload: bool,
    pub(crate) grpc: bool,
}

impl Verdict {
    fn plain(self) -> (StatusCode, &'static str) {
        match self.cause {
            Cause::Panic => (StatusCode::INTERNAL_SERVER_ERROR, "internal server error\n"),
            Cause::Shutdown => (StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down\n"),
            Cause::Expired => (StatusCode::SERVICE_UNAVAILABLE, "the request waited too long\n"),
            _ if self.upload => (StatusCode::REQUEST_TIMEOUT, "the request body came too slowly\n"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "the request timed out\n"),
        }
    }

    /// The user's response stands in for our 503. The others take only its headers, such as CORS.
    fn is_replaceable(self) -> bool {
        !self.grpc && self.plain().0 == StatusCode::SERVICE_UNAVAILABLE
    }

    pub(crate) fn status(self, custom: Option<&Response<Bytes>>) -> StatusCode {
        match custom {
            Some(custom) if self.is_replaceable() => custom.status(),
            _ if self.grpc => StatusCode::OK,
            _ => self.plain().0,
        }
    }

    pub(crate) fn response(self, custom: Option<&Response<Bytes>>) -> Response<Bytes> {
        let (_, text) = self.plain();
        let mut response = custom.cloned().unwrap_or_default();
        response.extensions_mut().insert(self.cause);
        let headers = response.headers_mut();
        // Whoever writes the response frames it.
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::TRANSFER_ENCODING);
        if custom.is_some() && self.is_replaceable() {
            return response;
        }
        headers.remove(header::CONTENT_ENCODING);
        let (content_type, body) = if self.grpc {
            headers.insert("grpc-status", u16::from(self.cause.grpc_status()).into());
            headers.insert("grpc-message", HeaderValue::from_static(text.trim_end()));
            ("application/grpc", "")
        } else {
            ("text/plain; charset=utf-8", text)
        };
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        *response.status_mut() = self.status(None);
        *response.body_mut() = Bytes::from_static(body.as_bytes());
        response
    }
}

/// Puts `text` into the service's own body type. No trait builds every body from bytes, so the
/// common types are known by name, and any other stays empty.
pub(crate) fn body<B: Default + 'static>(text: Bytes) -> B {
    let mut body = B::default();
    if text.is_empty() {
        return body;
    }
    let full = || Full::new(text.clone());
    macro_rules! fill {
        ($($(#[$only:meta])* $type:ty => $value:expr,)*) => {$(
            $(#[$only])*
            if let Some(known) = (&mut body as &mut dyn Any).downcast_mut::<$type>() {
                *known = $value;
            }
        )*};
    }
    macro_rules! fill_boxes {
        ($($(#[$only:meta])* $error:ty),*) => {$(fill! {
            $(#[$only])* BoxBody<Bytes, $error> => full().map_err(|never| match never {}).boxed(),
            $(#[$only])* UnsyncBoxBody<Bytes, $error> => full().map_err(|never| match never {}).boxed_unsync(),
        })*};
    }
    fill! {
        #[cfg(feature = "axum")] axum::body::Body => text.clone().into(),
        #[cfg(feature = "grpc")] tonic::body::Body => tonic::body::Body::new(full()),
        Full<Bytes> => full(),
        String => String::from_utf8_lossy(&text).into_owned(),
    }
    fill_boxes!(
        Infallible,
        BoxError,
        std::io::Error,
        #[cfg(feature = "hyper")]
        hyper::Error
    );
    body
}
