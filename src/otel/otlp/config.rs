//! The `OTEL_EXPORTER_OTLP_*` variables.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri, header::USER_AGENT, uri::Scheme};
use hyper_util::client::proxy::matcher::Matcher;
use opentelemetry_otlp::Compression;

use super::{Signal, tls::Tls};
use crate::{
    Error,
    otel::env::{Var, Vars, pairs, warn_once},
};

const GENERAL_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
/// The most characters of the collector's text that reach the log.
const MAX_TEXT: usize = 300;
/// A shorter word of a header is no credential, and hiding it would garble messages.
const SHORTEST_SECRET: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Http(opentelemetry_otlp::Protocol),
    #[cfg(feature = "otlp-grpc")]
    Grpc,
}

const PROTOBUF: Protocol = Protocol::Http(opentelemetry_otlp::Protocol::HttpBinary);

pub(super) struct Config {
    pub(super) protocol: Protocol,
    pub(super) uri: Uri,
    /// What messages call the endpoint.
    pub(super) shown: String,
    /// Always with a `User-Agent`.
    pub(super) headers: HeaderMap,
    pub(super) compression: Option<Compression>,
    pub(super) timeout: Duration,
    pub(super) tls: Tls,
    pub(super) proxies: Matcher,
}

impl Config {
    /// A value that has a default is replaced by it, with a warning. The others are errors.
    pub(super) fn from_vars(signal: Signal, vars: &Vars) -> Result<Option<Self>, Error> {
        let upper = signal.upper();
        if vars.read(&[format!("OTEL_{upper}_EXPORTER")], names_otlp) == Some(false) {
            return Ok(None);
        }
        let names =
            |name: &str| [format!("OTEL_EXPORTER_OTLP_{upper}_{name}"), format!("OTEL_EXPORTER_OTLP_{name}")];
        let required = |name: &str| vars.first(&names(name));

        let protocol = vars.read(&names("PROTOCOL"), protocol).unwrap_or(Ok(PROTOBUF))?;
        let http = matches!(protocol, Protocol::Http(_));
        let insecure = vars.read(&names("INSECURE"), Var::boolean).unwrap_or(false);
        let endpoint = required("ENDPOINT")?.unwrap_or(Var {
            name: GENERAL_ENDPOINT,
            value: if http { "http://localhost:4318" } else { "http://localhost:4317" },
        });
        let uri = uri(&endpoint, signal, http, insecure)
            .map_err(|problem| Error::setting(endpoint.name, &redact(endpoint.value), problem))?;
        let tls = if uri.scheme() == Some(&Scheme::HTTPS) {
            let provider = super::tls::provider()
                .map_err(|problem| Error::setting(endpoint.name, &redact(endpoint.value), problem))?;
            Tls::new(
                &provider,
                required("CERTIFICATE")?,
                required("CLIENT_CERTIFICATE")?,
                required("CLIENT_KEY")?,
            )?
        } else {
            Tls::default()
        };
        let mut headers = required("HEADERS")?.map_or(Ok(HeaderMap::new()), |var| headers(&var))?;
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
        let text = |names: &[&str]| vars.read(names, |var| Ok(var.value)).unwrap_or_default();
        let proxies = Matcher::builder()
            .https(text(&["HTTPS_PROXY", "https_proxy"]))
            .no(text(&["NO_PROXY", "no_proxy"]));
        Ok(Some(Self {
            protocol,
            shown: shown(&uri, http),
            uri,
            headers,
            compression: vars.read(&names("COMPRESSION"), compression).flatten(),
            timeout: vars.read(&names("TIMEOUT"), Var::timeout).unwrap_or(Duration::from_secs(10)),
            tls,
            proxies: proxies.build_lossy(),
        }))
    }

    /// Text from the network as one short line, without the credentials that it may repeat.
    pub(super) fn fit_for_log(&self, text: &str) -> String {
        let headers = self
            .headers
            .values()
            .filter(|value| value.is_sensitive())
            .filter_map(|value| value.to_str().ok());
        let query = self.uri.query().unwrap_or_default().split(['&', '=']);
        let secrets =
            headers.flat_map(str::split_whitespace).chain(query).filter(|word| word.len() >= SHORTEST_SECRET);
        let text = secrets.fold(text.trim().to_owned(), |text, secret| text.replace(secret, "***"));
        text.chars().take(MAX_TEXT).map(|char| if char.is_control() { ' ' } else { char }).collect()
    }
}

