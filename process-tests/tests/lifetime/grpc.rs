//! gRPC as bytes on `h2`, so that the client shares no code with tonic.

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};

use crate::{assert_note, site::*};

const SERVICE: &str = "grpc.health.v1.Health";

/// Sends a `HealthCheckRequest` whose one field is `how`.
fn call(sender: &mut SendRequest<Bytes>, method: &str, how: &str, timeout: &str) -> (ResponseFuture, String) {
    let (request, trace) = traced("POST", &format!("/{SERVICE}/{method}"));
    let request = request
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("grpc-timeout", timeout);
    let (response, mut body) = sender.send_request(request.body(()).unwrap(), false).unwrap();
    let length = how.len() as u8;
    // An unknown method may have been answered already.
    let _ = body.send_data([&[0, 0, 0, 0, length + 2, 0x0a, length], how.as_bytes()].concat().into(), true);
    (response, trace)
}

async fn status(response: ResponseFuture) -> String {
    let (head, mut body) = patiently(response).await.unwrap().into_parts();
    while let Some(data) = patiently(body.data()).await {
        data.unwrap();
    }
    body.trailers().await.unwrap().unwrap_or(head.headers)["grpc-status"].to_str().unwrap().to_owned()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn status_in_the_trailers_is_the_spans_and_the_call_is_measured_as_rpc() {
    for host in ["run", "axum"] {
        let mut site = Site::start(host, |it| it.set("stall_timeout", 0.5));
        let (mut sender, _connection) = site.h2().await;
        for (method, how, code, expected) in [
            ("Check", "", "0", ["OK", ""]),
            ("Watch", "", "0", ["OK", ""]),
            ("Watch", "fail", "15", ["DATA_LOSS", "DATA_LOSS"]),
            ("Watch", "panic", "13", ["INTERNAL", "panic"]),
            ("Watch", "hang", "4", ["DEADLINE_EXCEEDED", "stalled"]),
        ] {
            let (response, trace) = call(&mut sender, method, how, "1H");
            assert_eq!(status(response).await, code, "{host} {method} {how}");
            let span = site.collector.server_span(&trace);
            assert_eq!(span.name, format!("{SERVICE}/{method}"));
            assert_eq!(["rpc.response.status_code", "error.type"].map(|key| span.get(key)), expected);
        }
        site.server.stop();
        let names: Vec<_> =
            site.collector.received.change(|it| it.metrics.iter().map(|it| it.name.clone()).collect());
        assert!(names.contains(&"rpc.server.call.duration".to_owned()), "{names:?}");
        assert!(!names.contains(&"http.server.request.duration".to_owned()), "{names:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn call_that_its_client_resets_at_the_deadline_has_a_note() {
    let site = Site::start("run", |it| it);
    let (mut sender, _connection) = site.h2().await;
    status(call(&mut sender, "Check", "", "1H").0).await;
    for (method, marker) in [("Check", "CALL_HANG"), ("Watch", "STREAM_HANG")] {
        let (response, trace) = call(&mut sender, method, "hang", "1S");
        tokio::time::sleep(std::time::Duration::from_millis(995)).await;
        drop(response);
        assert_note(&site.collector.server_span(&trace), "timeout", marker);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn made_up_methods_share_one_name() {
    let site = Site::start("run", |it| it);
    let (mut sender, _connection) = site.h2().await;
    let mut traces = Vec::new();
    for number in 0..200 {
        let (response, trace) = call(&mut sender, &format!("M{number}"), "", "1H");
        assert_eq!(patiently(response).await.unwrap().headers()["grpc-status"], "12");
        traces.push(trace);
    }
    for span in traces.iter().map(|trace| site.collector.server_span(trace)) {
        assert_eq!((span.name.as_str(), span.get("rpc.method")), ("grpc", "_OTHER"));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn tonic_knows_the_addresses_and_the_201st_stream_does_not_wait() {
    let site = Site::start("run", |it| it);
    let (mut sender, _connection) = site.h2().await;
    let mut streams = Vec::new();
    for _ in 0..300 {
        streams.push(patiently(call(&mut sender, "Watch", "hang", "1H").0).await.unwrap());
    }
    let response = patiently(call(&mut sender, "Check", "", "1H").0).await.unwrap();
    let (remote, local) = response.headers()["addresses"].to_str().unwrap().split_once(' ').unwrap();
    assert!(remote.starts_with("Some(127.0.0.1:") && remote != local, "{remote}");
    assert_eq!(local, format!("Some({})", site.server.address()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn grpc_web_call_keeps_its_timeout_and_gets_status_4() {
    let site = Site::start("run", |it| it.set("service_timeout", 600));
    for http in BOTH {
        for content_type in ["application/grpc-web", "application/grpc-web-text"] {
            let request =
                traced("POST", "/unread/hang").0.header("content-type", format!("{content_type}+proto"));
            let response =
                site.connect(http).await.send(request.header("grpc-timeout", "100m")).await.unwrap();
            assert_eq!(response.status(), 200);
            assert_eq!(
                [&response.headers()["grpc-status"], &response.headers()["content-type"]],
                ["4", content_type]
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn grpc_content_type_cannot_make_another_routes_broken_body_look_whole() {
    let site = Site::start("run", |it| it);
    for http in BOTH {
        let request = traced("POST", "/chunked/panic").0.header("content-type", "application/grpc");
        assert!(site.connect(http).await.breaks(request).await);
    }
}
