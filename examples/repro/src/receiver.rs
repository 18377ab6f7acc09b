//! An OTLP/HTTP receiver that keeps the spans it is sent.

use std::{collections::HashMap, io};

use axum::{Router, body::Bytes, extract::State, http::StatusCode, routing::post};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    trace::v1::{ResourceSpans, Span, span::SpanKind},
};
use prost::Message;
use tokio::{net::TcpListener, sync::watch};

/// The reproduction's own question to a server, which is no part of any case.
const PROBE: &str = "GET /pid";

type Store = watch::Sender<Vec<ResourceSpans>>;

pub struct Receiver {
    pub endpoint: String,
    store: Store,
}

impl Receiver {
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let store = Store::default();
        let router = Router::new()
            .route("/v1/traces", post(export))
            .route("/v1/logs", post(async |_: Bytes| ()))
            .route("/v1/metrics", post(async |_: Bytes| ()))
            .with_state(store.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { endpoint, store })
    }

    pub fn received(&self) -> Vec<ResourceSpans> {
        self.store.borrow().clone()
    }

    pub async fn wait_for_server_spans(&self, count: usize) {
        let enough = |received: &Vec<_>| spans(received).filter(|span| is_server(span)).count() >= count;
        let _ = self.store.subscribe().wait_for(enough).await;
    }
}

async fn export(State(store): State<Store>, body: Bytes) -> StatusCode {
    let Ok(mut request) = ExportTraceServiceRequest::decode(body) else { return StatusCode::BAD_REQUEST };
    for scope in request.resource_spans.iter_mut().flat_map(|resource| &mut resource.scope_spans) {
        scope.spans.retain(|span| span.name != PROBE);
    }
    request
        .resource_spans
        .retain(|resource| resource.scope_spans.iter().any(|scope| !scope.spans.is_empty()));
    store.send_modify(|received| received.extend(request.resource_spans));
    // An empty body is a valid response: nothing was rejected.
    StatusCode::OK
}

/// What arrived of one request's trace.
#[derive(Default)]
pub struct Trace {
    /// Without it a backend has no request to show, only orphans.
    pub server: Option<Span>,
    pub children: Vec<Span>,
}

impl Trace {
    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.server.iter().chain(&self.children)
    }

    pub fn start(&self) -> u64 {
        self.spans().map(|span| span.start_time_unix_nano).min().unwrap_or_default()
    }
}

/// Oldest first, and the children of each in the order they started.
pub fn traces(received: &[ResourceSpans]) -> Vec<Trace> {
    let mut by_id = HashMap::<_, Trace>::new();
    for span in spans(received) {
        let trace = by_id.entry(&span.trace_id).or_default();
        if is_server(span) {
            trace.server = Some(span.clone());
        } else if trace.children.iter().all(|child| child.span_id != span.span_id) {
            // A batch that was on the wire when its worker died may come twice.
            trace.children.push(span.clone());
            trace.children.sort_by_key(|child| child.start_time_unix_nano);
        }
    }
    let mut traces: Vec<_> = by_id.into_values().collect();
    traces.sort_by_key(Trace::start);
    traces
}

fn spans(received: &[ResourceSpans]) -> impl Iterator<Item = &Span> {
    received.iter().flat_map(|resource| &resource.scope_spans).flat_map(|scope| &scope.spans)
}

fn is_server(span: &Span) -> bool {
    span.kind() == SpanKind::Server
}
