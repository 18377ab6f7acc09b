//! The responses that lastwords gives in place of a handler's.

use std::{any::Any, convert::Infallible};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{
    BodyExt, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};

use crate::{BoxError, note::Cause};

/// An extractor's rejection.
#[cfg(feature = "axum")]
pub(crate) const NO_LAYER: (StatusCode, &str) =
    (StatusCode::INTERNAL_SERVER_ERROR, "this handler must run behind lastwords' TimeoutLayer, serve or run");

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// What the client speaks, by its request's content type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    #[default]
    Http,
    Grpc,
    GrpcWeb,
    GrpcWebText,
}

impl Protocol {
    pub(crate) fn of_content_type(content_type: &[u8]) -> Self {
        let name = content_type.split(|byte| matches!(byte, b'+' | b';' | b' ')).next().unwrap_or_default();
        let grpc = [Self::Grpc, Self::GrpcWeb, Self::GrpcWebText];
        grpc.into_iter()
            .find(|it| name.eq_ignore_ascii_case(it.content_type().as_bytes()))
            .unwrap_or(Self::Http)
    }

    pub(crate) fn of_headers(headers: &HeaderMap) -> Self {
        headers.get(header::CONTENT_TYPE).map_or(Self::Http, |it| Self::of_content_type(it.as_bytes()))
    }

    fn content_type(self) -> &'static str {
        match self {
            Self::Http => "text/plain; charset=utf-8",
            Self::Grpc => "application/grpc",
            Self::GrpcWeb => "application/grpc-web",
            Self::GrpcWebText => "application/grpc-web-text",
        }
    }

    /// The call's status, if this frame of its response has it.
    pub(crate) fn status_in(self, frame: &Frame<Bytes>) -> Option<u8> {
        /// gRPC-Web sends its trailers as a message that starts with this byte and four of length.
        const TRAILERS: u8 = 0x80;

        let decoded;
        let message = match (frame.data_ref(), self) {
            (None, _) => return grpc_status(frame.trailers_ref()?),
            (Some(data), Self::GrpcWeb) => &data[..],
            // That byte, in Base64, before a length of less than 256 MB.
            (Some(data), Self::GrpcWebText) if data.starts_with(b"gA") => {
                decoded = BASE64_STANDARD.decode(data).ok()?;
                &decoded[..]
            }
            _ => return None,
        };
        let [TRAILERS, _, _, _, _, trailers @ ..] = message else { return None };
        str::from_utf8(trailers)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("grpc-status:")?.trim().parse().ok())
    }
}

#[inline]
pub(crate) fn grpc_status(headers: &HeaderMap) -> Option<u8> {
    // Walking the few headers of a response costs less than hashing the name.
    let (_, status) = headers.iter().find(|(name, _)| name.as_str() == "grpc-status")?;
    status.to_str().ok()?.parse().ok()
}

pub(crate) fn grpc_trailers(cause: Cause) -> HeaderMap {
    HeaderMap::from_iter([
        (HeaderName::from_static("grpc-status"), u16::from(cause.grpc_status()).into()),
        (HeaderName::from_static("grpc-message"), HeaderValue::from_static(text(cause).trim_end())),
    ])
}

/// What the client is told.
pub(crate) fn text(cause: Cause) -> &'static str {
    match cause {
        Cause::Panic | Cause::BodyError => "internal server error\n",
        Cause::Shutdown => "the server is shutting down\n",
        Cause::Expired => "the request waited too long\n",
        Cause::Refused => "the server cannot take the request now\n",
        Cause::Stalled => "the response stalled\n",
        _ => "the request timed out\n",
    }
}

/// Which response a request gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub(crate) cause: Cause,
    /// The client's own upload ran out the time.
    pub(crate) upload: bool,
    pub(crate) protocol: Protocol,
}

impl Verdict {
    fn own_status(self) -> StatusCode {
        match self.cause {
            _ if self.protocol != Protocol::Http => StatusCode::OK,
            Cause::Panic => StatusCode::INTERNAL_SERVER_ERROR,
            _ if self.upload => StatusCode::REQUEST_TIMEOUT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// The user's response stands in for our 503. The others take only its headers, such as CORS.
    fn is_replaceable(self) -> bool {
        self.own_status() == StatusCode::SERVICE_UNAVAILABLE
    }

    pub(crate) fn status(self, custom: Option<&Response<Bytes>>) -> StatusCode {
        custom.filter(|_| self.is_replaceable()).map_or(self.own_status(), Response::status)
    }

    pub(crate) fn response(self, custom: Option<&Response<Bytes>>, request_id: &[u8]) -> Response<Bytes> {
        let mut response = custom.cloned().unwrap_or_default();
        response.extensions_mut().insert(self.cause);
        let headers = response.headers_mut();
        if let Some(id) = HeaderValue::from_bytes(request_id).ok().filter(|id| !id.is_empty()) {
            headers.entry(REQUEST_ID).or_insert(id);
        }
        // Whoever writes the response frames it.
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::TRANSFER_ENCODING);
        if custom.is_some() && self.is_replaceable() {
            return response;
        }
        headers.remove(header::CONTENT_ENCODING);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(self.protocol.content_type()));
        let body = if self.protocol != Protocol::Http {
            headers.extend(grpc_trailers(self.cause));
            ""
        } else if self.upload {
            "the request body came too slowly\n"
        } else {
            text(self.cause)
        };
        *response.status_mut() = self.own_status();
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
