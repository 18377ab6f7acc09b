use std::{collections::HashMap, fs, net::SocketAddr, path::Path, sync::Arc};

use axum::{Router, body::Bytes, extract::State, http::StatusCode, routing::post};
use opentelemetry_proto::tonic::{
    collector::{
        logs::v1::{
            ExportLogsServiceRequest, ExportLogsServiceResponse,
            logs_service_server::{LogsService, LogsServiceServer},
        },
        metrics::v1::{
            ExportMetricsServiceRequest, ExportMetricsServiceResponse,
            metrics_service_server::{MetricsService, MetricsServiceServer},
        },
        trace::v1::{
            ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    common::v1::{KeyValue, any_value::Value},
    logs::v1::LogRecord,
    metrics::v1::Metric,
    trace::v1::{span::SpanKind, status::StatusCode as SpanStatus},
};
use prost::Message;
use tonic::service::Routes;

use super::Watched;

/// A span, with every attribute value as text.
#[derive(Clone, Debug)]
pub struct Span {
    pub trace_id: String,
    pub span_id: String,
    pub parent_id: String,
    pub name: String,
    pub is_server: bool,
    pub is_error: bool,
    pub start: u64,
    pub end: u64,
    pub attributes: HashMap<String, String>,
    pub events: Vec<(String, HashMap<String, String>)>,
    /// The trace ids that it links to.
    pub links: Vec<String>,
    pub resource: HashMap<String, String>,
}

impl Span {
    /// The attribute, or nothing.
    pub fn get(&self, key: &str) -> &str {
        self.attributes.get(key).map_or("", String::as_str)
    }

    pub fn event(&self, name: &str) -> Option<&HashMap<String, String>> {
        self.events.iter().find(|(found, _)| found == name).map(|(_, attributes)| attributes)
    }

    /// The stack text of its note.
    #[track_caller]
    pub fn stack(&self) -> &str {
        &self.event("exception").expect("the span has no exception event")["exception.stacktrace"]
    }

    /// Its note's line for each group of neighbours.
    pub fn neighbours(&self) -> Vec<&str> {
        let event = self.event("lastwords.neighbours");
        event.map(|event| event["lastwords.neighbours"].lines().collect()).unwrap_or_default()
    }

    /// The text of the source line that its `code.*` attributes name.
    #[track_caller]
    pub fn source_line(&self) -> String {
        source_line(&format!("({}:{})", self.get("code.file.path"), self.get("code.line.number")))
    }
}

/// The text of the source line that a note's line names as `(file:line)`.
#[track_caller]
pub fn source_line(named: &str) -> String {
    let find = || {
        let (file, line) = named.rsplit_once('(')?.1.split_once(')')?.0.rsplit_once(':')?;
        // A note's text names a file from its package's folder on.
        let paths =
            ["..", "../examples"].map(|above| Path::new(env!("CARGO_MANIFEST_DIR")).join(above).join(file));
        let source = paths.iter().find_map(|path| fs::read_to_string(path).ok())?;
        Some(source.lines().nth(line.parse::<usize>().ok()? - 1)?.trim().to_owned())
    };
    find().unwrap_or_else(|| panic!("no source line is named by: {named}"))
}

/// How the collector treats spans.
#[derive(Clone, Copy, Debug, Default)]
pub enum Behaviour {
    #[default]
    Accept,
    Hang,
    Status(u16),
    /// Takes a batch, and says that it rejected this many of its spans. With none, that is a warning.
    Reject(i64),
}

#[derive(Default)]
pub struct Received {
    pub spans: Vec<Span>,
    pub metrics: Vec<Metric>,
    pub logs: Vec<LogRecord>,
    /// Requests with spans, taken or not.
    pub attempts: usize,
    pub behaviour: Behaviour,
    /// The resource of each export of metrics.
    pub metric_resources: Vec<HashMap<String, String>>,
    /// Every signal is answered 503.
    pub restarting: bool,
    /// A larger request of any signal is refused, and counted in `too_large`.
    pub largest: Option<usize>,
    pub too_large: usize,
}

/// An OTLP receiver: HTTP and gRPC on one port.
pub struct Collector {
    pub address: SocketAddr,
    pub received: Arc<Watched<Received>>,
    socket: Option<tokio::net::TcpSocket>,
    runtime: Option<tokio::runtime::Runtime>,
}

impl Collector {
    pub fn start() -> Self {
        let mut collector = Self::down();
        collector.come_up();
        collector
    }

    /// Holds a port, and refuses connections until [`come_up`](Self::come_up).
    pub fn down() -> Self {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self {
            address: socket.local_addr().unwrap(),
            received: Arc::default(),
            socket: Some(socket),
            runtime: None,
        }
    }

    pub fn come_up(&mut self) {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let grpc = || Grpc(self.received.clone());
        let app = Router::new()
            .route("/v1/traces", post(traces))
            .route("/v1/metrics", post(metrics))
            .route("/v1/logs", post(logs))
            .with_state(self.received.clone())
            .fallback_service(
                Routes::new(TraceServiceServer::new(grpc()))
                    .add_service(MetricsServiceServer::new(grpc()))
                    .add_service(LogsServiceServer::new(grpc()))
                    .into_axum_router(),
            );
        let listener = runtime.handle().enter();
        let (listener, _entered) = (self.socket.take().unwrap().listen(1024).unwrap(), listener);
        runtime.spawn(axum::serve(listener, app).into_future());
        drop(_entered);
        self.runtime = Some(runtime);
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn behave(&self, behaviour: Behaviour) {
        self.received.change(|received| received.behaviour = behaviour);
    }

    /// What has arrived of a trace so far.
    pub fn spans(&self, trace_id: &str) -> Vec<Span> {
        self.received.change(|it| it.spans.iter().filter(|span| span.trace_id == trace_id).cloned().collect())
    }

    #[track_caller]
    pub fn find(&self, what: &str, test: impl Fn(&Span) -> bool) -> Span {
        let found = self.received.wait(|received| received.spans.iter().find(|span| test(span)).cloned());
        found.unwrap_or_else(|| panic!("never arrived: {what}"))
    }

    #[track_caller]
    pub fn server_span(&self, trace_id: &str) -> Span {
        self.find("the server span", |span| span.trace_id == trace_id && span.is_server)
    }

    #[track_caller]
    pub fn span(&self, trace_id: &str, name: &str) -> Span {
        self.find(name, |span| span.trace_id == trace_id && span.name == name)
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

type Shared = Arc<Watched<Received>>;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Attributes with every value as text.
pub fn plain(attributes: Vec<KeyValue>) -> HashMap<String, String> {
    let text = |value| match value {
        Some(Value::StringValue(text)) => text,
        Some(Value::BoolValue(flag)) => flag.to_string(),
        Some(Value::IntValue(number)) => number.to_string(),
        Some(Value::DoubleValue(number)) => number.to_string(),
        other => format!("{other:?}"),
    };
    attributes.into_iter().map(|it| (it.key, text(it.value.and_then(|value| value.value)))).collect()
}

fn admit(shared: &Shared, request: &impl Message) -> Result<(), StatusCode> {
    shared.change(|received| {
        if received.restarting {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        if received.largest.is_some_and(|largest| request.encoded_len() > largest) {
            received.too_large += 1;
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        }
        Ok(())
    })
}

async fn take(
    shared: &Shared,
    request: ExportTraceServiceRequest,
) -> Result<ExportTraceServiceResponse, StatusCode> {
    admit(shared, &request)?;
    let behaviour = shared.change(|received| {
        received.attempts += 1;
        received.behaviour
    });
    let rejected_spans = match behaviour {
        Behaviour::Accept => 0,
        Behaviour::Reject(count) => count,
        Behaviour::Hang => std::future::pending().await,
        Behaviour::Status(status) => return Err(StatusCode::from_u16(status).unwrap()),
    };
    for group in request.resource_spans {
        let resource = plain(group.resource.unwrap_or_default().attributes);
        let spans = group.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
            trace_id: hex(&span.trace_id),
            span_id: hex(&span.span_id),
            parent_id: hex(&span.parent_span_id),
            is_server: span.kind() == SpanKind::Server,
            is_error: span.status.as_ref().is_some_and(|status| status.code() == SpanStatus::Error),
            name: span.name,
            start: span.start_time_unix_nano,
            end: span.end_time_unix_nano,
            attributes: plain(span.attributes),
            events: span.events.into_iter().map(|event| (event.name, plain(event.attributes))).collect(),
            links: span.links.iter().map(|link| hex(&link.trace_id)).collect(),
            resource: resource.clone(),
        });
        shared.change(|received| received.spans.extend(spans));
    }
    let partial = ExportTracePartialSuccess { rejected_spans, error_message: "not to my taste".to_owned() };
    Ok(ExportTraceServiceResponse {
        partial_success: matches!(behaviour, Behaviour::Reject(_)).then_some(partial),
    })
}

async fn traces(State(shared): State<Shared>, body: Bytes) -> Result<Vec<u8>, StatusCode> {
    Ok(take(&shared, Message::decode(body).unwrap()).await?.encode_to_vec())
}

async fn metrics(State(shared): State<Shared>, body: Bytes) -> Result<(), StatusCode> {
    take_metrics(&shared, Message::decode(body).unwrap())
}

async fn logs(State(shared): State<Shared>, body: Bytes) -> Result<(), StatusCode> {
    take_logs(&shared, Message::decode(body).unwrap())
}

fn take_metrics(shared: &Shared, request: ExportMetricsServiceRequest) -> Result<(), StatusCode> {
    admit(shared, &request)?;
    for group in request.resource_metrics {
        shared.change(|received| {
            received.metric_resources.push(plain(group.resource.unwrap_or_default().attributes));
            received.metrics.extend(group.scope_metrics.into_iter().flat_map(|scope| scope.metrics));
        });
    }
    Ok(())
}

fn take_logs(shared: &Shared, request: ExportLogsServiceRequest) -> Result<(), StatusCode> {
    admit(shared, &request)?;
    let scopes = request.resource_logs.into_iter().flat_map(|group| group.scope_logs);
    shared.change(|received| received.logs.extend(scopes.flat_map(|scope| scope.log_records)));
    Ok(())
}

fn grpc_status(status: StatusCode) -> tonic::Status {
    match status {
        StatusCode::PAYLOAD_TOO_LARGE => tonic::Status::out_of_range("too large"),
        _ => tonic::Status::unavailable("told to"),
    }
}

struct Grpc(Shared);

#[tonic::async_trait]
impl TraceService for Grpc {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        take(&self.0, request.into_inner()).await.map(Into::into).map_err(grpc_status)
    }
}

#[tonic::async_trait]
impl MetricsService for Grpc {
    async fn export(
        &self,
        request: tonic::Request<ExportMetricsServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportMetricsServiceResponse>> {
        take_metrics(&self.0, request.into_inner()).map_err(grpc_status)?;
        Ok(ExportMetricsServiceResponse::default().into())
    }
}

#[tonic::async_trait]
impl LogsService for Grpc {
    async fn export(
        &self,
        request: tonic::Request<ExportLogsServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportLogsServiceResponse>> {
        take_logs(&self.0, request.into_inner()).map_err(grpc_status)?;
        Ok(ExportLogsServiceResponse::default().into())
    }
}
