//! The answer to a request whose handler holds its thread. Each comes while the gate is still shut.

use bytes::Bytes;
use h2::client::SendRequest;
use http::Request;

use crate::*;

const TIMED_OUT: &str = "the request timed out\n";

#[test]
fn http1_is_answered_with_every_thread_blocked() {
    for (options, threads) in [("", 3), ("current_thread", 1)] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let server = fixture(options, &collector).set("threads", threads).start();
        let blocked: Vec<_> =
            (0..threads).map(|_| (send(&server, &gate.path("block")), gate.hold())).collect();

        let mut holds = Vec::new();
        for ((mut client, trace_id), held) in blocked {
            let reply = client.read().unwrap();
            assert_eq!((reply.status, reply.body.as_str()), (503, TIMED_OUT));
            assert_eq!((reply.header("connection"), client.read_rest().as_str()), (Some("close"), ""));
            assert_noted(&collector.server_span(&trace_id), "timeout", "block");
            holds.push(held);
        }
    }
}

#[test]
fn awaiting_request_is_answered_without_a_last_stack_when_no_thread_is_free() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("current_thread", &collector).set("service_timeout", 2).start();
    let ((mut client, trace_id), _waiting) = (send(&server, &gate.path("wait")), gate.hold());
    let _blocking = (send(&server, &gate.path("block")), gate.hold());

    assert_eq!(client.read().unwrap().body, TIMED_OUT);
    let span = collector.server_span(&trace_id);
    assert!(stack(&span).contains("stack: no thread was free to poll the handler"), "{span:?}");
    assert_eq!(span.get("lastwords.blocked"), "false");
}

#[test]
fn head_is_answered_without_a_body() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("", &collector).start();
    let mut client = server.connect();
    client.send("HEAD", &gate.path("block"), &[]).unwrap();

    assert_eq!(client.read_head().unwrap().status, 503);
    assert_eq!(client.read_rest(), "");
}

#[test]
fn pipelined_requests_get_whole_responses_in_order_and_none_after_the_timeout() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("", &collector).start();
    for before in ["/pid", "/large"] {
        let mut client = server.connect();
        let paths = [before, &gate.path("block"), "/pid"];
        client
            .write(paths.map(|path| format!("GET {path} HTTP/1.1\r\nhost: test\r\n\r\n")).concat())
            .unwrap();

        let first = client.read().unwrap();
        assert_eq!(first.status, 200);
        assert!(first.body.bytes().all(|byte| byte == b'x' || byte.is_ascii_digit()));
        let held = gate.hold();
        assert_eq!(client.read().unwrap().body, TIMED_OUT);
        drop(held);
        assert_eq!(client.read_rest(), "");
    }
}

#[test]
fn expect_continue_gets_one_final_response() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("", &collector).set("service_timeout", 1).start();
    for reads_body in [true, false] {
        let mut client = server.connect();
        let path = gate.path(if reads_body { "upload" } else { "block" });
        client.send("POST", &path, &[("expect", "100-continue"), ("content-length", "4")]).unwrap();
        if reads_body {
            assert_eq!(client.read_head().unwrap().status, 100);
            client.write("body").unwrap();
        }
        let held = gate.hold();
        assert_eq!(client.read().unwrap().body, TIMED_OUT);
        drop(held);
        assert_eq!(client.read_rest(), "");
    }
}

async fn http2(server: &Server) -> SendRequest<Bytes> {
    let stream = tokio::net::TcpStream::connect(server.address()).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

async fn ask(sender: &SendRequest<Bytes>, path: &str, upload: usize) -> Result<u16, h2::Error> {
    let request = Request::builder().method(if upload > 0 { "POST" } else { "GET" });
    let request = request.uri(format!("http://test{path}")).body(()).unwrap();
    let (response, mut body) = sender.clone().ready().await?.send_request(request, upload == 0)?;
    if upload > 0 {
        body.send_data(vec![0; upload].into(), true)?;
    }
    Ok(tokio::time::timeout(PATIENCE, response).await.expect("no answer")?.status().as_u16())
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

#[test]
fn http2_is_answered_and_stays_usable_while_one_thread_is_free() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("", &collector).set("service_timeout", 1.5).start();
    block_on(async {
        let sender = http2(&server).await;
        for (route, upload) in [("block", 0), ("upload", 10), ("upload", 2 << 20)] {
            assert_eq!(ask(&sender, &gate.path(route), upload).await.unwrap(), 503);
            let _held = gate.hold();
            assert_eq!(ask(&sender, "/pid", 0).await.unwrap(), 200);
        }
    });
}

#[test]
fn http2_is_closed_when_no_thread_is_free() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("current_thread", &collector).start();
    let asked = block_on(async { ask(&http2(&server).await, &gate.path("block"), 0).await });

    assert!(asked.unwrap_err().is_io());
    assert_noted(&collector.find("the note", |span| span.is_error && span.is_server), "timeout", "block");
}

#[test]
fn layer_alone_notes_and_counts_at_the_deadline_and_answers_when_the_thread_returns() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("layer_alone", &collector).start();
    let (mut client, trace_id) = send(&server, &gate.path("block"));
    let held = gate.hold();

    assert_noted(&collector.server_span(&trace_id), "timeout", "block");
    assert_eq!(server.get("/timeouts").body, "1");
    drop(held);
    let reply = client.read().unwrap();
    assert_eq!((reply.status, reply.body.as_str()), (503, TIMED_OUT));
    assert_eq!(client.get("/timeouts").unwrap().body, "1");
}

/// tokio#4730: the thread that blocks is often the one that was driving the sockets.
#[test]
fn blocked_thread_of_a_quiet_server_stalls_no_other_client() {
    for options in ["", "layer_alone"] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let server = fixture(options, &collector).set("service_timeout", 600).start();
        let (mut blocked, mut other) = (server.connect(), server.connect());
        for _ in 0..20 {
            blocked.send("GET", &gate.path("block"), &[]).unwrap();
            let held = gate.hold();
            assert_eq!(other.get("/pid").unwrap().status, 200);
            drop(held);
            assert_eq!(blocked.read().unwrap().status, 200);
        }
    }
}
