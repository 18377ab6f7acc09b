//! The `OTEL_EXPORTER_OTLP_*` variables.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri, uri::Scheme};

use super::{Signal, tls::Tls};
use crate::{
    Error,
    otel::env::{Var, Vars, pairs},
    util::log,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Http,
    Grpc,
}

pub(super) struct Config {
    pub(super) signal: Signal,
    pub(super) protocol: Protocol,
    pub(super) uri: Uri,
    /// What messages call the endpoint.
    pub(super) shown: String,
    pub(super) headers: HeaderMap,
    pub(super) gzip: bool,
    pub(super) timeout: Duration,
    /// Present for `https`.
    pub(super) tls: Option<Tls>,
}

impl Config {
    pub(super) fn from_vars(signal: Signal, vars: &Vars) -> Result<Option<Self>, Error> {
        let upper = signal.upper();
        if vars.read(&format!("OTEL_{upper}_EXPORTER"), names_otlp)? == Some(false) {
            return Ok(None);
        }
        let option = |name: &str| {
            vars.first(&[
                &format!("OTEL_EXPORTER_OTLP_{upper}_{name}"),
                &format!("OTEL_EXPORTER_OTLP_{name}"),
            ])
        };

        let protocols = [("http/protobuf", Protocol::Http), ("grpc", Protocol::Grpc)];
        let protocol = option("PROTOCOL")?.map_or(Ok(Protocol::Http), |var| var.choice(&protocols))?;
        let insecure = option("INSECURE")?.map_or(Ok(false), |var| var.boolean())?;
        let endpoint = option("ENDPOINT")?.unwrap_or(Var {
            name: GENERAL_ENDPOINT,
            value: match protocol {
                Protocol::Http => "http://localhost:4318",
                Protocol::Grpc => "http://localhost:4317",
            },
        });
        let uri = uri(&endpoint, signal, protocol, insecure)
            .map_err(|problem| Error::setting(endpoint.name, &redact(endpoint.value), problem))?;
        let tls = if uri.scheme() == Some(&Scheme::HTTPS) {
            Some(Tls::new(option("CERTIFICATE")?, option("CLIENT_CERTIFICATE")?, option("CLIENT_KEY")?)?)
        } else {
            None
        };
        let compressions = [("gzip", true), ("none", false)];
        Ok(Some(Self {
            signal,
            protocol,
            shown: shown(&uri, protocol),
            uri,
            headers: option("HEADERS")?.map_or(Ok(HeaderMap::new()), |var| headers(&var))?,
            gzip: option("COMPRESSION")?.map_or(Ok(false), |var| var.choice(&compressions))?,
            timeout: option("TIMEOUT")?.map_or(Ok(Duration::from_secs(10)), |var| var.timeout())?,
            tls,
        }))
    }
}

const GENERAL_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// Whether a list of exporters includes ours.
fn names_otlp(var: &Var<'_>) -> Result<bool, Error> {
    let mut otlp = false;
    for name in var.list() {
        match name.as_str() {
            "otlp" => otlp = true,
            "none" => {}
            // Valid by the specification, and perhaps meant for an exporter of the application's own.
            "console" | "logging" | "otlp/stdout" | "prometheus" | "zipkin" => {
                log::warn(format!("{}: skipping {name:?}; only otlp is built in", var.name));
            }
            _ => return Err(var.refuse("expected otlp or none")),
        }
    }
    Ok(otlp)
}

fn uri(endpoint: &Var<'_>, signal: Signal, protocol: Protocol, insecure: bool) -> Result<Uri, &'static str> {
    const EXPECTED: &str = "expected a URL such as http://localhost:4318 or https://collector.example";

    let url = match protocol {
        Protocol::Grpc if !endpoint.value.contains("://") => {
            format!("{}://{}", if insecure { "http" } else { "https" }, endpoint.value)
        }
        _ => endpoint.value.to_owned(),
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
    let path = match (protocol, signal) {
        (Protocol::Http, _) if endpoint.name == GENERAL_ENDPOINT => {
            format!("{}/v1/{}{query}", given.path().trim_end_matches('/'), signal.name())
        }
        (Protocol::Http, _) => format!("{}{query}", given.path()),
        (Protocol::Grpc, Signal::Traces) => grpc_path("trace.v1.TraceService"),
        (Protocol::Grpc, Signal::Metrics) => grpc_path("metrics.v1.MetricsService"),
        (Protocol::Grpc, Signal::Logs) => grpc_path("logs.v1.LogsService"),
    };
    format!("{scheme}://{authority}{path}").parse().map_err(|_| EXPECTED)
}

fn grpc_path(service: &str) -> String {
    format!("/opentelemetry.proto.collector.{service}/Export")
}

fn shown(uri: &Uri, protocol: Protocol) -> String {
    let scheme = uri.scheme_str().unwrap_or_default();
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    match protocol {
        Protocol::Http => format!("{scheme}://{authority}{}", uri.path()),
        Protocol::Grpc => format!("{scheme}://{authority} (gRPC)"),
    }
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