/// The inner error stops start-up: a gRPC port takes nothing else, so the default would deliver nothing.
fn protocol(var: &Var<'_>) -> Result<Result<Protocol, Error>, Error> {
    match var.value.to_ascii_lowercase().as_str() {
        "http/protobuf" => Ok(Ok(PROTOBUF)),
        #[cfg(feature = "otlp-json")]
        "http/json" => Ok(Ok(Protocol::Http(opentelemetry_otlp::Protocol::HttpJson))),
        #[cfg(not(feature = "otlp-json"))]
        "http/json" => Err(var.needs_feature("otlp-json")),
        #[cfg(feature = "otlp-grpc")]
        "grpc" => Ok(Ok(Protocol::Grpc)),
        #[cfg(not(feature = "otlp-grpc"))]
        "grpc" => Ok(Err(var.needs_feature("otlp-grpc"))),
        _ => Err(var.refuse("expected http/protobuf or http/json or grpc")),
    }
}

fn compression(var: &Var<'_>) -> Result<Option<Compression>, Error> {
    match var.choice(&[
        ("gzip", Some(Compression::Gzip)),
        ("zstd", Some(Compression::Zstd)),
        ("none", None),
    ])? {
        Some(Compression::Zstd) if !cfg!(feature = "otlp-zstd") => Err(var.needs_feature("otlp-zstd")),
        compression => Ok(compression),
    }
}

/// Whether a list of exporters includes ours.
fn names_otlp(var: &Var<'_>) -> Result<bool, Error> {
    // Valid by the specification, and perhaps meant for an exporter of the application's own.
    const OTHERS: [&str; 5] = ["console", "logging", "otlp/stdout", "prometheus", "zipkin"];

    let names = var.list();
    if !names.iter().any(|name| name == "otlp" || name == "none" || OTHERS.contains(&name.as_str())) {
        return Err(var.refuse("expected otlp or none"));
    }
    for name in names.iter().filter(|name| *name != "otlp" && *name != "none") {
        warn_once(format!("{}: skipping {name:?}; only otlp is built in", var.name));
    }
    Ok(names.iter().any(|name| name == "otlp"))
}

fn uri(endpoint: &Var<'_>, signal: Signal, http: bool, insecure: bool) -> Result<Uri, &'static str> {
    const EXPECTED: &str = "expected a URL such as http://localhost:4318 or https://collector.example";

    let url = if http || endpoint.value.contains("://") {
        endpoint.value.to_owned()
    } else {
        format!("{}://{}", if insecure { "http" } else { "https" }, endpoint.value)
    };
    let given: Uri = url.parse().map_err(|_| EXPECTED)?;
    let (Some(scheme), Some(authority)) = (given.scheme(), given.authority()) else { return Err(EXPECTED) };
    if ![Scheme::HTTP, Scheme::HTTPS].contains(scheme) || authority.host().is_empty() {
        return Err(EXPECTED);
    }
    if authority.as_str().contains('@') {
        return Err("credentials belong in OTEL_EXPORTER_OTLP_HEADERS, not in the URL");
    }
    // `Uri` takes any text for a port, and the connector would then use the scheme's default.
    if authority.as_str() != authority.host() && authority.port_u16().is_none_or(|port| port == 0) {
        return Err("the port must be a number from 1 to 65535");
    }

    let query = given.query().map(|query| format!("?{query}")).unwrap_or_default();
    let path = if !http {
        String::new()
    } else if endpoint.name == GENERAL_ENDPOINT {
        format!("{}/v1/{}{query}", given.path().trim_end_matches('/'), signal.name())
    } else {
        format!("{}{query}", given.path())
    };
    format!("{scheme}://{authority}{path}").parse().map_err(|_| EXPECTED)
}

fn shown(uri: &Uri, http: bool) -> String {
    let scheme = uri.scheme_str().unwrap_or_default();
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    format!("{scheme}://{authority}{}", if http { uri.path() } else { " (gRPC)" })
}

/// Hides the credentials and the query of something meant as a URL, however malformed.
fn redact(url: &str) -> String {
    let scheme = url.find("://").filter(|&end| url[..end].bytes().all(|byte| byte.is_ascii_alphabetic()));
    let (scheme, rest) = url.split_at(scheme.map_or(0, |end| end + 3));
    match (rest.rfind('@'), rest.find('?')) {
        (None, None) => url.to_owned(),
        (None, Some(query)) => format!("{scheme}{}?***", &rest[..query]),
        (Some(at), None) => format!("{scheme}***{}", &rest[at..]),
        (Some(_), Some(_)) => format!("{scheme}***"),
    }
}

fn headers(var: &Var<'_>) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    for (index, pair) in pairs(var.value).enumerate() {
        let added = pair.and_then(|(name, value)| {
            let mut value = HeaderValue::try_from(value).ok()?;
            value.set_sensitive(true);
            headers.try_append(HeaderName::try_from(name).ok()?, value).ok()
        });
        if added.is_none() {
            // Not even the name is shown: in a malformed entry it may be part of the secret.
            let problem =
                format!("entry {} is not a valid header; expected name=value,name=value", index + 1);
            return Err(Error::setting(var.name, "***", problem));
        }
    }
    Ok(headers)
}
