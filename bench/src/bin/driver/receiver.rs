//! An OTLP receiver that counts spans without decoding them.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    process::Command,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::Result;
use axum::{
    Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    response::IntoResponse,
    routing::post,
    serve::ListenerExt,
};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, header};
use http_body_util::{BodyExt, Full};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
};

use crate::Options;

/// A span's name, kind and attribute names.
pub type Shape = (String, i32, BTreeSet<String>);

#[derive(Debug, Default)]
pub struct Received {
    pub spans: u64,
    /// Of the first batch.
    pub shapes: BTreeSet<Shape>,
}

pub struct Receiver {
    address: SocketAddr,
    received: Arc<Mutex<Received>>,
    _runtime: Runtime,
}

/// An export request, its resource spans and its scope spans all keep their parts in field 1 or 2.
#[derive(Message)]
struct Parts {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    first: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    second: Vec<Bytes>,
}

async fn count(State(received): State<Arc<Mutex<Received>>>, body: Bytes) {
    let parts = |bytes| Parts::decode(bytes).expect("an export is protobuf");
    let scopes = parts(body).first.into_iter().flat_map(|resource| parts(resource).second);
    let spans: Vec<_> = scopes.flat_map(|scope| parts(scope).second).collect();
    let mut received = received.lock().unwrap();
    received.spans += spans.len() as u64;
    if received.shapes.is_empty() {
        let shape = |bytes| {
            let span = Span::decode(bytes).expect("a span is protobuf");
            (span.name, span.kind, span.attributes.into_iter().map(|attribute| attribute.key).collect())
        };
        received.shapes = spans.into_iter().map(shape).collect();
    }
}

/// A gRPC message follows a flag and a length.
const GRPC_PREFIX: usize = 5;

async fn count_grpc(received: State<Arc<Mutex<Received>>>, body: Bytes) -> impl IntoResponse {
    count(received, body.slice(GRPC_PREFIX..)).await;
    grpc_ok(body).await
}

/// An empty message.
async fn grpc_ok(_: Bytes) -> impl IntoResponse {
    let trailers = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), 0.into())]);
    let body = Full::new(Bytes::from_static(&[0; GRPC_PREFIX])).with_trailers(async { Some(Ok(trailers)) });
    ([(header::CONTENT_TYPE, "application/grpc")], Body::new(body))
}

impl Receiver {
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let (address, received) = (listener.local_addr()?, Arc::default());
        let app = Router::new()
            .route("/v1/traces", post(count))
            .route("/opentelemetry.proto.collector.trace.v1.TraceService/Export", post(count_grpc))
            .route("/opentelemetry.proto.collector.metrics.v1.MetricsService/Export", post(grpc_ok))
            .fallback(async |_: Bytes| ())
            .layer(DefaultBodyLimit::disable())
            .with_state(Arc::clone(&received));
        runtime.spawn(axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), app).into_future());
        Ok(Self { address, received, _runtime: runtime })
    }

    /// The server on `stack`, exporting to this receiver.
    pub fn server(&self, stack: &str) -> Command {
        let mut command = crate::process::server(stack);
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", self.address));
        command
    }

    pub fn spans(&self) -> u64 {
        self.received.lock().unwrap().spans
    }

    /// What has arrived since the last call.
    pub fn take(&self) -> Received {
        std::mem::take(&mut self.received.lock().unwrap())
    }
}

pub fn run(_: &Options) -> Result<()> {
    let receiver = Receiver::start()?;
    println!("OTEL_EXPORTER_OTLP_ENDPOINT=http://{}", receiver.address);
    for _ in 0..600 {
        thread::sleep(Duration::from_secs(1));
        let spans = receiver.take().spans;
        if spans > 0 {
            println!("{spans} spans");
        }
    }
    Ok(())
}
