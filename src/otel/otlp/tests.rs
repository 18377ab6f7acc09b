mod config;
#[cfg(feature = "otlp-grpc")]
mod grpc;
mod http;
#[cfg(all(feature = "otlp-grpc", feature = "otlp-ring"))]
mod tls;

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};

use super::{
    mock::{Collector, response},
    *,
};

const ACCEPTED: Outcome = Outcome::ACCEPTED;
static SPANS: Bytes = Bytes::from_static(b"spans");

/// `options` are named without their `OTEL_EXPORTER_OTLP_` prefix.
fn configure(signal: Signal, options: &[(&str, &str)]) -> Result<Endpoint, Error> {
    let names: Vec<_> = options.iter().map(|(name, _)| format!("OTEL_EXPORTER_OTLP_{name}")).collect();
    let pairs: Vec<_> = names.iter().zip(options).map(|(name, &(_, value))| (name.as_str(), value)).collect();
    Endpoint::from_vars(signal, &Vars::of(&pairs)).map(Option::unwrap)
}

fn endpoint(url: &str, options: &[(&str, &str)]) -> Endpoint {
    configure(Signal::Traces, &[&[("ENDPOINT", url)], options].concat()).unwrap()
}

fn partial_success(rejected_spans: i64, message: &str) -> ExportTraceServiceResponse {
    let partial = ExportTracePartialSuccess { rejected_spans, error_message: message.into() };
    ExportTraceServiceResponse { partial_success: Some(partial) }
}
