//! Who else a note names.

use std::{
    io::Write,
    net::{TcpListener, TcpStream},
};

use crate::*;

/// The note's first neighbour is `who`, at the line marked `at`.
#[track_caller]
fn assert_suspects(span: &Span, who: &str, at: &str) {
    let first = *span.neighbours().first().expect("it names nobody");
    assert!(first.starts_with(who) && mark(&source_line(first)) == at, "it suspects {first}");
}

#[test]
fn deadlock_of_std_locks_shows_both_sides_and_names_the_locks() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let sides = [("std_one", "LEDGER"), ("std_other", "ACCOUNTS")];
    let requests = sides.map(|(route, _)| send(&server, &format!("/{route}")));
    for (own, other) in [(0, 1), (1, 0)] {
        let span = collector.server_span(&requests[own].1);
        assert_eq!(blamed(&span), [sides[own].0, "thread"]);
        assert_suspects(&span, &format!("1× GET /{}", sides[other].0), sides[other].0);
        assert_eq!(span.neighbours().len(), 1);
        assert!(span.stack().contains(&format!("blocked on fixture_cause::locks::{}", sides[own].1)));
        assert!(
            span.neighbours()[0].contains(&format!("blocked on fixture_cause::locks::{}", sides[other].1))
        );
    }
}

#[test]
fn deadlock_of_tokio_locks_shows_both_sides() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let sides = ["tokio_one", "tokio_other"];
    let mut requests = sides.map(|route| send(&server, &format!("/{route}")));
    // The first to time out lets go of its lock, so the other may succeed.
    let failed: Vec<_> = (0..2).filter(|side| requests[*side].0.read().unwrap().status == 503).collect();
    let spans: Vec<_> =
        failed.iter().map(|side| (*side, collector.server_span(&requests[*side].1))).collect();
    let (own, span) = spans.iter().min_by_key(|(_, span)| span.end).unwrap();

    assert_eq!(blamed(span), [sides[*own], "lock"]);
    assert_suspects(span, &format!("1× GET /{}", sides[1 - own]), sides[1 - own]);
}

#[test]
fn holder_that_is_a_plain_blocked_task_is_found_by_its_thread() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    server.get("/hog");
    server.logged("hogging");

    let span = note(&server, &collector, "/hogged");
    assert_eq!(blamed(&span), ["hogged", "lock"]);
    assert_suspects(&span, "1× thread", "hog");
}

#[test]
fn holder_that_is_the_requests_own_child_is_listed() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let span = note(&server, &collector, "/own_child");
    assert_eq!(blamed(&span), ["own_child", "lock"]);
    assert_suspects(&span, "1× task of GET /own_child", "child_holds");
}

#[test]
fn actor_on_a_thread_of_its_own_is_listed() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let span = note(&server, &collector, "/thread_actor");
    assert_eq!(blamed(&span), ["thread_actor", "channel"]);
    assert_suspects(&span, "1× thread indexer", "actor");
}

#[test]
fn older_idle_tasks_do_not_hide_the_holder() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    server.get("/idle_tasks");
    assert_suspects(&note(&server, &collector, "/borrow/1"), "1× task", "busy_task");
}

#[test]
fn neighbours_are_linked_and_named_by_route_and_never_by_path() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let (_holder, holder_trace) = send(&server, "/hold/secret");
    server.logged("holding");
    let (_victim, trace_id) = send(&server, "/borrow/mine");
    let _others = ["/borrow/secret", "/unrouted/secret"].map(|path| send(&server, path));

    let span = collector.server_span(&trace_id);
    assert_eq!(blamed(&span), ["borrow", "semaphore"]);
    assert_suspects(&span, "1× GET /hold/{secret}", "hold");
    assert!(span.neighbours()[0].contains(&holder_trace) && span.links.contains(&holder_trace));
    assert!(!format!("{span:?}").contains("/secret"), "{span:#?}");
}

#[test]
fn system_calls_of_healthy_threads_are_seen_and_not_interrupted() {
    let (collector, listener) = (Collector::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let server = fixture(&collector).start();
    let (mut reader, _) = send(&server, &format!("/read/{}", listener.local_addr().unwrap().port()));
    let peers = [(); 3].map(|()| listener.accept().unwrap().0);

    let span = note(&server, &collector, "/bare_spawn");
    let readers = span.neighbours().into_iter().filter(|line| mark(&source_line(line)) == "read");
    assert_eq!(readers.count(), 3, "{:#?}", span.neighbours());
    for mut peer in peers {
        peer.write_all(b"x").unwrap();
    }
    assert_eq!(reader.read().unwrap().body, "Ok(1) Ok(1) Ok(1)");
}

#[test]
fn body_that_its_client_does_not_read_is_named_as_a_holder() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let mut unread = TcpStream::connect(server.address()).unwrap();
    unread.write_all(b"GET /download HTTP/1.1\r\nhost: test\r\n\r\n").unwrap();
    unread.peek(&mut [0]).unwrap();

    let span = note(&server, &collector, "/hogged");
    assert_eq!(blamed(&span), ["hogged", "lock"]);
    assert!(span.neighbours()[0].starts_with("1× body of GET /download"));
}
