//! A server span's name and attributes, as the HTTP and RPC semantic conventions have them.

pub(super) mod rpc;

use std::{
    borrow::Cow,
    cell::RefCell,
    env,
    sync::{LazyLock, OnceLock},
};

use http::{Version, uri::Authority};
use opentelemetry::{InstrumentationScope, KeyValue, trace::SpanKind};
use opentelemetry_semantic_conventions::attribute as key;
use rustc_hash::FxHashMap;

use super::codec::EncodedSpan;
use crate::{
    note::{METHODS, RequestInfo},
    request::{head::Head, sink::Peer},
    util::sync::Mutex,
};

/// Text from a request is cut to these lengths.
const LONGEST_PATH: usize = 2048;
const LONGEST_HEADER: usize = 256;
/// Routes come from the application and are few. Past this many, new ones count as no route.
const MOST_ROUTES: usize = 4096;
pub(super) const OTHER: &str = "_OTHER";

pub(super) fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("lastwords").with_version(env!("CARGO_PKG_VERSION")).build()
}

/// The HTTP methods that may name a span or label a metric.
static KNOWN_METHODS: LazyLock<Vec<&'static str>> = LazyLock::new(|| {
    let listed = env::var("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS").unwrap_or_default().leak();
    let listed: Vec<_> = listed.split(',').map(str::trim).filter(|method| !method.is_empty()).collect();
    if listed.is_empty() { METHODS.into_iter().filter(|method| *method != OTHER).collect() } else { listed }
});

/// An index into [`KNOWN_METHODS`], or its length for any other method.
#[derive(Clone, Copy, Debug)]
pub(super) struct Method(usize);

impl Method {
    fn of(name: &str) -> Self {
        Self(KNOWN_METHODS.iter().position(|known| *known == name).unwrap_or(KNOWN_METHODS.len()))
    }

    pub(super) fn as_str(self) -> &'static str {
        KNOWN_METHODS.get(self.0).unwrap_or(&OTHER)
    }

    fn in_span_name(self) -> &'static str {
        KNOWN_METHODS.get(self.0).unwrap_or(&"HTTP")
    }
}

/// A route that lives for ever, so that naming a span after it allocates nothing.
#[derive(Debug)]
pub(super) struct Route {
    pub(super) text: &'static str,
    span_names: Box<[OnceLock<String>]>,
}

impl Route {
    pub(super) fn of(text: &str) -> Option<&'static Self> {
        type Routes = FxHashMap<&'static str, &'static Route>;
        static ALL: Mutex<Option<Routes>> = Mutex::new(None);
        thread_local!(static SEEN: RefCell<Routes> = RefCell::default());

        if text.is_empty() {
            return None;
        }
        if let Some(route) = SEEN.try_with(|seen| seen.borrow().get(text).copied()).ok()? {
            return Some(route);
        }
        let mut all = ALL.lock();
        let all = all.get_or_insert_default();
        if !all.contains_key(text) && all.len() < MOST_ROUTES {
            let span_names = vec![OnceLock::new(); KNOWN_METHODS.len() + 1].into();
            let route = Box::leak(Box::new(Self { text: text.to_owned().leak(), span_names }));
            all.insert(route.text, route);
        }
        let route = *all.get(text)?;
        SEEN.with_borrow_mut(|seen| seen.insert(route.text, route));
        Some(route)
    }

    pub(super) fn span_name(&self, method: Method) -> &str {
        self.span_names[method.0].get_or_init(|| format!("{} {}", method.in_span_name(), self.text))
    }
}

fn cut(text: &str, most: usize) -> &str {
    &text[..text.floor_char_boundary(most)]
}

/// Where attributes can be put.
pub(super) trait Attributes {
    fn text(&mut self, key: &'static str, text: &str);
    fn other(&mut self, attribute: KeyValue);
}

impl Attributes for Vec<KeyValue> {
    fn text(&mut self, key: &'static str, text: &str) {
        self.push(KeyValue::new(key, text.to_owned()));
    }

    fn other(&mut self, attribute: KeyValue) {
        self.push(attribute);
    }
}

impl Attributes for EncodedSpan<'_> {
    #[inline]
    fn text(&mut self, key: &'static str, text: &str) {
        self.set_text(key, text);
    }

    fn other(&mut self, attribute: KeyValue) {
        self.set_attribute(&attribute);
    }
}

/// The keys of an [`Identity`]'s attributes.
pub(super) const IDENTITY_KEYS: [&str; 5] =
    [key::HTTP_REQUEST_METHOD, key::URL_PATH, key::HTTP_ROUTE, key::RPC_SYSTEM_NAME, key::RPC_METHOD];

