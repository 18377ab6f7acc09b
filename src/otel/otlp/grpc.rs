//! OTLP over gRPC.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use http::{header::USER_AGENT, uri::PathAndQuery};
use opentelemetry_otlp::{Compression, RetryPolicy, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    logs::{LogBatch, LogExporter},
    metrics::exporter::PushMetricExporter,
};
use tonic::{
    Code, Request, Status,
    codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
    transport::{Channel, Endpoint},
};
use tonic_types::StatusExt;

use super::{MAX_WAIT, Outcome, Payload, config::Config, connector::Connector};
use crate::BoxError;

const EXPORT_SPANS: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

pub(super) struct Client {
    config: Arc<Config>,
    channel: Channel,
}

impl Client {
    pub(super) fn new(config: Arc<Config>, connector: Connector) -> Self {
        // The connector knows the address and does the TLS. Given an `https` address, tonic would want to
        // do the TLS itself in any build that enables one of its TLS features.
        let mut endpoint = Endpoint::from_static("http://collector").origin(config.uri.clone());
        if let Ok(named) = endpoint.clone().user_agent(config.headers[USER_AGENT].clone()) {
            endpoint = named;
        }
        Self { channel: endpoint.connect_with_connector_lazy(connector), config }
    }

    pub(super) async fn send(&self, payload: Payload<'_>) -> Outcome {
        let exported = match payload {
            Payload::Spans(encoded) => return self.send_encoded(encoded.clone()).await,
            Payload::Logs(resource, records) => {
                async {
                    let mut exporter =
                        self.configure(opentelemetry_otlp::LogExporter::builder().with_tonic()).build()?;
                    exporter.set_resource(resource);
                    Ok::<_, BoxError>(exporter.export(LogBatch::new(records)).await?)
                }
                .await
            }
            Payload::Metrics(metrics) => {
                async {
                    let exporter =
                        self.configure(opentelemetry_otlp::MetricExporter::builder().with_tonic()).build()?;
                    Ok(exporter.export(metrics).await?)
                }
                .await
            }
        };
        exported.map_or_else(|error| self.outcome_of_text(&error.to_string()), |()| Outcome::ACCEPTED)
    }

    fn configure<B: WithExportConfig + WithTonicConfig>(&self, builder: B) -> B {
        let metadata = self.metadata();
        let builder = builder
            .with_channel(self.channel.clone())
            .with_timeout(self.config.timeout)
            // Only the exporter sees a `RetryInfo`, so it gets one retry in which to obey it.
            .with_retry_policy(
                RetryPolicy::recommended()
                    .with_max_retries(1)
                    .with_initial_delay(Duration::ZERO)
                    .with_max_jitter(Duration::ZERO),
            )
            .with_interceptor(move |mut request: Request<()>| {
                *request.metadata_mut() = metadata.clone();
                Ok(request)
            });
        match self.config.compression {
            Some(compression) => builder.with_compression(compression),
            None => builder,
        }
    }

    fn metadata(&self) -> MetadataMap {
        MetadataMap::from_headers(self.config.headers.clone())
    }

    async fn send_encoded(&self, message: Bytes) -> Outcome {
        let mut grpc = tonic::client::Grpc::new(self.channel.clone());
        let encoding = match self.config.compression {
            Some(Compression::Gzip) => Some(CompressionEncoding::Gzip),
            #[cfg(feature = "otlp-zstd")]
            Some(Compression::Zstd) => Some(CompressionEncoding::Zstd),
            _ => None,
        };
        if let Some(encoding) = encoding {
            grpc = grpc.send_compressed(encoding).accept_compressed(encoding);
        }
        if let Err(error) = grpc.ready().await {
            return Outcome::unreachable(&error, &self.config);
        }
        let request = Request::from_parts(self.metadata(), Default::default(), message);
        match grpc.unary(request, PathAndQuery::from_static(EXPORT_SPANS), Encoded).await {
            Ok(response) => Outcome::of_response(response.get_ref(), &self.config),
            // A status that the server sent has no source.
            Err(status) if status.source().is_some() => Outcome::unreachable(&status, &self.config),
            Err(status) => {
                self.outcome(status.code(), status.get_details_retry_info().and_then(|info| info.retry_delay))
            }
        }
    }

    /// The exporter's error is text: `… gRPC code: Unavailable`, then the causes if the transport failed.
    fn outcome_of_text(&self, error: &str) -> Outcome {
        let Some((_, status)) = error.split_once("gRPC code: ") else {
            return Outcome::Refused { why: self.config.fit_for_log(error) };
        };
        match (1..=16).map(Code::from).find(|code| format!("{code:?}") == status) {
            Some(code) => self.outcome(code, None),
            None => Outcome::unreachable(
                &*BoxError::from(status.rsplit(": ").next().unwrap_or(status)),
                &self.config,
            ),
        }
    }

    fn outcome(&self, code: Code, delay: Option<Duration>) -> Outcome {
        let why = format!("{} answered {code:?}", self.config.shown);
        match code {
            // Without a delay, these are how gRPC servers and tonic refuse a message for its size.
            Code::ResourceExhausted | Code::OutOfRange if delay.is_none() => Outcome::TooLarge { why },
            Code::ResourceExhausted
            | Code::OutOfRange
            | Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Aborted
            | Code::Unavailable
            | Code::DataLoss => {
                Outcome::Retry { after: delay.map(|delay| delay.min(MAX_WAIT)), answered: true, why }
            }
            _ => Outcome::Refused { why },
        }
    }
}

/// Passes messages through as bytes.
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
