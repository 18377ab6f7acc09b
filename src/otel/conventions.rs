//! A server span's name and attributes, as the HTTP and RPC semantic conventions have them.

use std::{borrow::Cow, cell::RefCell, sync::OnceLock};

use arrayvec::ArrayVec;
use http::{Version, uri::Authority};
use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{Span, Status},
};
use opentelemetry_semantic_conventions::attribute as key;
use rustc_hash::FxHashMap;

use crate::{
    note::METHODS,
    request::{
        head::Head,
        sink::{Outcome, Peer},
    },
    util::sync::Mutex,
};

/// Text from a request is cut to these lengths.
const LONGEST_PATH: usize = 2048;
const LONGEST_HEADER: usize = 256;
/// Routes come from the application and are few. Past this many, new ones count as no route.
const MOST_ROUTES: usize = 4096;
const OTHER: &str = "_OTHER";
const UNIMPLEMENTED: u8 = 12;

const GRPC_CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

pub(super) fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("lastwords").with_version(env!("CARGO_PKG_VERSION")).build()
}

pub(super) fn grpc_code(code: u8) -> &'static str {
    GRPC_CODES.get(usize::from(code)).copied().unwrap_or("UNKNOWN")
}

/// A route that lives for ever, so that naming a span after it allocates nothing.
#[derive(Debug)]
pub(super) struct Route {
    pub(super) text: &'static str,
    span_names: [OnceLock<String>; METHODS.len()],
}

impl Route {
    pub(super) fn of(text: &str) -> Option<&'static Self> {
        type Routes = FxHashMap<&'static str, &'static Route>;
        static ALL: Mutex<Option<Routes>> = Mutex::new(None);
        thread_local!(static SEEN: RefCell<Routes> = RefCell::default());

        (!text.is_empty()).then_some(())?;
        if let Some(route) = SEEN.try_with(|seen| seen.borrow().get(text).copied()).ok()? {
            return Some(route);
        }
        let mut all = ALL.lock();
        let all = all.get_or_insert_default();
        if !all.contains_key(text) && all.len() < MOST_ROUTES {
            let route =
                Box::leak(Box::new(Self { text: text.to_owned().leak(), span_names: Default::default() }));
            all.insert(route.text, route);
        }
        let route = *all.get(text)?;
        SEEN.with_borrow_mut(|seen| seen.insert(route.text, route));
        Some(route)
    }
}

fn cut(text: &str, most: usize) -> String {
    text[..text.floor_char_boundary(most)].to_owned()
}

/// What names a span, and what a sampler gets to see.
#[derive(Clone, Copy, Debug)]
pub(super) struct Identity<'a> {
    /// A place in [`METHODS`].
    pub(super) method: usize,
    pub(super) route: Option<&'static Route>,
    pub(super) path: &'a str,
    pub(super) grpc: bool,
}

impl Identity<'_> {
    fn rpc_method(&self) -> String {
        cut(self.path.trim_start_matches('/'), LONGEST_HEADER)
    }

    pub(super) fn name(&self) -> Cow<'static, str> {
        let method = if METHODS[self.method] == OTHER { "HTTP" } else { METHODS[self.method] };
        match self.route {
            _ if self.grpc => self.rpc_method().into(),
            Some(route) => {
                route.span_names[self.method].get_or_init(|| format!("{method} {}", route.text)).into()
            }
            None => method.into(),
        }
    }

    pub(super) fn add_attributes(&self, attributes: &mut Vec<KeyValue>) {
        if self.grpc {
            attributes.push(KeyValue::new(key::RPC_SYSTEM_NAME, "grpc"));
            attributes.push(KeyValue::new(key::RPC_METHOD, self.rpc_method()));
        } else {
            attributes.push(KeyValue::new(key::HTTP_REQUEST_METHOD, METHODS[self.method]));
            attributes.push(KeyValue::new(key::URL_PATH, cut(self.path, LONGEST_PATH)));
            if let Some(route) = self.route {
                attributes.push(KeyValue::new(key::HTTP_ROUTE, route.text));
            }
        }
    }
}