/// What names a span.
#[derive(Clone, Copy, Debug)]
pub(super) enum Identity<'a> {
    Http {
        method: Method,
        route: Option<&'static Route>,
        path: &'a str,
    },
    /// The method is as the client wrote it; [`rpc::Ending`] decides whether it stays the span's name.
    Rpc {
        method: &'a str,
    },
    Job {
        name: &'a str,
    },
}

impl<'a> Identity<'a> {
    pub(super) fn of_head(head: &Head<'a>) -> Self {
        if head.is_job() {
            return Self::Job { name: head.route };
        }
        Self::of(head.method.as_str(), head.route, head.uri.path(), head.known.grpc)
    }

    pub(super) fn of_request(request: &'a RequestInfo) -> Self {
        let route = request.route.as_deref().unwrap_or_default();
        if request.job {
            return Self::Job { name: route };
        }
        Self::of(request.method, route, &request.path, request.grpc)
    }

    fn of(method: &str, route: &str, path: &'a str, grpc: bool) -> Self {
        if grpc {
            Self::Rpc { method: cut(path.trim_start_matches('/'), LONGEST_HEADER) }
        } else {
            Self::Http { method: Method::of(method), route: Route::of(route), path: cut(path, LONGEST_PATH) }
        }
    }

    pub(super) fn kind(self) -> SpanKind {
        match self {
            Self::Job { .. } => SpanKind::Internal,
            _ => SpanKind::Server,
        }
    }

    pub(super) fn name(self) -> Cow<'static, str> {
        match self {
            Self::Http { method, route: Some(route), .. } => route.span_name(method).into(),
            Self::Http { method, route: None, .. } => method.in_span_name().into(),
            Self::Rpc { method: name } | Self::Job { name } => name.to_owned().into(),
        }
    }

    pub(super) fn add_attributes(self, to: &mut impl Attributes) {
        match self {
            Self::Http { method, route, path } => {
                to.text(key::HTTP_REQUEST_METHOD, method.as_str());
                to.text(key::URL_PATH, path);
                if let Some(route) = route {
                    to.text(key::HTTP_ROUTE, route.text);
                }
            }
            Self::Rpc { method } => {
                to.text(key::RPC_SYSTEM_NAME, rpc::SYSTEM);
                to.text(key::RPC_METHOD, method);
            }
            Self::Job { .. } => {}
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

fn text(bytes: &[u8]) -> Cow<'_, str> {
    let bytes = &bytes[..bytes.len().min(LONGEST_HEADER)];
    // The lossy conversion alone is slow on text that is valid.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

pub(super) fn add_request_id(id: &[u8], to: &mut impl Attributes) {
    to.text("lastwords.request.id", &text(id));
}

/// What describes a request's server span, or a job's span.
#[derive(Clone, Copy)]
pub(super) struct Description<'a> {
    pub(super) head: &'a Head<'a>,
    pub(super) peer: Option<&'a Peer>,
    pub(super) identity: Identity<'a>,
}

impl Description<'_> {
    pub(super) fn add_attributes(self, to: &mut impl Attributes) {
        let Self { head, peer, identity } = self;
        identity.add_attributes(to);
        match identity {
            Identity::Job { .. } => return,
            Identity::Rpc { .. } => {}
            Identity::Http { method, .. } => {
                to.text(key::URL_SCHEME, scheme(head, peer));
                if method.as_str() == OTHER {
                    to.text(key::HTTP_REQUEST_METHOD_ORIGINAL, &text(head.method.as_str().as_bytes()));
                }
            }
        }
        let version = match head.version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            Version::HTTP_3 => "3",
            _ => "1.1",
        };
        to.text(key::NETWORK_PROTOCOL_VERSION, version);
        let host = head.uri.authority().map(Authority::as_str).or_else(|| head.known.host?.to_str().ok());
        if let Some((name, port)) = host.map(split_host) {
            to.text(key::SERVER_ADDRESS, cut(name, LONGEST_HEADER));
            if let Some(port) = port {
                to.other(KeyValue::new(key::SERVER_PORT, i64::from(port)));
            }
        }
        if let Some((peer, client)) = peer.and_then(|peer| Some((peer, peer.address?))) {
            to.text(key::CLIENT_ADDRESS, peer.host.get_or_init(|| client.ip().to_canonical().to_string()));
        }
        if let Some(agent) = head.known.user_agent {
            to.text(key::USER_AGENT_ORIGINAL, &text(agent.as_bytes()));
        }
        if !head.request_id().is_empty() {
            add_request_id(head.request_id(), to);
        }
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
