use std::{io::Read, net::SocketAddr, time::SystemTime};

use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
};

use super::*;

async fn outcome(answer: ::http::Response<Bytes>) -> Outcome {
    let collector = Collector::start(None, move || answer.clone());
    endpoint(&collector.url, &[]).send(Payload::Spans(&SPANS)).await
}

#[tokio::test]
async fn a_request_has_its_path_decoded_headers_and_compression() {
    let collector = Collector::answering(200);
    let options = [("HEADERS", "authorization=Basic%20a+b==, X-Team = 1"), ("COMPRESSION", "GZIP")];
    assert_eq!(endpoint(&collector.url, &options).send(Payload::Spans(&SPANS)).await, ACCEPTED);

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
    for status in [301, 400, 401, 404, 500] {
        let outcome = outcome(response(status, &[], "no")).await;
        assert!(
            matches!(&outcome, Outcome::Refused { why } if why.contains(&status.to_string())),
            "{outcome:?}"
        );
    }
    assert!(matches!(outcome(response(413, &[], "")).await, Outcome::TooLarge { .. }));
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
    let body = partial_success(3, &"x".repeat(4 << 20)).encode_to_vec();
    assert!(matches!(outcome(response(200, &[], body)).await, Outcome::Refused { .. }));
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
            let outcome = endpoint.send(Payload::Spans(&SPANS)).await;
            assert!(matches!(outcome, Outcome::Retry { answered: false, .. }), "{outcome:?}");
        }
    }
}

#[tokio::test]
async fn a_connection_is_used_again_unless_it_has_been_idle_or_a_flush_has_begun() {
    let collector = Collector::answering(200);
    let endpoint = endpoint(&collector.url, &[]);
    let peer_after = async |idle: Duration| {
        if let Some((_, since)) = &mut *endpoint.idle.lock() {
            // Set in the future for no idle time, so that a slow machine cannot age it.
            *since = Instant::now() + Duration::from_secs(60) - idle;
        }
        assert_eq!(endpoint.send(Payload::Spans(&SPANS)).await, ACCEPTED);
        *collector.request().extensions().get::<SocketAddr>().unwrap()
    };
    let first = peer_after(Duration::ZERO).await;
    assert_eq!(peer_after(Duration::ZERO).await, first);
    let second = peer_after(Duration::from_secs(60) + MAX_IDLE).await;
    assert_ne!(second, first);
    endpoint.begin_flush(Instant::now());
    assert_ne!(peer_after(Duration::ZERO).await, second);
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
        assert_eq!(endpoint.send(Payload::Spans(&SPANS)).await, ACCEPTED);
    }
}

#[tokio::test]
async fn a_key_that_the_collector_repeats_is_not_kept() {
    let echo = "Bearer hunter2hunter2 is no good, nor is sesame42";
    for answer in [
        response(401, &[], echo),
        response(400, &[], echo),
        response(200, &[], partial_success(1, echo).encode_to_vec()),
    ] {
        let collector = Collector::start(None, move || answer.clone());
        let endpoint = endpoint(
            &format!("{}?key=sesame42", collector.url),
            &[("HEADERS", "authorization=Bearer%20hunter2hunter2")],
        );
        let outcome = format!("{:?}", endpoint.send(Payload::Spans(&SPANS)).await);
        assert!(!outcome.contains("hunter2") && !outcome.contains("sesame"), "{outcome}");
    }
}

#[tokio::test]
async fn a_307_is_followed_with_the_body_and_the_key_stays_with_its_host() {
    for (host, has_key) in [("127.0.0.1", true), ("localhost", false)] {
        let target = Collector::answering(200);
        let location = format!("{}/moved", target.url.replace("127.0.0.1", host));
        let first = Collector::start(None, move || response(307, &[("location", &location)], ""));
        assert_eq!(
            endpoint(&first.url, &[("HEADERS", "x-key=1")]).send(Payload::Spans(&SPANS)).await,
            ACCEPTED
        );
        let request = target.request();
        assert_eq!((request.uri().path(), request.body()), ("/moved", &SPANS));
        assert_eq!(request.headers().contains_key("x-key"), has_key);
    }
    let endless = outcome(response(308, &[("location", "/again")], "")).await;
    assert!(matches!(&endless, Outcome::Refused { why } if why.contains("redirects")), "{endless:?}");
}

#[cfg(any(feature = "otlp-json", feature = "otlp-zstd"))]
fn one_span() -> Bytes {
    use crate::{
        note::{Cause, Note},
        otel::{codec, noted},
    };

    let span = noted::server_span(&Note::new(Cause::Stuck, None, Duration::ZERO), None);
    let encoded = codec::EncodedSpan::of(&span, &codec::Limits::NONE);
    codec::encode_request(
        &codec::encode_resource(&Resource::builder().build()),
        [(encoded.record().scope, encoded.record().span)].into_iter(),
    )
}

#[tokio::test]
#[cfg(feature = "otlp-json")]
async fn spans_go_out_as_json_and_rejections_are_read_from_it() {
    let answer = r#"{"partialSuccess": {"rejectedSpans": "1", "errorMessage": "too old"}}"#;
    let collector = Collector::start(None, move || response(200, &[], answer));
    let outcome =
        endpoint(&collector.url, &[("PROTOCOL", "http/json")]).send(Payload::Spans(&one_span())).await;
    assert_eq!(outcome, Outcome::Accepted { rejected: 1, message: "too old".into() });
    let sent: serde_json::Value = serde_json::from_slice(collector.request().body()).unwrap();
    assert_eq!(sent["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"], "worker stuck");
}

#[tokio::test]
#[cfg(feature = "otlp-zstd")]
async fn spans_go_out_in_a_zstd_frame() {
    let collector = Collector::answering(200);
    assert_eq!(
        endpoint(&collector.url, &[("COMPRESSION", "zstd")]).send(Payload::Spans(&one_span())).await,
        ACCEPTED
    );
    let request = collector.request();
    assert_eq!(request.headers()["content-encoding"], "zstd");
    assert!(request.body().starts_with(&[0x28, 0xb5, 0x2f, 0xfd]));
}
