//! The crate's own threads go on, whatever the application and the system do.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use process_tests::*;

use crate::fixture;

#[test]
fn span_processor_that_blocks_does_not_hold_up_retirement() {
    let launch = fixture("blocking_processor").set("service_timeout", 0.2).set("term_on_timeout", 2);
    let server = launch.set("flush_timeout", 1).start();
    let worker = server.worker();
    assert_eq!((server.get("/hang").status, server.get("/hang").status), (503, 503));
    assert_ne!(server.replaced(worker), worker);
}

#[test]
fn thread_limit_reached_after_boot_costs_no_deadline_note_or_flush() {
    let collector = Collector::start();
    let mut server = fixture("").exporting(&collector).set("workers", 0).set("service_timeout", 0.5).start();
    assert_eq!(server.get("/no-more-threads").body, "false");
    for path in ["/hang", "/block"] {
        let reply = server.get(path);
        assert_eq!(reply.status, 503);
        assert_eq!(collector.server_span(&reply.trace_id).get("error.type"), "timeout");
    }
    let healthy = server.get("/release");
    assert!(server.stop().success());
    assert!(!collector.server_span(&healthy.trace_id).is_error);
    assert!(!server.log().contains("panicked"));
}

#[test]
fn panic_whose_hook_waits_for_a_full_log_is_still_a_panic() {
    let (_unread, full) = full_log();

    // The log cannot tell the port, so the server listens on a path.
    let (collector, folder) = (Collector::start(), tempfile::tempdir().unwrap());
    let path = folder.path().join("socket");
    let mut launch = fixture("").exporting(&collector).set("listen", format!("unix:{}", path.display()));
    launch.0.stderr(full);
    let _server = launch.set("service_timeout", 1).spawn();
    let mut client = eventually("the server to listen", || UnixStream::connect(&path).ok());
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.write_all(b"GET /panic HTTP/1.1\r\nhost: test\r\n\r\n").unwrap();

    let mut status = [0; 12];
    client.read_exact(&mut status).unwrap();
    assert_eq!(String::from_utf8_lossy(&status), "HTTP/1.1 500");
    assert_eq!(collector.find("the note", |span| span.is_server).get("error.type"), "panic");
}
