//! What the layer reads from a request's head, in one pass and without allocating.

use http::{HeaderValue, Request};

use crate::{
    budget::headers,
    clock::{self, NEVER, Nanos},
    note::method_index,
    recorder::card::Facts,
    state::live::Live,
};

#[derive(Debug)]
pub(super) struct Scan<'a> {
    pub(super) facts: Facts<'a>,
    grpc_timeout: Option<&'a HeaderValue>,
    request_start: Option<&'a HeaderValue>,
}

/// What a request's headers say about its time.
#[derive(Debug)]
pub(super) struct Claims {
    pub(super) wait: Option<Nanos>,
    /// The most that it may be granted; `None` if it has expired.
    pub(super) ceiling: Option<Nanos>,
}

#[inline]
pub(super) fn route<B>(_request: &Request<B>) -> &str {
    #[cfg(feature = "axum")]
    if let Some(route) = _request.extensions().get::<axum::extract::MatchedPath>() {
        return route.as_str();
    }
    ""
}

impl<'a> Scan<'a> {
    #[inline]
    pub(super) fn of<B>(request: &'a Request<B>) -> Self {
        let (method, path) = (method_index(request.method()), request.uri().path());
        let facts = Facts { method, path, route: route(request), ..Facts::default() };
        let mut scan = Self { facts, grpc_timeout: None, request_start: None };
        if !request.headers().is_empty() {
            scan.read(request.headers());
        }
        scan
    }

    /// Walking the few headers of a request costs less than hashing five names.
    fn read(&mut self, headers: &'a http::HeaderMap) {
        for (name, value) in headers {
            match name.as_str() {
                "content-type" => self.facts.grpc = is_grpc(value.as_bytes()),
                "traceparent" => self.facts.traceparent = value.as_bytes(),
                "x-request-id" => self.facts.id = value.as_bytes(),
                "grpc-timeout" => self.grpc_timeout = Some(value),
                "x-request-start" => self.request_start = self.request_start.or(Some(value)),
                _ => {}
            }
        }
    }

    #[inline]
    pub(super) fn claims(&self, live: &Live, has_body: bool) -> Claims {
        let stamp = self.request_start.filter(|_| live.wait_timeout.get() != NEVER);
        let wait = stamp.and_then(|stamp| headers::queued(stamp.as_bytes(), clock::unix_now()));
        let asked = self
            .grpc_timeout
            .filter(|_| self.facts.grpc)
            .and_then(|value| headers::grpc_timeout(value.as_bytes()));
        let left = wait.map_or(Some(NEVER), |wait| live.after_waiting(wait, has_body));
        Claims { wait, ceiling: left.map(|left| left.min(asked.unwrap_or(NEVER))) }
    }
}

/// gRPC-Web is not gRPC here: its client expects another content type back.
fn is_grpc(content_type: &[u8]) -> bool {
    content_type.split_at_checked(16).is_some_and(|(name, rest)| {
        name.eq_ignore_ascii_case(b"application/grpc")
            && matches!(rest.first(), None | Some(b'+' | b';' | b' '))
    })
}
