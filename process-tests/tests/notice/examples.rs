//! Each example's client sees the notice, and finds another worker when it comes back.

use std::net::TcpStream;

use tokio_tungstenite::tungstenite::{self, Message, WebSocket};
use tonic::{Code, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{patient, subscribe, support::*};

fn worker_in(text: &str) -> u32 {
    text.split_whitespace().last().unwrap().parse().unwrap()
}

fn gone(worker: u32) {
    eventually("the worker to go", || (!alive(worker)).then_some(()));
}

#[test]
fn event_stream_ends_with_shutdown_and_retry() {
    let server = patient("events").spawn();
    let mut client = subscribe(&server, "/events");
    let old = worker_in(&client.read_chunk().unwrap());
    server.signal(Signal::HUP);

    let events = std::iter::from_fn(|| Some(client.read_chunk().unwrap()).filter(|event| !event.is_empty()));
    assert_eq!(events.last().unwrap(), "event: shutdown\nretry: 250\ndata: signal\n\n");
    assert_ne!(worker_in(&subscribe(&server, "/events").read_chunk().unwrap()), old);
    gone(old);
}

fn open_socket(server: &Server) -> (WebSocket<TcpStream>, u32) {
    let url = format!("ws://{}/socket", server.address());
    let (mut socket, _) = tungstenite::client(url, server.connect().stream.into_inner()).unwrap();
    let worker = worker_in(socket.read().unwrap().to_text().unwrap());
    (socket, worker)
}

#[test]
fn websocket_outlives_the_timeouts_and_is_closed_with_1012() {
    let launch = patient("websocket").set("service_timeout", 0.5).set("idle_timeout", 1);
    let server = launch.spawn();
    let (mut socket, old) = open_socket(&server);
    // An idle connection that is younger than the socket has been closed.
    let mut idle = server.connect();
    idle.get("/").unwrap();
    idle.read_rest();
    socket.send("still there?".into()).unwrap();
    assert_eq!(socket.read().unwrap(), "still there?".into());

    server.signal(Signal::HUP);
    let Message::Close(Some(frame)) = socket.read().unwrap() else { panic!("expected a close frame") };
    assert_eq!((u16::from(frame.code), frame.reason.as_str()), (1012, "signal"));
    assert_ne!(open_socket(&server).1, old);
    assert!(alive(old), "the worker did not wait for the closing handshake");
    assert!(matches!(socket.read(), Err(tungstenite::Error::ConnectionClosed)));
    gone(old);
}

#[test]
fn websocket_whose_client_never_answers_is_left_at_notice_timeout() {
    let mut server = patient("websocket").set("workers", 0).set("notice_timeout", 0.3).spawn();
    let _silent = open_socket(&server);
    assert!(server.stop().success());
}

#[tokio::test]
async fn tonic_stream_ends_as_unavailable() {
    let server = patient("grpc").spawn();
    let channel = Channel::from_shared(format!("http://{}", server.address())).unwrap().connect_lazy();
    let mut client = HealthClient::new(channel);
    let mut changes = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    changes.message().await.unwrap().unwrap();
    server.signal(Signal::HUP);

    let status = tokio::time::timeout(PATIENCE, changes.message()).await.unwrap().unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "signal"));
}
