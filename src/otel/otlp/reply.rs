//! What the collector's reply means, by the OTLP specification.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use bytes::Bytes;
use flate2::read::GzDecoder;
use http::{HeaderMap, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use percent_encoding::percent_decode_str;
use prost::Message;

use super::{
    Outcome,
    config::{Config, Protocol},
    request::GRPC_PREFIX,
};
use crate::BoxError;

/// The most that is read of a body, before and after decompression.
pub(super) const MAX_BODY: usize = 4 << 20;
/// A longer wait is taken for a mistake, which would otherwise stop the export for good.
const MAX_WAIT: Duration = Duration::from_secs(3600);
/// The most characters of the collector's text that reach the log.
const MAX_TEXT: usize = 300;

pub(super) struct Reply {
    status: StatusCode,
    /// With the trailers: gRPC puts its status in either.
    headers: HeaderMap,
    body: Bytes,
}

impl Reply {
    pub(super) async fn read(response: Response<Incoming>, protocol: Protocol) -> Result<Self, BoxError> {
        let (head, body) = response.into_parts();
        let mut reply = Self { status: head.status, headers: head.headers, body: Bytes::new() };
        match Limited::new(body, MAX_BODY).collect().await {
            Ok(body) => {
                reply.headers.extend(body.trailers().cloned().unwrap_or_default());
                reply.body = body.to_bytes();
            }
            // Over HTTP the status has told the outcome already, and asking again would duplicate.
            Err(error) if protocol == Protocol::Http || error.is::<LengthLimitError>() => {}
            Err(error) => return Err(error),
        }
        Ok(reply)
    }

    pub(super) fn outcome(&self, config: &Config) -> Outcome {
        let shown = &config.shown;
        match (config.protocol, self.header("grpc-status")) {
            (Protocol::Http, _) if self.status.is_success() => accepted(&self.http_body()),
            (Protocol::Grpc, Some("0")) => accepted(&self.grpc_message()),
            (Protocol::Grpc, Some(code)) => self.grpc_failure(code, shown),
            (Protocol::Grpc, None) if self.status.is_success() => {
                Outcome::Refused { why: format!("{shown} answered without a gRPC status") }
            }
            // For gRPC this is a proxy speaking, and the same statuses are worth a retry.
            _ => self.http_failure(shown),
        }
    }

    fn http_failure(&self, shown: &str) -> Outcome {
        let body = self.http_body();
        let detail = match self.header("content-type").unwrap_or_default() {
            kind if kind.contains("protobuf") => RpcStatus::decode(body).unwrap_or_default().message,
            kind if kind.contains("html") => String::new(),
            _ => String::from_utf8_lossy(&body).into_owned(),
        };
        let why = why(shown, &self.status.to_string(), &detail);
        match self.status.as_u16() {
            429 | 502 | 503 | 504 => Outcome::Retry { after: self.retry_after(), answered: true, why },
            _ => Outcome::Refused { why },
        }
    }

    fn grpc_failure(&self, code: &str, shown: &str) -> Outcome {
        let after = self.retry_info();
        let (name, retryable) = match code {
            "1" => ("CANCELLED", true),
            "3" => ("INVALID_ARGUMENT", false),
            "4" => ("DEADLINE_EXCEEDED", true),
            "5" => ("NOT_FOUND", false),
            "7" => ("PERMISSION_DENIED", false),
            // Without a delay, the server is saying that it won't recover, as for a message too large.
            "8" => ("RESOURCE_EXHAUSTED", after.is_some()),
            "10" => ("ABORTED", true),
            "11" => ("OUT_OF_RANGE", true),
            "12" => ("UNIMPLEMENTED", false),
            "13" => ("INTERNAL", false),
            "14" => ("UNAVAILABLE", true),
            "15" => ("DATA_LOSS", true),
            "16" => ("UNAUTHENTICATED", false),
            _ => (&*format!("gRPC status {}", one_line(code)), false),
        };
        let detail = percent_decode_str(self.header("grpc-message").unwrap_or_default()).decode_utf8_lossy();
        let why = why(shown, name, &detail);
        if retryable { Outcome::Retry { after, answered: true, why } } else { Outcome::Refused { why } }
    }

    fn retry_after(&self) -> Option<Duration> {
        let value = self.header("retry-after")?;
        let wait = match value.parse() {
            Ok(seconds) => Duration::from_secs(seconds),
            Err(_) => {
                httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).unwrap_or_default()
            }
        };
        Some(wait.min(MAX_WAIT))
    }

    fn retry_info(&self) -> Option<Duration> {
        let status =
            STANDARD_NO_PAD.decode(self.header("grpc-status-details-bin")?.trim_end_matches('=')).ok()?;
        let details = RpcStatus::decode(&status[..]).ok()?.details;
        let info = details.iter().find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
        let delay = RetryInfo::decode(&info.value[..]).ok()?.retry_delay.unwrap_or_default();
        let seconds = Duration::from_secs(delay.seconds.try_into().unwrap_or(0));
        Some(seconds.saturating_add(Duration::from_nanos(delay.nanos.try_into().unwrap_or(0))).min(MAX_WAIT))
    }

    fn http_body(&self) -> Bytes {
        if self.header("content-encoding") == Some("gzip") { gunzip(&self.body) } else { self.body.clone() }
    }

    fn grpc_message(&self) -> Bytes {
        match self.body.split_first_chunk::<GRPC_PREFIX>() {
            Some(([0, ..], message)) => self.body.slice_ref(message),
            Some((_, message)) => gunzip(message),
            None => Bytes::new(),
        }
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }
}

/// The responses for all three signals have the same fields, under different names.
fn accepted(message: &[u8]) -> Outcome {
    let response = ExportTraceServiceResponse::decode(message).unwrap_or_default();
    let partial = response.partial_success.unwrap_or_default();
    let rejected = partial.rejected_spans.try_into().unwrap_or(0);
    Outcome::Accepted { rejected, message: one_line(&partial.error_message) }
}

fn why(shown: &str, status: &str, detail: &str) -> String {
    match one_line(detail).as_str() {
        "" => format!("{shown} answered {status}"),
        detail => format!("{shown} answered {status}: {detail}"),
    }
}

/// Text from the network, made fit for a log line.
pub(super) fn one_line(text: &str) -> String {
    text.trim().chars().take(MAX_TEXT).map(|char| if char.is_control() { ' ' } else { char }).collect()
}

/// Empty if the bytes are not gzip.
fn gunzip(compressed: &[u8]) -> Bytes {
    let mut plain = Vec::new();
    let read = GzDecoder::new(compressed).take(MAX_BODY as u64).read_to_end(&mut plain);
    read.map_or(Bytes::new(), |_| plain.into())
}

// The parts of `google.rpc` that OTLP uses. The crate that has them would bring in tonic.

#[derive(Message)]
struct RpcStatus {
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Detail>,
}

#[derive(Message)]
struct Detail {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}
