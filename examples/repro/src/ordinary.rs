//! The application on the usual stack: tower-http's timeout and trace layers, tracing-opentelemetry
//! and the SDK's batch exporter.

use std::{
    io::stdin,
    net::TcpListener,
    os::fd::AsFd,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
    middleware::{Next, from_fn, map_response_with_state},
    response::Response,
};
use lastwords::BoxError;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, hyper::HyperClient};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::{self, Runtime};
use tower_http::{timeout::TimeoutLayer, trace::TraceLayer};
use tracing::{Span, field::Empty, info_span, level_filters::LevelFilter};
use tracing_subscriber::prelude::*;

use crate::{app, process::number, unicorn};

pub const TIMEOUT_MS: &str = "REPRO_TIMEOUT_MS";
pub const EXIT_ON_TIMEOUT: &str = "REPRO_EXIT_ON_TIMEOUT";

pub fn work() -> Result<ExitCode, BoxError> {
    let exporter = SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
    let exporter = exporter.with_http_client(ExportClient::new()?).build()?;
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("repro"));
    tracing_subscriber::registry().with(LevelFilter::INFO).with(layer).init();

    let mut router = app::router();
    if let Some(timeout) = number(TIMEOUT_MS).map(Duration::from_millis) {
        router = router.layer(TimeoutLayer::with_status_code(StatusCode::SERVICE_UNAVAILABLE, timeout));
    }
    let router = router
        .layer(TraceLayer::new_for_http().make_span_with(server_span).on_response(record_status))
        .layer(map_response_with_state(number(EXIT_ON_TIMEOUT), exit_on_nth_timeout))
        .layer(from_fn(tell_supervisor));
    serve(router)
}

/// Like the exporter's default client, it has a runtime of its own, so no blocked handler can stop it.
/// That client is reqwest, which would add much to the first build.
#[derive(Debug)]
struct ExportClient {
    client: HyperClient,
    runtime: Runtime,
}

impl ExportClient {
    fn new() -> Result<Self, BoxError> {
        Ok(Self {
            client: HyperClient::with_default_connector(Duration::from_secs(10), None),
            runtime: runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
        })
    }
}

#[async_trait::async_trait]
impl HttpClient for ExportClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        self.runtime.spawn(async move { client.send_bytes(request).await }).await?
    }
}

#[tokio::main(worker_threads = 4)]
async fn serve(router: Router) -> Result<ExitCode, BoxError> {
    // The supervisor hands its listener down as standard input, as inetd does.
    let listener = TcpListener::from(stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await?;
    Ok(ExitCode::SUCCESS)
}

fn server_span(request: &Request) -> Span {
    info_span!(
        "request",
        otel.name = format!("{} {}", request.method(), request.uri().path()),
        otel.kind = "server",
        otel.status_code = Empty,
        http.response.status_code = Empty,
    )
}

fn record_status(response: &Response, _latency: Duration, span: &Span) {
    span.record("http.response.status_code", i64::from(response.status().as_u16()));
    if response.status().is_server_error() {
        span.record("otel.status_code", "error");
    }
}

/// rack-timeout's `term_on_timeout` under a server that takes TERM to mean "now".
async fn exit_on_nth_timeout(State(limit): State<Option<u64>>, response: Response) -> Response {
    static TIMEOUTS: AtomicU64 = AtomicU64::new(0);
    if response.status() == StatusCode::SERVICE_UNAVAILABLE
        && limit == Some(TIMEOUTS.fetch_add(1, Ordering::Relaxed) + 1)
    {
        std::process::exit(1);
    }
    response
}

async fn tell_supervisor(request: Request, next: Next) -> Response {
    println!("{}", unicorn::BUSY);
    let response = next.run(request).await;
    println!("{}", unicorn::IDLE);
    response
}
