use std::{
    io::Read,
    net::SocketAddr,
    time::{Instant, SystemTime},
};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
};

use super::*;

async fn outcome(answer: ::http::Response<Bytes>) -> Outcome {
    let collector = Collector::start(None, move || answer.clone());
    endpoint(&collector.url, &[]).send("spans".into()).await
}

#[tokio::test]
async fn a_request_has_its_path_decoded_headers_and_compression() {
    let collector = Collector::answering(200);
    let options = [("HEADERS", "authorization=Basic%20a+b==, X-Team = 1"), ("COMPRESSION", "GZIP")];
    assert_eq!(endpoint(&collector.url, &options).send("spans".into()).await, ACCEPTED);

    let request = collector.request();
    assert_eq!(request.uri(), "/v1/traces");
    assert_eq!(request.headers()["authorization"], "Basic a+b==");
    assert_eq!(request.headers()["x-team"], "1");
    assert_eq!(request.headers()["content-type"], "application/x-protobuf");
    assert_eq!(request.headers()["content-encoding"], "gzip");
    let mut body = String::new();
    flate2::read::GzDecoder::new(&request.body()[..]).read_to_string(&mut body).unwrap();
    assert_eq!(body, "spans");
}

#[tokio::test]
async fn a_partial_success_is_counted_and_its_message_is_one_line() {
    let outcome = outcome(response(200, &[], partial_success(3, "too\nold").encode_to_vec())).await;
    assert_eq!(outcome, Outcome::Accepted { rejected: 3, message: "too old".into() });
}

#[tokio::test]
async fn only_the_four_specified_statuses_are_retried() {
    for status in [429, 502, 503, 504] {
        let outcome = outcome(response(status, &[], "")).await;
        assert!(matches!(outcome, Outcome::Retry { after: None, answered: true, .. }), "{outcome:?}");
    }
    for status in [301, 400, 401, 404, 413, 500] {
        let outcome = outcome(response(status, &[], "no")).await;
        assert!(matches!(&outcome, Outcome::Refused { why } if why.ends_with(": no")), "{outcome:?}");
    }
}

#[tokio::test]
async fn retry_after_is_read_as_seconds_or_a_date() {
    let wait = async |value: &str| match outcome(response(429, &[("retry-after", value)], "")).await {
        Outcome::Retry { after, .. } => after.map(|after| after.as_secs()),
        other => panic!("{other:?}"),
    };
    assert_eq!(wait("7").await, Some(7));
    assert_eq!(wait("18446744073709551615").await, Some(3600));
    assert_eq!(wait("soon").await, None);
    assert_eq!(wait("Sun, 06 Nov 1994 08:49:37 GMT").await, Some(0));
    let later = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(600));
    assert!(matches!(wait(&later).await, Some(500..=600)));
}

#[tokio::test]
async fn an_oversized_reply_is_not_read() {
    let body = partial_success(3, &"x".repeat(reply::MAX_BODY)).encode_to_vec();
    assert_eq!(outcome(response(200, &[], body)).await, ACCEPTED);
}

#[tokio::test]
async fn a_collector_that_is_absent_or_silent_has_not_answered() {
    let absent = TcpSocket::new_v4().unwrap();
    absent.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for address in [absent.local_addr().unwrap(), silent.local_addr().unwrap()] {
        for protocol in ["http/protobuf", "grpc"] {
            let endpoint =
                endpoint(&format!("http://{address}"), &[("TIMEOUT", "50"), ("PROTOCOL", protocol)]);
            let outcome = endpoint.send("spans".into()).await;
            assert!(matches!(outcome, Outcome::Retry { answered: false, .. }), "{outcome:?}");
        }
    }
}

#[tokio::test]
async fn the_connection_is_kept_alive() {
    let collector = Collector::answering(200);
    let endpoint = endpoint(&collector.url, &[]);
    let peer = async || {
        assert_eq!(endpoint.send("spans".into()).await, ACCEPTED);
        *collector.request().extensions().get::<SocketAddr>().unwrap()
    };
    assert_eq!(peer().await, peer().await);
}

#[tokio::test]
async fn a_kept_connection_that_closes_under_a_request_costs_no_failure() {
    async fn read_request(stream: &mut TcpStream) {
        let mut request = Vec::new();
        while !request.ends_with(b"spans") {
            assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
        }
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = endpoint(&format!("http://{}", listener.local_addr().unwrap()), &[]);
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            read_request(&mut stream).await;
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.unwrap();
            read_request(&mut stream).await;
        }
    });
    for _ in 0..3 {
        assert_eq!(endpoint.send("spans".into()).await, ACCEPTED);
    }
}

fn blocking(collector: &Collector) -> BlockingSender {
    BlockingSender::new(endpoint(&collector.url, &[]), Duration::from_secs(30)).unwrap()
}

#[test]
fn the_blocking_sender_retries_a_busy_collector_twice_and_a_refusal_never() {
    for (status, attempts) in [(503, 3), (404, 1)] {
        let collector = Collector::start(None, move || response(status, &[("retry-after", "0")], ""));
        blocking(&collector).send(&ExportTraceServiceRequest::default());
        assert_eq!(collector.count(), attempts);
    }
}

#[test]
fn the_blocking_sender_does_not_start_a_wait_that_outlasts_its_timeout() {
    let collector = Collector::start(None, || response(429, &[("retry-after", "60")], ""));
    let start = Instant::now();
    blocking(&collector).send(&ExportTraceServiceRequest::default());
    assert_eq!(collector.count(), 1);
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn the_blocking_sender_warns_once_for_a_run_of_failures() {
    let sender = blocking(&Collector::answering(404));
    let refused = || Outcome::Refused { why: "404".into() };
    let warned = [refused(), refused(), ACCEPTED, refused()].map(|outcome| sender.warning(outcome).is_some());
    assert_eq!(warned, [true, false, false, true]);
}
