//! What the client gets.

use axum::{Router, body::Bytes, http::Response, routing};
use http::StatusCode;
use lastwords::{Cause, Settings, TimeoutLayer};
use tower::ServiceExt;

use crate::{fixture, paused::*};

fn custom(body: &'static str) -> Response<&'static str> {
    Response::builder()
        .status(504)
        .header("retry-after", "1")
        .header("content-length", "99")
        .body(body)
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn extension_tells_our_503_from_the_applications() {
    let worker = worker(Settings::new());
    let app = Router::new()
        .route("/hang", hanging())
        .route("/own", routing::get(StatusCode::SERVICE_UNAVAILABLE))
        .layer(TimeoutLayer::for_worker(&worker));

    for (path, cause) in [("/own", None), ("/hang", Some(&Cause::Timeout))] {
        let response = app.clone().oneshot(request(path, &[])).await.unwrap();
        assert_eq!((response.status().as_u16(), response.extensions().get()), (503, cause));
    }
    assert_eq!(worker.timeouts(), 1);
}

#[tokio::test(start_paused = true)]
async fn innermost_custom_response_replaces_the_503() {
    let app = Router::new()
        .route("/", hanging())
        .route("/api", hanging().layer(TimeoutLayer::new(seconds(1)).timeout_response(custom("{}"))))
        .layer(TimeoutLayer::for_worker(&worker(Settings::new())).timeout_response(custom("later")));

    for (path, body) in [("/", "later"), ("/api", "{}"), ("/", "later")] {
        let response = app.clone().oneshot(request(path, &[])).await.unwrap();
        assert_eq!((response.status().as_u16(), response.extensions().get()), (504, Some(&Cause::Timeout)));
        assert_eq!(response.headers()["content-length"], body.len().to_string());
        assert_eq!(text(response).await, body);
    }
}

#[tokio::test(start_paused = true)]
async fn upload_and_grpc_timeouts_take_only_the_custom_headers() {
    let app = Router::new()
        .route("/", hanging())
        .route("/upload", routing::post(async |_: Bytes| ()))
        .layer(TimeoutLayer::for_worker(&worker(Settings::new())).timeout_response(custom("later")));

    let stalled = app.clone().oneshot(upload("/upload", None)).await.unwrap();
    assert_eq!(stalled.status(), 408);
    assert_eq!(stalled.headers()["retry-after"], "1");

    let call = app.oneshot(request("/", &[("content-type", "application/grpc+proto")])).await.unwrap();
    assert_eq!(call.status(), 200);
    assert_eq!([&call.headers()["grpc-status"], &call.headers()["retry-after"]], ["4", "1"]);
    assert_eq!(text(call).await, "");
}

#[test]
fn custom_response_is_sent_while_the_thread_is_blocked() {
    let launch = fixture("run").env("CUSTOM", 1).set("threads", 1);
    let server = launch.set("service_timeout", 0.5).set("stuck_timeout", "off").start();
    let reply = server.get("/block/600000");

    assert_eq!((reply.status, reply.body.as_str()), (504, "try later"));
    assert_eq!(reply.header("access-control-allow-origin"), Some("*"));
    assert!(server.logged("timeout: GET /block").contains("blocking its thread"));
}

#[test]
fn servers_rule_exempts_a_request() {
    let server = fixture("run").env("CUSTOM", 1).set("service_timeout", 0.3).start();
    let mut patient = server.connect();
    patient.send("GET", "/nap/600", &[("x-patient", "yes")]).unwrap();

    assert_eq!(server.get("/hang").status, 504);
    assert_eq!(patient.read().unwrap().status, 200);
}

#[test]
fn long_poll_whose_client_leaves_is_no_news() {
    let mut server = fixture("run").set("service_timeout", 1.2).set("slow_after", 0.2).start();
    let mut poll = server.connect();
    poll.send("GET", "/poll", &[]).unwrap();
    server.logged("hanging");
    // By its timeout, the poll is old enough that leaving any other request would make a note.
    assert_eq!(server.get("/hang").status, 503);
    drop(poll);
    server.stop();

    assert!(server.log().contains("slow: GET /hang") && !server.log().contains(": GET /poll"));
}

#[test]
fn request_id_is_capped_and_escaped_in_the_log() {
    let server = fixture("run").set("service_timeout", 0.3).start();
    let mut client = server.connect();
    let id = ["a\" worker=9\t\u{202e}\u{85}".as_bytes(), b"\xff", &[b'x'; 5000]].concat();
    client
        .write([b"GET /hang HTTP/1.1\r\nhost: test\r\nx-request-id: ", &id[..], b"\r\n\r\n"].concat())
        .unwrap();

    let logged = server.logged("request_id=");
    assert!(logged.starts_with(r#""a\" worker=9\t\u{202e}\u{85}"#), "{logged}");
    assert!(logged.contains("xxx") && logged.len() < 150, "{logged}");
}
