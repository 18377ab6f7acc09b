//! What the drain waits for.

use futures_util::{StreamExt, stream};
use lastwords::{Reason, Settings, Worker};

use crate::{fixture, subscribe, support::*};

#[test]
fn with_no_subscribers_there_is_no_wait() {
    let mut server = fixture().start();
    drop(subscribe(&server, lastwords::WATCH_PATH));
    assert!(server.stop().success());
}

#[test]
fn quiet_connections_hear_of_a_drain_that_begins_long_after_the_retirement() {
    let mut server = fixture().set("notice_timeout", 0.1).set("shutdown_delay", 0.3).start();
    let (_deaf, mut idle) = (subscribe(&server, "/deaf"), server.connect());
    idle.get("/pid").unwrap();

    assert!(server.stop().success());
}

#[test]
fn held_notice_keeps_the_hooks_waiting() {
    for host in ["run", "axum"] {
        let mut server = fixture().env("HOST", host).start();
        server.get("/keep");
        server.stop();

        let log = server.log();
        assert!(log.find("subscriber done: SIGTERM").unwrap() < log.find("hook ran").unwrap(), "{host}");
    }
}

#[test]
fn subscribers_that_do_not_read_or_end_are_cut_at_notice_timeout() {
    let mut server = fixture().set("notice_timeout", 0.3).start();
    let _stalled = ["/flood", "/deaf"].map(|path| subscribe(&server, path));

    assert!(server.stop().success());
    assert!(!server.log().contains("cuts its drain"));
}

#[test]
fn notice_timeout_does_not_cut_an_ordinary_request() {
    let server = fixture().set("notice_timeout", 0.1).start();
    let (mut deaf, mut upload) = (subscribe(&server, "/deaf"), server.connect());
    upload.send("POST", "/pid", &[("content-length", "4"), ("expect", "100-continue")]).unwrap();
    assert_eq!(upload.read_head().unwrap().status, 100);
    server.signal(Signal::TERM);

    deaf.read_rest();
    upload.write("body").unwrap();
    assert_eq!(upload.read().unwrap().status, 200);
}

#[test]
fn worker_that_waits_for_a_subscriber_accepts_no_more() {
    let server = fixture().start();
    let (old, deaf, mut watch) =
        (server.worker(), subscribe(&server, "/deaf"), subscribe(&server, lastwords::WATCH_PATH));
    server.signal(Signal::HUP);
    while !watch.read_chunk().unwrap().is_empty() {}
    drop(watch);

    assert!((0..20).all(|_| server.worker() != old) && alive(old));
    drop(deaf);
    server.replaced(old);
}

#[tokio::test]
async fn late_subscriber_is_told_at_once_even_if_its_stream_is_always_ready() {
    let worker = Worker::new(Settings::new());
    worker.retire();
    worker.draining().await;

    let ended = worker.notice().end_stream(stream::repeat(None), |reason| Some(Some(reason)));
    assert_eq!(ended.take(3).collect::<Vec<_>>().await, [Some(Reason::Application)]);
}
