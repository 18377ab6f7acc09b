//! Stuck workers, exit hooks, and exits that something tries to hold up.

use std::{io::Write, os::unix::net::UnixStream};

use crate::{open_spans::assert_interrupted_once, *};

/// Checks that both good hooks ran, last added first, and that the flush came after them.
#[track_caller]
fn assert_hooks_and_flush(server: &Server, collector: &Collector, reason: &str) {
    server.logged(&format!("exits: {reason}; "));
    let log = server.log();
    let hooks: Vec<_> = log.lines().filter(|line| line.starts_with("hook ")).collect();
    assert_eq!(hooks, [format!("hook last: {reason}"), format!("hook first: {reason}")]);
    collector.find("the hook's span", |span| span.name == "first hook");
}

#[test]
fn worker_whose_thread_never_returns_runs_its_hooks_flushes_and_is_replaced() {
    for threads in [1, 2] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let launch = fixture("hooks", &collector).set("workers", 1).set("threads", threads);
        let server = launch.set("stuck_timeout", 2).start();
        let first = server.worker();
        let reply = server.get(&gate.path("block"));

        assert_ne!(server.replaced(first), first);
        assert_hooks_and_flush(&server, &collector, "stuck");
        assert!(server.logged("stuck: GET /block/").contains(&reply.trace_id));
        assert_interrupted_once(&collector, &reply.trace_id);
    }
}

#[test]
fn lone_stuck_worker_quits_only_if_term_on_timeout_is_on() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let launch = || fixture("hooks", &collector).set("stuck_timeout", 1);
    let (mut staying, mut quitting) = (launch().start(), launch().set("term_on_timeout", 100).start());
    for server in [&staying, &quitting] {
        assert_eq!(server.get(&gate.path("block")).status, 503);
    }

    assert_eq!(quitting.exit().code(), Some(1));
    assert_hooks_and_flush(&quitting, &collector, "stuck");
    staying.logged("stuck: GET /block/");
    staying.worker();
    assert!(staying.stop().success());
    assert_hooks_and_flush(&staying, &collector, "SIGTERM");
}

#[test]
fn runtime_wedged_by_background_tasks_is_noted_with_its_stacks_and_replaced() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("hooks", &collector).set("workers", 1).set("stuck_timeout", 2).start();
    let first = server.worker();
    let waiting = [(); 2].map(|()| (server.get(&gate.path("wedge")), gate.hold()));
    let _held = waiting.map(|waiting| (drop(waiting), gate.hold()));

    assert_ne!(server.replaced(first), first);
    let span = collector.find("the note", |span| span.name == "worker stuck");
    assert_noted(&span, "stuck", "block");
    assert!(stack(&span).contains("endings::wedge") && !stack(&span).contains("fixture_notes::main"));
    assert!(!stack(&span).contains("Udp"), "the gate is a TCP socket");
    assert_hooks_and_flush(&server, &collector, "stuck");
}

#[test]
fn hooks_that_hang_or_panic_cost_neither_the_others_nor_the_flush() {
    let collector = Collector::start();
    let mut server = fixture("hooks,bad_hooks", &collector).set("hook_timeout", 3).start();
    server.get("/retire");

    assert_eq!(server.exit().code(), Some(1));
    assert_hooks_and_flush(&server, &collector, "application");
    server.logged("exit hook \"panics\" panicked: out of order");
    server.logged("exit hook \"blocks\" did not finish");
    server.logged("exit hook \"waits\" did not finish");
}

#[test]
fn layer_alone_runs_hooks_and_flush_when_its_server_never_drains() {
    for owns_process in [true, false] {
        let collector = Collector::start();
        let options = if owns_process { "layer_alone,hooks" } else { "layer_alone,hooks,keep_process" };
        let mut server =
            fixture(options, &collector).set("term_on_timeout", 1).set("drain_timeout", 0.5).start();
        // `axum::serve` waits for ever for the rest of a head.
        let mut stream = server.connect();
        stream.write("GET /pid HTTP/1.1\r\n").unwrap();
        let reply = server.get("/timer");

        assert_hooks_and_flush(&server, &collector, "threshold");
        assert_noted(&collector.server_span(&reply.trace_id), "timeout", "timer");
        if !owns_process {
            assert!(alive(server.child.id()));
            drop(stream);
        }
        assert_eq!(server.exit().code(), Some(1));
    }
}

#[test]
fn layer_alone_counts_across_routes_and_not_the_applications_own_503() {
    let collector = Collector::start();
    let mut server = fixture("layer_alone", &collector).set("term_on_timeout", 3).start();
    let statuses = ["/timer", "/unavailable", "/lock"].map(|path| server.get(path).status);
    assert_eq!((statuses, server.get("/timeouts").body.as_str()), ([503; 3], "2"));
    let last = server.get("/channel");

    assert_eq!(server.exit().code(), Some(1));
    assert_eq!(collector.server_span(&last.trace_id).get("lastwords.timeout.count"), "3");
    assert_eq!(server.log().matches("retires: threshold").count(), 1);
}

#[test]
fn log_that_nobody_reads_holds_up_neither_answer_nor_note_nor_exit() {
    for (options, workers) in [("", 0), ("no_subscriber", 0), ("", 1)] {
        let (_unread, full) = process_tests::full_log();

        // The log cannot tell the port, so the server listens on a path.
        let (collector, folder) = (Collector::start(), tempfile::tempdir().unwrap());
        let path = folder.path().join("socket");
        let mut launch = fixture(options, &collector).set("listen", format!("unix:{}", path.display()));
        launch.0.stderr(full);
        let mut server = launch.set("workers", workers).set("term_on_timeout", 1).spawn();
        let mut client = eventually("the server to listen", || UnixStream::connect(&path).ok());
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(b"GET /timer HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").unwrap();

        assert!(std::io::read_to_string(client).unwrap().starts_with("HTTP/1.1 503"));
        assert_noted(&collector.find("the note", |span| span.is_server), "timeout", "timer");
        let status = if workers == 0 { server.exit() } else { server.stop() };
        assert_eq!(status.code(), Some(1 - workers));
    }
}
