use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest,
        trace_service_server::{TraceService, TraceServiceServer},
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

fn message() -> ExportTraceServiceRequest {
    let spans = ResourceSpans { schema_url: "schema".into(), ..ResourceSpans::default() };
    ExportTraceServiceRequest { resource_spans: vec![spans] }
}

async fn send(signal: Signal, compression: &str, answer: Answer) -> Outcome {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let service = TraceServiceServer::new(Service(answer))
        .accept_compressed(CompressionEncoding::Gzip)
        .send_compressed(CompressionEncoding::Gzip);
    tokio::spawn(Server::builder().add_service(service).serve_with_incoming(incoming));
    let options =
        [("ENDPOINT", &*url), ("PROTOCOL", "grpc"), ("HEADERS", "x-key=1"), ("COMPRESSION", compression)];
    configure(signal, &options).unwrap().send(message().encode_to_vec().into()).await
}

#[tokio::test]
async fn tonic_takes_a_request_and_its_partial_success_is_read() {
    for compression in ["none", "gzip"] {
        assert_eq!(send(Signal::Traces, compression, Ok(Default::default())).await, ACCEPTED);
        let outcome = send(Signal::Traces, compression, Ok(partial_success(2, "too old"))).await;
        assert_eq!(outcome, Outcome::Accepted { rejected: 2, message: "too old".into() });
    }
}

#[tokio::test]
async fn only_the_specified_codes_are_retried() {
    use Code::{Aborted, Cancelled, DataLoss, DeadlineExceeded, OutOfRange, Unavailable};
    for code in (1..=16).map(Code::from) {
        let (retried, why) = match send(Signal::Traces, "none", Err(Status::new(code, "not now"))).await {
            Outcome::Retry { after: None, answered: true, why } => (true, why),
            Outcome::Refused { why } => (false, why),
            other => panic!("{other:?}"),
        };
        let specified = [Cancelled, DeadlineExceeded, Aborted, OutOfRange, Unavailable, DataLoss];
        assert_eq!(retried, specified.contains(&code), "{why}");
        assert!(why.ends_with(": not now"), "{why}");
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
async fn a_signal_that_the_server_lacks_is_refused() {
    let outcome = send(Signal::Metrics, "none", Ok(Default::default())).await;
    assert!(matches!(&outcome, Outcome::Refused { why } if why.contains("UNIMPLEMENTED")), "{outcome:?}");
}

#[tokio::test]
async fn a_reply_without_a_grpc_status_is_no_success() {
    let send = async |status| {
        let collector = Collector::answering(status);
        endpoint(&collector.url, &[("PROTOCOL", "grpc")]).send(Bytes::new()).await
    };
    assert!(matches!(send(200).await, Outcome::Refused { .. }));
    assert!(matches!(send(503).await, Outcome::Retry { answered: true, .. }));
}
