//! Passes the received spans on to the user's own backend, unchanged.

use std::{env, error::Error, time::Duration};

use http::{HeaderMap, HeaderName, Request, Uri, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper_rustls::{ConfigBuilderExt, HttpsConnectorBuilder};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use lastwords::BoxError;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{ExportTraceServiceRequest, trace_service_client::TraceServiceClient},
    trace::v1::ResourceSpans,
};
use percent_encoding::percent_decode_str;
use prost::Message;
use tonic::metadata::MetadataMap;

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Backend {
    endpoint: Uri,
    headers: HeaderMap,
    grpc: bool,
}

impl Backend {
    pub fn from_env() -> Result<Option<Self>, BoxError> {
        let setting = |name| env::var(format!("OTEL_EXPORTER_OTLP_{name}")).unwrap_or_default();
        let endpoint = setting("ENDPOINT");
        if endpoint.is_empty() {
            return Ok(None);
        }
        let endpoint =
            endpoint.parse().ok().filter(|uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let endpoint = endpoint.ok_or("OTEL_EXPORTER_OTLP_ENDPOINT is not an http or https URL")?;
        let headers = setting("HEADERS").split_terminator(',').map(header).collect::<Option<_>>();
        let headers = headers.ok_or("OTEL_EXPORTER_OTLP_HEADERS is not a list of name=value")?;
        Ok(Some(Self { endpoint, headers, grpc: setting("PROTOCOL") == "grpc" }))
    }

    pub async fn send(self, resource_spans: Vec<ResourceSpans>) -> Result<(), BoxError> {
        let export = self.export(ExportTraceServiceRequest { resource_spans });
        tokio::time::timeout(TIMEOUT, export).await?.map_err(|error| root_cause(&*error).to_string().into())
    }

    #[allow(deprecated, reason = "ring is the provider that lastwords already builds")]
    async fn export(self, export: ExportTraceServiceRequest) -> Result<(), BoxError> {
        let tls =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()?;
        // A machine without root certificates can still reach a plain endpoint.
        let tls = match self.endpoint.scheme_str() {
            Some("https") => tls.with_native_roots()?,
            _ => tls.with_root_certificates(rustls::RootCertStore::empty()),
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
        let connector = connector.https_or_http().enable_all_versions().build();
        let client = Client::builder(TokioExecutor::new()).http2_only(self.grpc).build(connector);

        if self.grpc {
            let mut request = tonic::Request::new(export);
            *request.metadata_mut() = MetadataMap::from_headers(self.headers);
            TraceServiceClient::with_origin(client, self.endpoint).export(request).await?;
            return Ok(());
        }
        let url = format!("{}/v1/traces", self.endpoint.to_string().trim_end_matches('/'));
        let body = tonic::body::Body::new(Full::new(bytes::Bytes::from(export.encode_to_vec())));
        let mut request = Request::post(url).header(CONTENT_TYPE, "application/x-protobuf").body(body)?;
        request.headers_mut().extend(self.headers);
        match client.request(request).await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the endpoint answered {status}").into()),
        }
    }
}

fn header(pair: &str) -> Option<(HeaderName, http::HeaderValue)> {
    let (name, value) = pair.split_once('=')?;
    Some((name.trim().parse().ok()?, percent_decode_str(value.trim()).decode_utf8().ok()?.parse().ok()?))
}

/// hyper's own message says only that it could not connect.
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
