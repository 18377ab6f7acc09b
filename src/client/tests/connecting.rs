//! Making, remaking and ending the connection.

use std::{io, sync::Arc};

use futures_util::FutureExt;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncWriteExt, DuplexStream},
    sync::{Mutex, mpsc},
};

use super::*;

/// Each attempt to connect takes the next outcome that the test sends.
fn scripted() -> (mpsc::UnboundedSender<io::Result<DuplexStream>>, Builder) {
    let (outcomes, next) = mpsc::unbounded_channel();
    let next = Arc::new(Mutex::new(next));
    let builder = Connector::builder("https://app.test".parse().unwrap()).connect_with(move || {
        let next = next.clone();
        async move { next.lock().await.recv().await.unwrap_or(Err(io::ErrorKind::NotConnected.into())) }
    });
    (outcomes, builder)
}

/// A server of one stream at a time, which answers with the request's URI.
fn in_memory() -> (DuplexStream, tokio::task::AbortHandle) {
    let (client, server) = tokio::io::duplex(4096);
    let routes = axum::Router::new().fallback(async |uri: http::Uri| uri.to_string());
    let serving = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(1)
        .serve_connection(TokioIo::new(server), TowerToHyperService::new(routes));
    (client, tokio::spawn(serving).abort_handle())
}

#[tokio::test]
async fn callers_wait_in_poll_ready_through_failed_attempts_and_a_lost_connection() {
    let (outcomes, builder) = scripted();
    let mut connector = builder.reconnect_after(SOON).connect_lazy().unwrap();
    for _ in 0..2 {
        reaches(&connector, State::Connecting).await;
        assert!(ready(&mut connector).now_or_never().is_none());
        let (io, server) = in_memory();
        outcomes.send(Err(io::ErrorKind::ConnectionRefused.into())).unwrap();
        outcomes.send(Ok(io)).unwrap();
        ready(&mut connector).await.unwrap();
        let uri = fetch(&connector, get("http://elsewhere.test/a?b")).await.unwrap();
        assert_eq!(uri, "https://app.test/a?b");
        server.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_are_reconnect_after_apart() {
    let (outcomes, builder) = scripted();
    for _ in 0..3 {
        outcomes.send(Err(io::ErrorKind::ConnectionRefused.into())).unwrap();
    }
    outcomes.send(Ok(in_memory().0)).unwrap();
    let start = tokio::time::Instant::now();
    let connector = builder.reconnect_after(Duration::from_secs(5)).connect_lazy().unwrap();
    reaches(&connector, State::Active).await;
    assert_eq!(start.elapsed().as_secs(), 15);
}

#[tokio::test(start_paused = true)]
async fn a_transport_that_can_no_longer_write_is_given_up() {
    let (_, builder) = scripted();
    let ((silent, _peer), (closed, _)) = (tokio::io::duplex(64), tokio::io::duplex(64));
    let halves = std::sync::Mutex::new(Some(tokio::io::join(silent, closed)));
    let builder =
        builder.connect_with(move || std::future::ready(halves.lock().unwrap().take().ok_or("used")));
    let error = builder.connect().await.unwrap_err();
    assert!(error.to_string().contains("broken pipe"), "{error}");
}

#[tokio::test]
async fn without_reconnect_after_a_failed_attempt_is_final() {
    let (outcomes, builder) = scripted();
    outcomes.send(Err(io::Error::other("no route"))).unwrap();
    let mut connector = builder.connect_lazy().unwrap();
    let error = ready(&mut connector).await.unwrap_err();
    assert_eq!(error.to_string(), "cannot connect to https://app.test: no route");
    assert_eq!(connector.state(), State::Closed);
}

#[tokio::test]
async fn a_connection_that_nobody_accepts_is_not_used() {
    let (_listener, builder) = listen().await;
    let error = builder.connect_timeout(Duration::from_millis(20)).connect().await.unwrap_err();
    assert!(error.to_string().ends_with("no answer within 20ms"), "{error}");
}

#[tokio::test]
async fn an_http1_server_is_named_as_the_problem() {
    let (listener, builder) = listen().await;
    let (connected, _socket) = tokio::join!(builder.connect(), async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        socket
    });
    let error = connected.unwrap_err();
    assert!(error.to_string().contains("did not speak HTTP/2"), "{error}");
}

#[tokio::test]
async fn unusable_settings_are_refused_before_connecting() {
    let builder = |origin: &str| Connector::builder(origin.parse().unwrap());
    for (builder, problem) in [
        (builder("/path"), "no host"),
        (builder("https://127.0.0.1:0"), "connect_with"),
        (builder("http://127.0.0.1:0/api"), "only the scheme, host and port"),
        (builder("http://me:secret@127.0.0.1:0"), "credentials"),
        (builder("http://127.0.0.1:0").watch_path("bye"), "not a path"),
    ] {
        let message = builder.connect_lazy().unwrap_err().to_string();
        assert!(message.contains(problem) && !message.contains("secret"), "{message}");
    }
}

#[tokio::test]
async fn the_connection_closes_after_the_last_clone_and_the_last_response() {
    let server = Server::watched().await;
    let connector = server.builder().reconnect_after(SOON).connect().await.unwrap();
    let (upload, body) = channel_body();
    let streaming = within(connector.send(post("/echo", body))).await.unwrap();
    let mut states = connector.states();
    assert_eq!(states.next().await, Some(State::Active));

    drop(connector);
    within(async { while states.next().await != Some(State::Closed) {} }).await;
    assert_eq!(within(states.next()).await, None);
    upload.send("last".into()).unwrap();
    drop(upload);
    assert_eq!(text(streaming).await, "last");
    server.connections_closed(1).await;
}
