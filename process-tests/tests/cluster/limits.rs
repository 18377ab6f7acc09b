use std::io::Read;

use crate::{rig::*, support::*};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const UPGRADE: [(&str, &str); 4] = [
    ("connection", "upgrade"),
    ("upgrade", "websocket"),
    ("sec-websocket-version", "13"),
    ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
];

/// Connections that never get as far as a request.
fn dawdlers(server: &Server) -> [Client; 4] {
    [b"".as_slice(), b"GET /hello HTTP/1.1\r\nhost:", &HTTP2_PREFACE[..10], HTTP2_PREFACE].map(|bytes| {
        let mut client = server.connect();
        client.write(bytes).unwrap();
        client
    })
}

#[test]
fn header_timeout_closes_connections_that_send_no_whole_head_and_spares_the_rest() {
    let server = fixture().set("header_timeout", 1).set("term_on_timeout", 1).start();
    let mut kept_alive = server.connect();
    let worker = kept_alive.get("/pid").unwrap().body;

    dawdlers(&server).iter_mut().for_each(|client| assert!(!client.read_rest().contains("200")));
    assert_eq!(kept_alive.get("/pid").unwrap().body, worker);
    assert_eq!(server.status()["workers"][0]["timeouts"], 0);
}

#[test]
fn head_that_has_not_ended_after_64_kib_is_refused() {
    let (server, start) = (fixture().start(), "GET /hello HTTP/1.1\r\nhost: test\r\npadding: ");
    for (end, status) in [("\r\n\r\n", 200), ("zzzz", 431)] {
        let mut client = server.connect();
        client.write([start, &"z".repeat((64 << 10) - start.len() - end.len()), end].concat()).unwrap();
        assert_eq!(client.read().unwrap().status, status);
    }
}

#[test]
fn worker_out_of_descriptors_keeps_its_connections_and_accepts_again_later() {
    let server = through_shell(r#"ulimit -n 64; exec "$0""#).start();
    let mut kept_alive = server.connect();
    let worker = kept_alive.get("/pid").unwrap().body;
    let crowd: Vec<_> = (0..80).map(|_| server.connect()).collect();
    let mut last = server.connect();
    last.send("GET", "/pid", &[]).unwrap();

    server.logged("cannot accept connections, and keeps trying");
    assert_eq!(kept_alive.get("/pid").unwrap().body, worker);
    drop(crowd);
    assert_eq!(last.read().unwrap().body, worker);
}

#[test]
fn connections_with_no_request_do_not_hold_a_drain() {
    let launch = fixture().set("drain_timeout", 600).set("header_timeout", 600).set("stop_timeout", 900);
    let mut server = launch.start();
    let (_dawdlers, mut idle) = (dawdlers(&server), server.connect());
    idle.get("/hello").unwrap();

    assert!(server.stop().success());
    assert_eq!(server.times_logged("cuts its drain"), 0);
}

#[test]
fn no_client_holds_a_drain_past_drain_timeout() {
    let server = fixture().set("drain_timeout", 1).set("service_timeout", 600).start();
    let old = server.worker();
    let [mut uploading, mut not_reading, mut upgraded] = [(); 3].map(|()| server.connect());
    uploading.send("POST", "/upload", &[("content-length", "10")]).unwrap();
    not_reading.send("GET", "/large", &[]).unwrap();
    assert_eq!(not_reading.read_head().unwrap().status, 200);
    upgraded.send("GET", "/echo", &UPGRADE).unwrap();
    assert_eq!(upgraded.read_head().unwrap().status, 101);
    // A text frame, masked with zeros.
    upgraded.write(b"\x81\x82\0\0\0\0hi").unwrap();
    let mut echo = [0; 4];
    upgraded.stream.read_exact(&mut echo).unwrap();
    assert_eq!(&echo, b"\x81\x02hi");
    until("the upload", || server.status()["workers"][0]["in_flight"] == 1);
    server.signal(Signal::HUP);

    server.logged(&format!("(pid {old}) is gone (exit status 0)"));
    server.logged("cuts its drain, with 1 requests unanswered");
    assert_eq!(uploading.read().unwrap().status, 503);
}

#[test]
fn large_response_that_is_read_late_arrives_whole_through_a_replacement() {
    let server = fixture().start();
    let (old, mut client) = (server.worker(), server.connect());
    client.send("GET", "/large", &[]).unwrap();
    client.read_head().unwrap();
    server.signal(Signal::HUP);
    until("the drain", || server.members().contains(&(0, old, "draining".to_owned())));

    assert_eq!(client.read_rest().len(), 32 << 20);
}
