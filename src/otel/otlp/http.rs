//! OTLP over HTTP.

use std::{
    fmt,
    io::Write,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use flate2::write::GzEncoder;
use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use opentelemetry_http::{HttpClient, HttpError, ResponseBodyTooLarge, hyper::HyperClient};
use opentelemetry_otlp::{Compression, Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    logs::{LogBatch, LogExporter},
    metrics::exporter::PushMetricExporter,
    trace::SpanExporter,
};

use super::{MAX_WAIT, Outcome, Payload, config::Config, connector::Connector};
use crate::{BoxError, otel::codec};

const MAX_REDIRECTS: usize = 5;

#[derive(Clone)]
pub(super) struct Client {
    config: Arc<Config>,
    protocol: Protocol,
    hyper: HyperClient<Connector>,
}

/// The client as an exporter sees it. It keeps the outcome, which the exporter would turn into text.
struct Attempt {
    client: Client,
    outcome: OnceLock<Outcome>,
}

impl Client {
    pub(super) fn new(config: Arc<Config>, protocol: Protocol, connector: Connector) -> Self {
        Self { hyper: HyperClient::new(connector, config.timeout, None), config, protocol }
    }

    pub(super) async fn send(&self, payload: Payload<'_>) -> Outcome {
        let attempt = Arc::new(Attempt { client: self.clone(), outcome: OnceLock::new() });
        match attempt.export(payload).await {
            Ok(()) => attempt.outcome.get().cloned().unwrap_or(Outcome::ACCEPTED),
            Err(error) => Outcome::Refused { why: self.config.fit_for_log(&error.to_string()) },
        }
    }

    /// Posts to the endpoint, with the configured headers, and follows the redirects that keep a body.
    async fn post(&self, mut request: Request<Bytes>) -> Outcome {
        let Config { uri, headers, shown, .. } = &*self.config;
        *request.uri_mut() = uri.clone();
        request.headers_mut().extend(headers.clone());
        for _ in 0..=MAX_REDIRECTS {
            let response = match self.hyper.send_bytes(request.clone()).await {
                Ok(response) => response,
                Err(error) if error.is::<ResponseBodyTooLarge>() => {
                    return Outcome::Refused { why: format!("{shown}: {error}") };
                }
                Err(error) => return Outcome::unreachable(&*error, &self.config),
            };
            let Some(target) = redirect(request.uri(), &response) else { return self.outcome(&response) };
            // The headers hold credentials, which are for the configured host alone.
            if target.host() != uri.host() {
                for name in headers.keys() {
                    request.headers_mut().remove(name);
                }
            }
            *request.uri_mut() = target;
        }
        Outcome::Refused { why: format!("{shown} redirects more than {MAX_REDIRECTS} times") }
    }

    fn outcome(&self, response: &Response<Bytes>) -> Outcome {
        let why = format!("{} answered {}", self.config.shown, response.status());
        match response.status().as_u16() {
            #[cfg(feature = "otlp-json")]
            200..300 if self.protocol == Protocol::HttpJson => self.json_outcome(response.body()),
            200..300 => Outcome::of_response(response.body(), &self.config),
            413 => Outcome::TooLarge { why },
            429 | 502..=504 => Outcome::Retry { after: retry_after(response), answered: true, why },
            _ => Outcome::Refused { why },
        }
    }

    #[cfg(feature = "otlp-json")]
    fn json_outcome(&self, body: &[u8]) -> Outcome {
        let response: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let partial = &response["partialSuccess"];
        // Protobuf's JSON writes a 64-bit number as a number or as a string.
        let rejected = ["rejectedSpans", "rejectedLogRecords", "rejectedDataPoints"]
            .iter()
            .find_map(|name| partial[name].as_u64().or_else(|| partial[name].as_str()?.parse().ok()));
        let message = self.config.fit_for_log(partial["errorMessage"].as_str().unwrap_or_default());
        Outcome::Accepted { rejected: rejected.unwrap_or(0), message }
    }
}

impl Attempt {
    async fn export(self: &Arc<Self>, payload: Payload<'_>) -> Result<(), BoxError> {
        let (protocol, compression) = (self.client.protocol, self.client.config.compression);
        match payload {
            Payload::Spans(encoded)
                if protocol == Protocol::HttpBinary && compression != Some(Compression::Zstd) =>
            {
                self.send_bytes(encoded_request(encoded, compression.is_some())?).await?;
            }
            Payload::Spans(encoded) => {
                let (resource, spans) =
                    codec::decode_request(encoded).ok_or("a batch could not be decoded")?;
                let mut exporter =
                    self.configure(opentelemetry_otlp::SpanExporter::builder().with_http()).build()?;
                exporter.set_resource(&resource);
                exporter.export(spans).await?;
            }
            Payload::Logs(resource, records) => {
                let mut exporter =
                    self.configure(opentelemetry_otlp::LogExporter::builder().with_http()).build()?;
                exporter.set_resource(resource);
                exporter.export(LogBatch::new(records)).await?;
            }
            Payload::Metrics(metrics) => {
                let exporter =
                    self.configure(opentelemetry_otlp::MetricExporter::builder().with_http()).build()?;
                exporter.export(metrics).await?;
            }
        }
        Ok(())
    }

    /// The client and the protocol are named, because their defaults depend on the build's Cargo features.
    fn configure<B: WithExportConfig + WithHttpConfig>(self: &Arc<Self>, builder: B) -> B {
        let Client { config, protocol, .. } = &self.client;
        let builder = builder
            .with_shared_http_client(self.clone())
            .with_protocol(*protocol)
            .with_endpoint(config.uri.to_string())
            .with_retry_policy(RetryPolicy::disabled());
        match config.compression {
            Some(compression) => builder.with_compression(compression),
            None => builder,
        }
    }
}

#[async_trait::async_trait]
impl HttpClient for Attempt {
    /// Always a success, or the exporter would log as lost what is kept for another try.
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let _ = self.outcome.set(self.client.post(request).await);
        Ok(Response::default())
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attempt").field(&self.client.config.shown).finish()
    }
}

fn encoded_request(message: &Bytes, gzip: bool) -> Result<Request<Bytes>, BoxError> {
    let request = Request::post("/").header(header::CONTENT_TYPE, "application/x-protobuf");
    if !gzip {
        return Ok(request.body(message.clone())?);
    }
    // The fastest level, since the export shares its cores with the requests.
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(message)?;
    Ok(request.header(header::CONTENT_ENCODING, "gzip").body(encoder.finish()?.into())?)
}

/// Where a 307 or a 308 leads, unless that is from `https` to `http`.
fn redirect(from: &Uri, response: &Response<Bytes>) -> Option<Uri> {
    if ![StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT].contains(&response.status()) {
        return None;
    }
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    let target = match response.headers().get(header::LOCATION)?.to_str().ok()? {
        location if location.starts_with("//") => format!("{scheme}:{location}"),
        location if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        location => location.to_owned(),
    };
    target.parse().ok().filter(|target: &Uri| [Some(scheme), Some("https")].contains(&target.scheme_str()))
}

fn retry_after(response: &Response<Bytes>) -> Option<Duration> {
    let value = response.headers().get(header::RETRY_AFTER).map(HeaderValue::to_str)?.ok()?.trim();
    let wait = match value.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).unwrap_or_default()
        }
    };
    Some(wait.min(MAX_WAIT))
}
