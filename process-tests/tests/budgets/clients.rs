//! A client alone cannot make a healthy worker retire.

use std::{convert::Infallible, thread, time::Duration};

use axum::{Router, body::Bytes, routing::post};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use lastwords::{Settings, TimeoutLayer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::Layer;

use crate::{fixture, paused::*, stamp, support::*};

const UNHARMED: &str = "serving with 0 timeouts";
const GRPC: (&str, &str) = ("content-type", "application/grpc");

/// Has `misbehave` try a server that retires on its first timeout, under `run` and with the layer alone.
fn survives(settings: &[(&str, &str)], misbehave: impl Fn(&Server) + Sync) {
    let attempt = |host| {
        let launch = fixture(host).set("term_on_timeout", 1);
        let server = settings.iter().fold(launch, |it, (name, value)| it.set(name, value)).start();
        let worker = server.worker();
        misbehave(&server);
        assert_eq!((server.get("/health").body.as_str(), server.worker()), (UNHARMED, worker), "{host}");
    };
    thread::scope(|scope| ["run", "axum"].map(|host| scope.spawn(move || attempt(host))).map(drop));
}

/// Returns once the handler is waiting for the body.
fn begin_upload(server: &Server, path: &str, length: &str) -> Client {
    let mut client = server.connect();
    client.send("POST", path, &[("content-length", length), ("expect", "100-continue")]).unwrap();
    assert_eq!(client.read_head().unwrap().status, 100);
    client
}

#[test]
fn stalled_upload_gets_408() {
    survives(&[("service_timeout", "0.5")], |server| {
        let mut client = begin_upload(server, "/upload", "10");
        client.write("half").unwrap();
        assert_eq!(client.read().unwrap().status, 408);
    });
}

#[test]
fn upload_that_ends_just_before_the_deadline_does_not_count() {
    survives(&[("service_timeout", "1")], |server| {
        let mut client = begin_upload(server, "/upload", "4");
        thread::sleep(Duration::from_millis(700));
        let _late = client.write("body");
        assert!(server.logged("timeout: POST /upload").contains("counted=false"));
    });
}

#[test]
fn short_grpc_timeout_does_not_count() {
    survives(&[], |server| {
        for timeout in ["0n", "1n", "50m"] {
            let mut client = server.connect();
            client.send("POST", "/hang", &[GRPC, ("grpc-timeout", timeout)]).unwrap();
            assert_eq!(client.read().unwrap().header("grpc-status"), Some("4"));
        }
    });
}

#[test]
fn forged_stamp_does_not_count() {
    survives(&[("wait_timeout", "60")], |server| {
        for ago in [59_700, 61_000] {
            let mut client = server.connect();
            client.send("GET", "/hang", &[("x-request-start", &stamp(Duration::from_millis(ago)))]).unwrap();
            assert_eq!(client.read().unwrap().status, 503);
        }
    });
}

#[test]
fn disconnect_does_not_count() {
    survives(&[("service_timeout", "2")], |server| {
        let mut client = server.connect();
        client.send("GET", "/hang", &[]).unwrap();
        server.logged("hanging");
        drop(client);
        // This one's deadline is the later.
        assert_eq!(begin_upload(server, "/upload", "1").read().unwrap().status, 408);
    });
}

#[test]
fn headers_do_not_bring_stuck_timeout_forward() {
    survives(&[("stuck_timeout", "1"), ("wait_timeout", "60"), ("threads", "3")], |server| {
        let mut client = server.connect();
        let nearly_expired = stamp(Duration::from_secs(50));
        let headers = [GRPC, ("grpc-timeout", "500m"), ("x-request-start", &nearly_expired)];
        client.send("POST", "/block/2500", &headers).unwrap();
        server.logged("unblocked");
        assert!(server.logged("timeout: POST /block").contains("counted=false"));
    });
}

#[test]
fn slow_upload_does_not_bring_stuck_timeout_forward() {
    survives(&[("service_timeout", "3"), ("stuck_timeout", "1")], |server| {
        let mut client = begin_upload(server, "/block/2500", "4");
        thread::sleep(Duration::from_secs(2));
        client.write("body").unwrap();
        server.logged("unblocked");
    });
}

#[tokio::test(start_paused = true)]
async fn hang_counts_unless_the_handler_waited_for_the_body() {
    let worker = worker(Settings::new());
    let app = Router::new()
        .route("/unread", hanging())
        .route("/read", post(async |_: Bytes| tokio::time::sleep(seconds(9000)).await))
        .layer(TimeoutLayer::for_worker(&worker));

    for (path, upload_time, status, count) in [
        ("/read", None, 408, 0),
        ("/read", Some(seconds(14)), 408, 0),
        ("/read", Some(seconds(2)), 503, 0),
        ("/read", Some(seconds(1) / 10), 503, 1),
        ("/unread", None, 503, 2),
    ] {
        let answer = timed(app.clone(), upload(path, upload_time)).await;
        assert_eq!((answer, worker.timeouts()), ((status, 15), count), "{path} {upload_time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn kept_body_does_not_count_whatever_budget_its_route_has() {
    let worker = worker(Settings::new());
    let read = || post(async |_: Bytes| ());
    let app = Router::new()
        .route("/longer", read().layer(TimeoutLayer::new(seconds(600))))
        .route("/shorter", read().layer(TimeoutLayer::new(seconds(1))))
        .layer(TimeoutLayer::for_worker(&worker).keep_body());

    assert_eq!(timed(app.clone(), upload("/longer", None)).await, (503, 600));
    assert_eq!(timed(app, upload("/shorter", None)).await, (503, 1));
    assert_eq!(worker.timeouts(), 0);
}

#[tokio::test(start_paused = true)]
async fn service_fixed_to_incoming_counts_only_requests_without_a_body() {
    let worker = worker(Settings::new());
    let service =
        TimeoutLayer::for_worker(&worker).keep_body().layer(service_fn(async |_: Request<Incoming>| {
            tokio::time::sleep(seconds(9000)).await;
            Ok::<_, Infallible>(Response::new(String::new()))
        }));

    for (length, count) in [(5, 0), (0, 1)] {
        let (mut client, server) = tokio::io::duplex(4096);
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(server), service.clone()));
        client
            .write_all(format!("POST / HTTP/1.1\r\ncontent-length: {length}\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let mut status = [0; 12];
        client.read_exact(&mut status).await.unwrap();
        assert_eq!((&status, worker.timeouts()), (b"HTTP/1.1 503", count));
    }
}
