//! What lastwords reads from a request's head, in one pass and without allocating.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header};

use crate::{
    note::method_index,
    request::budget::headers,
    util::{clock, clock::Nanos},
};

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
pub(crate) struct Head<'a> {
    pub(crate) method: &'a Method,
    pub(crate) uri: &'a Uri,
    pub(crate) version: http::Version,
    pub(crate) headers: &'a HeaderMap,
    /// Empty where the layer cannot see one.
    pub(crate) route: &'a str,
    pub(crate) known: &'a Known<'a>,
}

/// The headers that are of use.
#[derive(Debug, Default)]
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
pub(crate) struct Known<'a> {
    pub(crate) grpc: bool,
    /// It is a job and no request.
    pub(crate) job: bool,
    pub(crate) host: Option<&'a HeaderValue>,
    pub(crate) user_agent: Option<&'a HeaderValue>,
    pub(crate) traceparent: Option<&'a HeaderValue>,
    pub(crate) tracestate: Option<&'a HeaderValue>,
    pub(crate) baggage: Option<&'a HeaderValue>,
    request_id: Option<&'a HeaderValue>,
    grpc_timeout: Option<&'a HeaderValue>,
    request_start: Option<&'a HeaderValue>,
}

#[inline]
pub(crate) fn route<B>(_request: &Request<B>) -> &str {
    #[cfg(feature = "axum")]
    if let Some(route) = _request.extensions().get::<axum::extract::MatchedPath>() {
        return route.as_str();
    }
    ""
}

impl<'a> Head<'a> {
    #[inline(always)]
    pub(crate) fn of<B>(request: &'a Request<B>, known: &'a mut Known<'a>) -> Self {
        let headers = request.headers();
        if !headers.is_empty() {
            known.read(headers);
        }
        let (method, uri, version) = (request.method(), request.uri(), request.version());
        Self { method, uri, version, headers, route: route(request), known }
    }

    /// Whether this describes a job, whose name is the route.
    #[inline]
    pub(crate) fn is_job(&self) -> bool {
        self.known.job
    }

    /// The method's place in [`METHODS`](crate::note::METHODS).
    #[inline]
    pub(crate) fn method_index(&self) -> usize {
        method_index(self.method)
    }

    /// Empty if it has none.
    #[inline]
    pub(crate) fn request_id(&self) -> &'a [u8] {
        self.known.request_id.map_or(&[], HeaderValue::as_bytes)
    }

    /// How long a proxy says that it has queued.
    #[inline]
    pub(crate) fn queued(&self) -> Option<Nanos> {
        headers::queued(self.known.request_start?.as_bytes(), clock::unix_now())
    }

    /// How long a gRPC client says that it waits.
    #[inline]
    pub(crate) fn grpc_timeout(&self) -> Option<Nanos> {
        headers::grpc_timeout(self.known.grpc_timeout.filter(|_| self.known.grpc)?.as_bytes())
    }
}

impl<'a> Known<'a> {
    /// Walking the few headers of a request costs less than hashing these names. Comparing them as
    /// names costs less than as text, which a standard one has to look up.
    fn read(&mut self, headers: &'a HeaderMap) {
        const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
        const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
        const BAGGAGE: HeaderName = HeaderName::from_static("baggage");
        const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
        const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
        const REQUEST_START: HeaderName = HeaderName::from_static("x-request-start");

        for (name, value) in headers {
            if name == header::HOST {
                self.host.get_or_insert(value);
            } else if name == header::USER_AGENT {
                self.user_agent.get_or_insert(value);
            } else if name == header::CONTENT_TYPE {
                self.grpc = is_grpc(value.as_bytes());
            } else if name == TRACEPARENT {
                self.traceparent.get_or_insert(value);
            } else if name == TRACESTATE {
                self.tracestate.get_or_insert(value);
            } else if name == BAGGAGE {
                self.baggage.get_or_insert(value);
            } else if name == REQUEST_ID {
                self.request_id = Some(value);
            } else if name == GRPC_TIMEOUT {
                self.grpc_timeout = Some(value);
            } else if name == REQUEST_START {
                self.request_start.get_or_insert(value);
            }
        }
    }
}

/// gRPC-Web is not gRPC here: its client expects another content type back.
fn is_grpc(content_type: &[u8]) -> bool {
    content_type.split_at_checked(16).is_some_and(|(name, rest)| {
        name.eq_ignore_ascii_case(b"application/grpc")
            && matches!(rest.first(), None | Some(b'+' | b';' | b' '))
    })
}