pub(super) fn scheme(head: &Head<'_>, peer: Option<&Peer>) -> &'static str {
    if peer.is_some_and(|peer| peer.secure) || head.uri.scheme_str() == Some("https") {
        "https"
    } else {
        "http"
    }
}

/// Has room for exactly the attributes that [`add_details`] can push. One more would panic.
pub(super) type Details = ArrayVec<KeyValue, 8>;

/// The attributes that only a sampled span needs.
pub(super) fn add_details(head: &Head<'_>, peer: Option<&Peer>, attributes: &mut Details) {
    let text = |bytes: &[u8]| {
        let bytes = &bytes[..bytes.len().min(LONGEST_HEADER)];
        // The lossy conversion alone is slow on text that is valid.
        str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into_owned(), str::to_owned)
    };
    if !head.known.grpc {
        attributes.push(KeyValue::new(key::URL_SCHEME, scheme(head, peer)));
    }
    if METHODS[head.method_index()] == OTHER {
        attributes
            .push(KeyValue::new(key::HTTP_REQUEST_METHOD_ORIGINAL, text(head.method.as_str().as_bytes())));
    }
    let version = match head.version {
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2",
        Version::HTTP_3 => "3",
        _ => "1.1",
    };
    attributes.push(KeyValue::new(key::NETWORK_PROTOCOL_VERSION, version));
    let host = head.uri.authority().map(Authority::as_str).or_else(|| head.known.host?.to_str().ok());
    if let Some((name, port)) = host.map(split_host) {
        attributes.push(KeyValue::new(key::SERVER_ADDRESS, cut(name, LONGEST_HEADER)));
        if let Some(port) = port {
            attributes.push(KeyValue::new(key::SERVER_PORT, i64::from(port)));
        }
    }
    if let Some((peer, client)) = peer.and_then(|peer| Some((peer, peer.address?))) {
        let host = peer.host.get_or_init(|| client.ip().to_canonical().to_string().into());
        attributes.push(KeyValue::new(key::CLIENT_ADDRESS, host.clone()));
    }
    if let Some(agent) = head.known.user_agent {
        attributes.push(KeyValue::new(key::USER_AGENT_ORIGINAL, text(agent.as_bytes())));
    }
    if !head.request_id().is_empty() {
        attributes.push(KeyValue::new(REQUEST_ID, text(head.request_id())));
    }
}

/// The name and the port.
fn split_host(host: &str) -> (&str, Option<u16>) {
    // What stands before an `@` is a credential.
    let host = host.bytes().rposition(|byte| byte == b'@').map_or(host, |at| &host[at + 1..]);
    let colon = host.bytes().rposition(|byte| byte == b':');
    let (name, port) = colon.and_then(|at| Some((&host[..at], host[at + 1..].parse::<u16>().ok()?))).unzip();
    let name = name.unwrap_or(host);
    (name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name), port)
}

pub(super) const REQUEST_ID: &str = "lastwords.request.id";

/// Records how a request that needs no note ended.
pub(super) fn set_outcome(span: &mut impl Span, outcome: &Outcome, grpc: bool) {
    let mut error: Option<Cow<'static, str>> = outcome.failed.then_some(OTHER.into());
    match (outcome.grpc_status.filter(|_| grpc), outcome.status) {
        (Some(code), _) => {
            span.set_attribute(KeyValue::new(key::RPC_RESPONSE_STATUS_CODE, grpc_code(code)));
            // The others are the caller's doing.
            error = matches!(code, 2 | 4 | 12..=15).then_some(grpc_code(code).into());
            if code == UNIMPLEMENTED {
                // A name that any client can make up must not name a span.
                span.update_name("grpc");
            }
        }
        (None, Some(status)) if !grpc || !status.is_success() => {
            span.set_attribute(KeyValue::new(key::HTTP_RESPONSE_STATUS_CODE, i64::from(status.as_u16())));
            error = status.is_server_error().then(|| status.as_str().to_owned().into());
        }
        _ => {}
    }
    if let Some(error) = error {
        span.set_attribute(KeyValue::new(key::ERROR_TYPE, error));
        span.set_status(Status::error(""));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_is_split_into_a_name_and_a_port_and_loses_its_credentials() {
        for (host, name, port) in [
            ("shop.example", "shop.example", None),
            ("shop.example:8080", "shop.example", Some(8080)),
            ("user:p@ss@shop.example:1", "shop.example", Some(1)),
            ("[::1]", "::1", None),
            ("[::1]:443", "::1", Some(443)),
            ("shop.example:99999", "shop.example:99999", None),
        ] {
            assert_eq!(split_host(host), (name, port));
        }
    }
}
