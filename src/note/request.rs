//! What a note says about its request. Never a body, a cookie, a credential or a query.

use http::Method;

/// The methods that the HTTP conventions know, and their name for any other.
pub(crate) const METHODS: [&str; 11] =
    ["GET", "POST", "PUT", "DELETE", "HEAD", "OPTIONS", "PATCH", "CONNECT", "TRACE", "QUERY", "_OTHER"];

/// The method's place in [`METHODS`].
#[inline]
pub(crate) fn method_index(method: &Method) -> usize {
    if method == Method::GET {
        return 0;
    }
    METHODS.iter().position(|known| *known == method.as_str()).unwrap_or(METHODS.len() - 1)
}

/// Where a request's server span is in its trace. A span id of zero means none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TraceIds {
    pub(crate) trace: u128,
    pub(crate) span: u64,
    pub(crate) parent: u64,
}

/// Which request. Its text comes from the client, and is cut to a fixed length.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequestInfo {
    /// The method, or `_OTHER` for one that is not standard.
    pub method: &'static str,
    /// The route that matched, where the layer can see it.
    pub route: Option<String>,
    /// The path, without the query.
    pub path: String,
    /// The `X-Request-Id` header.
    pub id: Option<String>,
    /// Whether it is a gRPC call.
    pub grpc: bool,
    /// Whether it is a job, whose name is the route.
    pub job: bool,
    pub(crate) ids: Option<TraceIds>,
}

impl RequestInfo {
    /// How the notes of others name it: by its route, and never by its path.
    pub(crate) fn name(&self) -> String {
        match &self.route {
            Some(name) if self.job => format!("job {name}"),
            Some(route) => format!("{} {route}", self.method),
            None => format!("{} request", self.method),
        }
    }

    /// How its own note names it, safe for a log.
    pub(crate) fn subject(&self) -> String {
        super::text::escaped(&if self.job { self.name() } else { format!("{} {}", self.method, self.path) })
    }

    /// The trace id in hex: the server span's, or without telemetry the `traceparent` header's.
    #[must_use]
    pub fn trace_id(&self) -> Option<String> {
        self.ids.map(|ids| format!("{:032x}", ids.trace))
    }
}
