use opentelemetry_proto::tonic::{
    collector::{
        logs::v1::{
            ExportLogsServiceRequest, ExportLogsServiceResponse,
            logs_service_server::{LogsService, LogsServiceServer},
        },
        trace::v1::{
            ExportTraceServiceRequest,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    trace::v1::ResourceSpans,
};
use prost::Message;
use tonic::{
    Code, Request, Response, Status,
    codec::CompressionEncoding,
    transport::{Server, server::TcpIncoming},
};
use tonic_types::{ErrorDetails, StatusExt};

use super::*;

type Answer = Result<ExportTraceServiceResponse, Status>;

struct Service(Answer);

#[tonic::async_trait]
impl TraceService for Service {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        assert_eq!(request.metadata().get("x-key").unwrap(), "1");
        assert_eq!(*request.get_ref(), message());
        self.0.clone().map(Response::new)
    }
}

#[tonic::async_trait]
impl LogsService for Service {
    async fn export(
        &self,
        request: Request<ExportLogsServiceRequest>,
    ) -> Result<Response<ExportLogsServiceResponse>, Status> {
        assert_eq!(request.metadata().get_all("x-key").iter().collect::<Vec<_>>(), ["1"]);
        self.0.clone().map(|_| Response::new(Default::default()))
    }
}

fn message() -> ExportTraceServiceRequest {
    let spans = ResourceSpans { schema_url: "schema".into(), ..ResourceSpans::default() };
    ExportTraceServiceRequest { resource_spans: vec![spans] }
}

async fn send(signal: Signal, compression: &str, answer: Answer) -> Outcome {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let logs = LogsServiceServer::new(Service(answer.clone()));
    let service = TraceServiceServer::new(Service(answer))
        .accept_compressed(CompressionEncoding::Gzip)
        .send_compressed(CompressionEncoding::Gzip);
    tokio::spawn(Server::builder().add_service(service).add_service(logs).serve_with_incoming(incoming));
    let options =
        [("ENDPOINT", &*url), ("PROTOCOL", "grpc"), ("HEADERS", "x-key=1"), ("COMPRESSION", compression)];
    let (spans, resource) = (message().encode_to_vec().into(), Resource::builder_empty().build());
    let payload =
        if signal == Signal::Traces { Payload::Spans(&spans) } else { Payload::Logs(&resource, &[]) };
    configure(signal, &options).unwrap().send(payload).await
}

#[tokio::test]
async fn tonic_takes_a_request_and_its_partial_success_is_read() {
    for compression in ["none", "gzip"] {
        assert_eq!(send(Signal::Traces, compression, Ok(Default::default())).await, ACCEPTED);
        let outcome = send(Signal::Traces, compression, Ok(partial_success(2, "too old"))).await;
        assert_eq!(outcome, Outcome::Accepted { rejected: 2, message: "too old".into() });
    }
}

/// For logs this also pins the text of the exporter's errors, from which the code is read.
#[tokio::test]
async fn each_code_is_retried_split_or_refused_and_its_message_is_not_kept() {
    use Code::{Aborted, Cancelled, DataLoss, DeadlineExceeded, OutOfRange, ResourceExhausted, Unavailable};
    for signal in [Signal::Traces, Signal::Logs] {
        assert_eq!(send(signal, "none", Ok(Default::default())).await, ACCEPTED);
        for code in (1..=16).map(Code::from) {
            let why = match (code, send(signal, "none", Err(Status::new(code, "your key"))).await) {
                (Cancelled | DeadlineExceeded | Aborted | Unavailable | DataLoss, outcome) => {
                    let Outcome::Retry { after: None, answered: true, why } = outcome else {
                        panic!("{outcome:?}")
                    };
                    why
                }
                (ResourceExhausted | OutOfRange, outcome) => {
                    let Outcome::TooLarge { why } = outcome else { panic!("{outcome:?}") };
                    why
                }
                (_, Outcome::Refused { why }) => why,
                other => panic!("{other:?}"),
            };
            assert!(why.ends_with(&format!("answered {code:?}")), "{why}");
        }
    }
}

#[tokio::test]
async fn retry_info_gives_the_delay_and_makes_exhaustion_retryable() {
    let delay = Some(Duration::from_millis(2500));
    for code in [Code::Unavailable, Code::ResourceExhausted] {
        let status = Status::with_error_details(code, "", ErrorDetails::with_retry_info(delay));
        let outcome = send(Signal::Traces, "none", Err(status)).await;
        assert!(matches!(outcome, Outcome::Retry { after, .. } if after == delay), "{outcome:?}");
    }
}

#[tokio::test]
async fn logs_for_an_absent_collector_are_kept() {
    let absent = tokio::net::TcpSocket::new_v4().unwrap();
    absent.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = endpoint(&format!("http://{}", absent.local_addr().unwrap()), &[("PROTOCOL", "grpc")]);
    let outcome = endpoint.send(Payload::Logs(&Resource::builder_empty().build(), &[])).await;
    assert!(
        matches!(&outcome, Outcome::Retry { answered: false, why, .. } if why.contains("refused")),
        "{outcome:?}"
    );
}

#[tokio::test]
async fn a_reply_without_a_grpc_status_is_no_success() {
    let send = async |status| {
        let collector = Collector::answering(status);
        endpoint(&collector.url, &[("PROTOCOL", "grpc")]).send(Payload::Spans(&SPANS)).await
    };
    assert!(matches!(send(200).await, Outcome::Refused { .. }));
    assert!(matches!(send(503).await, Outcome::Retry { answered: true, .. }));
}
