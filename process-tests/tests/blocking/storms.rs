//! Many handlers block at once.

use futures_util::future::join_all;
use process_tests::{rig::*, *};

use crate::{beside_healthy_traffic, fixture, read_all, send_many, until_blocked};

const MANY: usize = 200;

#[test]
fn others_are_served_while_two_hundred_handlers_block_and_observing_cuts_none() {
    for (options, path) in [("", "/block"), ("", "/block/after-await"), ("serve", "/block")] {
        let launch = fixture(options).set("service_timeout", "off").set("slow_after", 0.05);
        let server = launch.set("stuck_timeout", 1).start();
        let worker = server.worker();
        // A runtime with no reserve needs one thread free when the first handler is seen to block.
        let mut clients = send_many(&server, path, 1);
        server.logged("slow: GET /block");
        clients.extend(send_many(&server, path, MANY - 1));
        until_blocked(&server, MANY);
        // Outlasts `stuck_timeout`, which is for requests that have a deadline.
        assert_eq!(server.get("/sleep/1500").status, 200);
        assert_eq!(server.probe("/readyz").status, 200);

        server.get("/release");
        assert!(read_all(clients).iter().all(|reply| reply.status == 200), "{options} {path}");
        assert_eq!(server.worker(), worker);
    }
}

#[test]
fn each_of_two_hundred_blocked_handlers_gets_its_503_and_its_note() {
    let collector = Collector::start();
    let server = fixture("").exporting(&collector).set("service_timeout", 3).start();
    let mut traces = Vec::new();
    beside_healthy_traffic(&server, || {
        for reply in read_all(send_many(&server, "/block", MANY)) {
            assert_eq!(reply.status, 503);
            traces.push(reply.trace_id);
        }
    });
    for span in traces.iter().map(|trace| collector.server_span(trace)) {
        assert_eq!((span.get("error.type"), span.get("lastwords.blocked")), ("timeout", "true"));
    }
}

#[test]
fn so_does_each_on_one_http2_connection() {
    let collector = Collector::start();
    let server = fixture("").exporting(&collector).set("service_timeout", 3).start();
    let traces: Vec<_> = (0..MANY - 1).map(|_| new_trace_id()).collect();
    block_on(async {
        let connection = Http2::connect(server.address()).await;
        let blocked = join_all(traces.iter().map(|trace| connection.get("/block", trace)));
        let same_connection = async {
            while connection.get("/blocked", &new_trace_id()).await.unwrap().1 != traces.len().to_string() {}
        };
        let (replies, ()) = tokio::join!(blocked, same_connection);
        assert!(replies.iter().all(|reply| matches!(reply, Ok((503, _)))), "{replies:?}");
    });
    assert!(traces.iter().all(|trace| collector.server_span(trace).get("error.type") == "timeout"));
}

#[test]
fn dependency_that_stays_hung_costs_no_request_its_answer_while_workers_are_replaced() {
    let collector = Collector::start();
    let server = fixture("")
        .exporting(&collector)
        .set("service_timeout", 1)
        .set("term_on_timeout", 1)
        .set("stuck_timeout", 2)
        .start();
    let mut clients = Vec::new();
    beside_healthy_traffic(&server, || {
        until("two replacements", || {
            clients.extend(send_many(&server, "/block", 1));
            std::thread::sleep(std::time::Duration::from_millis(45));
            server.times_logged(") is gone (") >= 2
        });
    });
    for reply in read_all(clients) {
        assert_eq!(reply.status, 503);
        assert_eq!(collector.server_span(&reply.trace_id).get("error.type"), "timeout");
    }
}

#[test]
fn handlers_that_take_every_thread_at_the_same_moment_leave_the_reserve_each_time() {
    for (threads, path) in [(1, "/block"), (2, "/block"), (2, "/spin")] {
        let server = fixture("").set("threads", threads).set("service_timeout", 600).start();
        for _ in 0..3 {
            server.get("/lock");
            let clients = send_many(&server, path, threads + 2);
            until_blocked(&server, threads + 2);
            server.get("/release");
            assert!(read_all(clients).iter().all(|reply| reply.status == 200));
        }
    }
}

#[test]
fn short_blocking_calls_do_not_queue_behind_each_other() {
    // One after another, they would take 15 s on two threads.
    let server = fixture("").set("service_timeout", 5).set("wait_timeout", "off").start();
    let mut clients = send_many(&server, "/sleep/300", 100);
    clients.extend(send_many(&server, "/block", 1));
    let last = clients.pop().unwrap().read().unwrap();
    assert_eq!(last.status, 503);
    assert_eq!(server.get("/blocked").body, "1");
    for mut client in clients {
        client.stream.get_ref().set_nonblocking(true).unwrap();
        assert_eq!(client.read().unwrap().status, 200);
    }
}

#[test]
fn destructor_that_blocks_is_answered_for_and_gets_the_worker_replaced() {
    let collector = Collector::start();
    let server =
        fixture("").exporting(&collector).set("service_timeout", 0.2).set("stuck_timeout", 1).start();
    let (worker, reply) = (server.worker(), server.get("/block/in-drop"));
    assert_eq!(reply.status, 503);
    assert_eq!(collector.server_span(&reply.trace_id).get("error.type"), "timeout");
    server.logged("stuck: GET /block/in-drop");
    assert_ne!(server.replaced(worker), worker);
}
