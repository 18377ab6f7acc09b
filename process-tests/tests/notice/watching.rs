//! The watch endpoint on the wire.

use bytes::Bytes;
use h2::{RecvStream, client::SendRequest};
use http::Request;
use lastwords::WATCH_PATH;
use tokio::{net::TcpStream, task::JoinHandle, time::timeout};

use crate::{fixture, support::*};

struct Http2 {
    sender: SendRequest<Bytes>,
    connection: JoinHandle<Result<(), h2::Error>>,
}

impl Http2 {
    async fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.address()).await.unwrap();
        let (sender, connection) = h2::client::handshake(stream).await.unwrap();
        Self { sender, connection: tokio::spawn(connection) }
    }

    async fn get(&mut self, path: &str) -> RecvStream {
        let request = Request::get(format!("http://test{path}")).body(()).unwrap();
        let (response, _) = self.sender.send_request(request, true).unwrap();
        timeout(PATIENCE, response).await.unwrap().unwrap().into_body()
    }

    /// Has read the greeting.
    async fn watch(&mut self) -> RecvStream {
        let mut events = self.get(WATCH_PATH).await;
        assert!(next(&mut events).await.starts_with("event: watching\n"));
        events
    }

    async fn closed(&mut self) {
        let _ended = timeout(PATIENCE, &mut self.connection).await.expect("the connection stayed open");
    }
}

async fn next(body: &mut RecvStream) -> String {
    String::from_utf8(timeout(PATIENCE, body.data()).await.unwrap().unwrap().unwrap().into()).unwrap()
}

#[test]
fn watch_is_plain_server_sent_events() {
    for host in ["run", "axum"] {
        let mut server = fixture().env("HOST", host).start();
        let mut client = server.connect();
        client.send("GET", WATCH_PATH, &[]).unwrap();
        assert_eq!(client.read_head().unwrap().header("content-type"), Some("text/event-stream"));
        assert_eq!(client.read_chunk().unwrap(), "event: watching\nretry: 250\ndata: {}\n\n");

        server.signal(Signal::TERM);
        let event = client.read_chunk().unwrap();
        let data = event.strip_prefix("event: shutdown\nretry: 250\ndata: ").unwrap();
        let data: serde_json::Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["reason"], "signal");
        assert!((500_000..=600_000).contains(&data["timeout_ms"].as_u64().unwrap()));
        assert_eq!(client.read_chunk().unwrap(), "");
        assert!(server.exit().success());
    }
}

#[test]
fn watch_endpoint_is_opt_in() {
    assert_eq!(Launch::example("events").spawn().get(WATCH_PATH).status, 404);
}

#[tokio::test]
async fn watching_connection_is_served_after_the_notice_until_it_closes() {
    let server = fixture().start();
    let old = server.worker();
    let (mut watching, mut other) = (Http2::connect(&server).await, Http2::connect(&server).await);
    let mut events = watching.watch().await;
    assert_eq!(next(&mut other.get("/pid").await).await, old.to_string());

    server.signal(Signal::HUP);
    assert!(next(&mut events).await.starts_with("event: shutdown\n"));
    other.closed().await;
    assert_eq!(next(&mut watching.get("/pid").await).await, old.to_string());
    assert!(next(&mut watching.get(WATCH_PATH).await).await.starts_with("event: shutdown\n"));

    watching.connection.abort();
    watching.closed().await;
    assert_ne!(server.replaced(old), old);
}

#[tokio::test]
async fn watching_connection_that_stays_is_closed_when_the_time_is_up() {
    let mut server = fixture().set("notice_timeout", 0.3).start();
    let mut watching = Http2::connect(&server).await;
    let _events = watching.watch().await;
    server.signal(Signal::TERM);

    watching.closed().await;
    assert!(watching.sender.ready().await.is_err());
    assert!(server.exit().success() && !server.log().contains("cuts its drain"));
}

#[tokio::test]
async fn stream_that_is_not_read_does_not_hold_an_http2_connection() {
    let mut server = fixture().set("notice_timeout", 0.3).start();
    let mut client = Http2::connect(&server).await;
    let _unread = client.get("/flood").await;
    server.signal(Signal::TERM);

    client.closed().await;
    assert!(server.exit().success() && !server.log().contains("cuts its drain"));
}
