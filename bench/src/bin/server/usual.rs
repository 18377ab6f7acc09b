//! The usual traced stack, set up to export the same spans, attributes and metrics as ours.

use std::{
    net::SocketAddr,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::{
    Router,
    extract::{ConnectInfo, MatchedPath, Request},
    response::Response,
};
use futures_util::{TryFutureExt, future::BoxFuture};
use http::{Version, header};
use opentelemetry::{
    KeyValue, global,
    metrics::{Histogram, MeterProvider, UpDownCounter},
    trace::TracerProvider,
};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::{
    metrics::SdkMeterProvider, propagation::TraceContextPropagator, trace::SdkTracerProvider,
};
use tower::{Service, layer::layer_fn};
use tower_http::{timeout::TimeoutLayer, trace::TraceLayer};
use tracing::{Span, field::Empty, level_filters::LevelFilter};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

pub fn trace(app: Router, timeout: TimeoutLayer) -> Result<Router> {
    let exporter = opentelemetry_otlp::SpanExporter::builder().build()?;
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
    let measured = Measure::new()?;
    Ok(app.layer((trace, layer_fn(move |inner| Measured(inner, measured)), timeout)))
}

/// The two instruments that the HTTP conventions have for a server, and we export.
struct Measure {
    duration: Histogram<f64>,
    active: UpDownCounter<i64>,
    _provider: SdkMeterProvider,
}

impl Measure {
    fn new() -> Result<&'static Self> {
        let exporter = opentelemetry_otlp::MetricExporter::builder().build()?;
        let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter).build();
        let meter = provider.meter("usual");
        Ok(Box::leak(Box::new(Self {
            duration: meter.f64_histogram("http.server.request.duration").with_unit("s").build(),
            active: meter.i64_up_down_counter("http.server.active_requests").build(),
            _provider: provider,
        })))
    }
}

#[derive(Clone)]
struct Measured<S>(S, &'static Measure);

impl<S, B> Service<Request> for Measured<S>
where
    S: Service<Request, Response = Response<B>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (measure, began) = (self.1, Instant::now());
        let route = request.extensions().get().map_or("", MatchedPath::as_str);
        let mut labels = [
            KeyValue::new("http.request.method", request.method().to_string()),
            KeyValue::new("url.scheme", "http"),
            KeyValue::new("http.route", route.to_owned()),
            KeyValue::new("http.response.status_code", 0),
        ];
        measure.active.add(1, &labels[..2]);
        Box::pin(self.0.call(request).inspect_ok(move |response| {
            measure.active.add(-1, &labels[..2]);
            labels[3].value = i64::from(response.status().as_u16()).into();
            measure.duration.record(began.elapsed().as_secs_f64(), &labels);
        }))
    }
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
