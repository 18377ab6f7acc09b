//! The usual traced stack, set up to export the same spans and attributes as ours.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use axum::{
    Router,
    extract::{ConnectInfo, MatchedPath, Request},
    response::Response,
};
use http::{Version, header};
use opentelemetry::{global, trace::TracerProvider};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tower_http::{timeout::TimeoutLayer, trace::TraceLayer};
use tracing::{Span, field::Empty, level_filters::LevelFilter};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

pub fn trace(app: Router, timeout: TimeoutLayer) -> Result<Router> {
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let layer = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("usual"))
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false);
    tracing_subscriber::registry().with(LevelFilter::INFO).with(layer).init();
    global::set_text_map_propagator(TraceContextPropagator::new());
    global::set_tracer_provider(provider);

    let trace = TraceLayer::new_for_http().make_span_with(server_span).on_response(record_status);
    Ok(app.layer((trace, timeout)))
}

fn server_span(request: &Request) -> Span {
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let route = request.extensions().get().map_or("", MatchedPath::as_str);
    let host = header(header::HOST).and_then(|host| host.rsplit_once(':'));
    let client = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let span = tracing::info_span!(
        "request",
        otel.name = format_args!("{} {route}", request.method()),
        otel.kind = "server",
        http.request.method = request.method().as_str(),
        http.route = route,
        http.response.status_code = Empty,
        url.path = request.uri().path(),
        url.scheme = "http",
        network.protocol.version = if request.version() == Version::HTTP_2 { "2" } else { "1.1" },
        server.address = host.map(|(name, _)| name),
        server.port = host.and_then(|(_, port)| port.parse::<i64>().ok()),
        client.address = client.map(|client| tracing::field::display(client.ip())),
        user_agent.original = header(header::USER_AGENT),
    );
    let headers = HeaderExtractor(request.headers());
    _ = span.set_parent(global::get_text_map_propagator(|propagator| propagator.extract(&headers)));
    span
}

fn record_status(response: &Response, _: Duration, span: &Span) {
    span.record("http.response.status_code", i64::from(response.status().as_u16()));
}
