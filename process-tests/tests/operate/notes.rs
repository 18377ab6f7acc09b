//! `/notes`.

use crate::*;

#[test]
fn groups_by_line_with_the_most_first_and_outlives_workers() {
    let server = service().set("service_timeout", 0.5).set("term_on_timeout", 1).start();
    let mut latest = String::new();
    for path in ["/nap", "/balance/1", "/balance/2"] {
        let worker = server.worker();
        latest = server.get(path).trace_id;
        server.replaced(worker);
    }

    for address in [server.probes(), admin(&server)] {
        let notes = noted(address, 3);
        let (first, second) = (&notes["lines"][0], &notes["lines"][1]);
        assert_eq!([&first["line"], &first["count"]], [line("POOL"), 2]);
        assert_eq!([&second["line"], &second["count"]], [line("NAP"), 1]);
        assert_eq!([&first["causes"]["timeout"], &first["routes"]["GET /balance/{id}"]], [2, 2]);
        assert_eq!(first["trace_ids"][0], latest);
        assert!(first["latest_note"].as_str().unwrap().starts_with("timeout: GET /balance/2 timed out"));
        assert_eq!(first["timeline"].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>(), 2);
    }
    let text = server.probe("/notes").body;
    assert!(text.starts_with("3 notes since ") && text.contains("\n2× at "), "{text}");
    assert!(text.contains(&format!("operate.rs:{})", line("POOL"))) && text.contains('█'), "{text}");
}

#[test]
fn counts_the_notes_that_the_log_leaves_out() {
    for workers in [0, 1] {
        let server = service().set("workers", workers).set("service_timeout", 2).start();
        let _napping = send(&server, "/nap", 300);
        noted(server.probes(), 300);
        server.logged("more notes were left out of the log");
    }
}

#[test]
fn counts_every_request_of_a_killed_worker_at_its_last_known_line() {
    let server = service().start();
    let worker = server.worker();
    let _napping = send(&server, "/nap", 100);
    in_flight(server.probes(), "NAP", 100);
    signal(worker, Signal::KILL);

    let first = &noted(server.probes(), 100)["lines"][0];
    assert_eq!([&first["line"], &first["causes"]["worker_died"]], [line("NAP"), 100]);
}

#[test]
fn text_from_a_request_cannot_start_a_line_or_reach_the_terminal() {
    let server = service().start();
    server.get("/job/x%0A99%C3%97%1B%5B2J");
    server.get("/panic/x%0A99%C3%97%1B%5B2J");
    in_flight(server.probes(), "JOB", 1);
    noted(server.probes(), 1);
    for page in ["/stacks", "/notes"] {
        let text = server.probe(page).body;
        assert!(text.contains("99×") && !text.contains("\n99×") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn application_keeps_its_own_notes_route_beside_the_health_routes() {
    let server = service().start();
    assert_eq!(server.get("/notes").body, "the application's own");
    assert_eq!(server.get("/status").status, 200);
}
