//! What lastwords reads from a request's head, in one pass and without allocating.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header};

use crate::{
    note::method_index,
    recorder::requests::Summary,
    request::{budget::headers, reply::Protocol},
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
    /// A router has taken it to a nested service, which gets no route.
    pub(crate) routed: bool,
    pub(crate) known: &'a Known<'a>,
}

/// The headers that are of use.
#[derive(Debug, Default)]
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
pub(crate) struct Known<'a> {
    /// gRPC or gRPC-Web.
    pub(crate) grpc: bool,
    pub(crate) protocol: Protocol,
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

/// What tells the request that a layer has started from one that its handler sends to another server.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Identity {
    /// Where the text of the URI's authority is, which stays when a request is moved, cloned or routed.
    authority: usize,
    routed: bool,
}

impl Identity {
    /// A client's request names the server that it goes to, even if it is the handler's own, passed on.
    pub(crate) fn may_be_inside(self, outer: Self) -> bool {
        self.authority == 0 || self.authority == outer.authority
    }

    /// Whether it has come through a router, which may have changed its path.
    pub(crate) fn is_routed(self) -> bool {
        self.routed
    }
}

#[inline]
fn is_nested<B>(_request: &Request<B>) -> bool {
    cfg_select! {
        feature = "axum" => { _request.extensions().get::<axum::extract::NestedPath>().is_some() }
        _ => { false }
    }
}

#[inline]
fn route<B>(_request: &Request<B>) -> &str {
    #[cfg(feature = "axum")]
    if let Some(route) = _request.extensions().get::<axum::extract::MatchedPath>() {
        return route.as_str();
    }
    ""
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn of<B>(request: &'a Request<B>, known: &'a mut Known<'a>) -> Self {
        let headers = request.headers();
        if !headers.is_empty() {
            known.read(headers);
        }
        let (method, uri, version) = (request.method(), request.uri(), request.version());
        let route = route(request);
        Self { method, uri, version, headers, route, routed: route.is_empty() && is_nested(request), known }
    }

    /// Whether this describes a job, whose name is the route.
    #[inline]
    pub(super) fn summary(&self) -> Summary<'a> {
        Summary {
            method: self.method_index(),
            grpc: self.known.grpc,
            job: self.known.job,
            traceparent: self.known.traceparent.map_or(&[], HeaderValue::as_bytes),
            id: self.request_id(),
            path: self.uri.path(),
            route: self.route,
        }
    }

    #[inline]
    #[cfg(feature = "otel")]
    pub(crate) fn is_job(&self) -> bool {
        self.known.job
    }

    #[inline]
    pub(crate) fn identity(&self) -> Identity {
        let authority = self.uri.authority().map_or(0, |authority| authority.as_str().as_ptr().addr());
        Identity { authority, routed: self.routed || !self.route.is_empty() }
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
    pub(crate) fn of_job() -> Self {
        Self { job: true, ..Self::default() }
    }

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
                self.protocol = Protocol::of_content_type(value.as_bytes());
                self.grpc = self.protocol != Protocol::Http;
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
