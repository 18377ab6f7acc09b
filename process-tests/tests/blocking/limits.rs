//! What happens when no thread can be spared.

use process_tests::{rig::*, *};

use crate::{fixture, read_all, send_many, until_blocked};

const MOST_BLOCKED: usize = 256;

#[test]
fn past_the_limit_only_the_route_that_blocks_is_refused_at_once_with_a_note() {
    let collector = Collector::start();
    // With no supervisor and no `term_on_timeout`, the worker stays.
    let server = fixture("").exporting(&collector).set("workers", 0).set("service_timeout", 600).start();
    let clients = send_many(&server, "/block", MOST_BLOCKED + 50);
    collector.find("a refusal", |span| span.get("error.type") == "refused");
    assert_eq!(server.get("/hello").status, 200);

    server.get("/release");
    let (served, refused): (Vec<_>, _) = read_all(clients).into_iter().partition(|reply| reply.status == 200);
    assert!(served.len() >= MOST_BLOCKED, "{}", served.len());
    for reply in refused {
        assert_eq!(
            (reply.status, collector.server_span(&reply.trace_id).get("error.type")),
            (503, "refused")
        );
    }
    until_blocked(&server, 0);
    assert_eq!(server.get("/block").status, 200);
}

#[test]
fn crowd_that_only_needs_processors_is_not_taken_for_blocked() {
    most_descriptors();
    let server = fixture("").set("service_timeout", 600).start();
    let (worker, _blocked) = (server.worker(), send_many(&server, "/block", 1));
    until_blocked(&server, 1);
    assert!(read_all(send_many(&server, "/compute", 700)).iter().all(|reply| reply.status == 200));
    assert_eq!(server.worker(), worker);
}

#[test]
fn worker_at_the_limit_is_replaced_and_every_request_has_an_answer_and_a_note() {
    most_descriptors();
    let collector = Collector::start();
    let server = fixture("").exporting(&collector).set("service_timeout", 5).set("stuck_timeout", 2).start();
    let worker = server.worker();
    let clients = send_many(&server, "/block/after-await", 600);
    server.logged("stuck: 256 handlers block their threads");
    for reply in read_all(clients) {
        assert_eq!(reply.status, 503);
        assert!(["timeout", "refused"].contains(&collector.server_span(&reply.trace_id).get("error.type")));
    }
    assert_ne!(server.replaced(worker), worker);
}

#[test]
fn tasks_that_wedge_the_runtime_fail_readiness_long_before_the_worker_is_replaced() {
    let server = fixture("").start();
    until("readiness", || server.probe("/readyz").status == 200);
    send_many(&server, "/block/in-tasks/8", 1).pop().unwrap().read().ok();
    until("readiness to fail", || server.probe("/readyz").status == 503);
    assert_eq!(server.probe("/livez").status, 200);
}

#[test]
fn tasks_that_block_all_threads_but_the_reserve_cost_no_request_and_get_the_worker_replaced() {
    let server = fixture("").set("stuck_timeout", 2).start();
    let worker = server.worker();
    server.get("/block/in-tasks/2");
    until_blocked(&server, 2);
    assert_eq!(server.worker(), worker);
    assert_ne!(server.replaced(worker), worker);
}
