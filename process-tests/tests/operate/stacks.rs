//! `/stacks`.

use crate::*;

#[test]
fn lists_requests_bodies_jobs_tasks_and_blocked_threads_at_their_lines() {
    for workers in [0, 1] {
        let server = service().set("workers", workers).set("threads", 4).start();
        let _waiting =
            [send(&server, "/balance/7", 3), send(&server, "/export", 2), send(&server, "/block", 1)];
        for path in ["/job/reconcile", "/task"] {
            server.get(path);
        }
        let _bare = send(&server, "/bare", 1);
        for (marker, count, what, on) in [
            ("POOL", 3, "GET /balance/{id}", "semaphore"),
            ("ROW", 2, "body of GET /export", "timer"),
            ("JOB", 1, "job reconcile", "timer"),
            ("TASK", 1, "task of GET /task", "timer"),
            ("BLOCK", 1, "GET /block", "thread"),
            ("BARE", 1, "thread tokio-rt-worker", "thread"),
        ] {
            let group = in_flight(server.probes(), marker, count);
            assert_eq!((group["what"].as_str(), group["waiting_on"].as_str()), (Some(what), Some(on)));
            assert_eq!(group["oldest_seconds"].is_f64(), marker != "BARE");
        }
        assert_eq!(json(server.probes(), "/stacks")["groups"][0]["waiting_on"], "thread");

        let text = server.probe("/stacks");
        assert_eq!(text.header("content-type"), Some("text/plain; charset=utf-8"));
        let (_, group) = text.body.split_once("3× GET /balance/{id}, for up to ").unwrap();
        assert!(group.contains(&format!("operate.rs:{})", line("POOL"))), "{group}");
        assert!(!text.body.contains("/balance/7"));
    }
}

#[test]
fn adds_up_every_worker_also_one_that_drains_and_also_on_the_admin_port() {
    let server = service().start();
    let old = server.worker();
    let mut first = server.connect();
    let oldest = first.send("GET", "/nap", &[]).unwrap();
    in_flight(server.probes(), "NAP", 1);
    server.signal(Signal::HUP);
    until("the drain", || server.members().iter().any(|(_, pid, phase)| *pid == old && phase == "draining"));
    let _later = send(&server, "/nap", 4);

    for address in [server.probes(), admin(&server)] {
        let group = in_flight(address, "NAP", 5);
        assert_eq!(group["pids"].as_array().unwrap().len(), 2);
        assert_eq!(group["trace_ids"][0], oldest);
    }
}

#[test]
fn counts_ten_thousand_requests_and_changes_no_outcome() {
    let count = 10_000.min(most_descriptors() as usize - 500);
    let server = service().start();
    let clients = send(&server, "/balance/1", count);
    // A look takes only the stacks that it has time for, which on a busy machine are few, and the next goes on.
    let mut counted = 0;
    while counted < count {
        counted = eventually("more stacks", || {
            let group = group_at(&json(server.probes(), "/stacks"), "POOL")?;
            Some(group["count"].as_u64()? as usize).filter(|now| *now > counted)
        });
    }
    assert_eq!(counted, count);

    server.get("/open");
    for mut client in clients {
        assert_eq!(client.read().unwrap().status, 200);
    }
    assert_eq!(json(server.probes(), "/notes")["total"], 0);
}

#[test]
fn answers_while_every_thread_is_blocked() {
    for workers in [0, 1] {
        let server = service().set("workers", workers).set("stuck_timeout", "off").start();
        let _deadlocked = send(&server, "/deadlock", 20);
        in_flight(server.probes(), "FIRST LOCK", 19);
        in_flight(server.probes(), "SECOND LOCK", 1);

        // Unlike handlers, bare tasks take the runtime's threads for good.
        let _bare = send(&server, "/bare", 20);
        until("the runtime to stop", || server.probe("/readyz").status == 503);
        until("the bare tasks", || group_at(&json(server.probes(), "/stacks"), "BARE").is_some());
        in_flight(server.probes(), "FIRST LOCK", 19);
    }
}

#[test]
fn names_a_worker_that_does_not_answer_and_shows_the_others() {
    let server = service().set("workers", 2).set("stuck_timeout", "off").start();
    let frozen = server.settled(2, &[])[0];
    signal(frozen, Signal::STOP);
    until("every thread to stop", || {
        let mut threads = std::fs::read_dir(format!("/proc/{frozen}/task")).unwrap().flatten();
        threads.all(|it| std::fs::read_to_string(it.path().join("stat")).is_ok_and(|it| it.contains(") T ")))
    });
    let _napping = send(&server, "/nap", 2);
    in_flight(server.probes(), "NAP", 2);
    assert!(server.probe("/stacks").body.contains(&format!("(pid {frozen}) did not give its stacks")));
}

#[test]
fn requests_in_quick_succession_share_one_look() {
    let server = service().start();
    let _napping = send(&server, "/nap", 1);
    in_flight(server.probes(), "NAP", 1);
    let began = std::time::Instant::now();
    let mut ages: Vec<_> =
        (0..50).map(|_| json(server.probes(), "/stacks")["groups"][0]["oldest_seconds"].clone()).collect();
    ages.dedup();
    assert!(ages.len() as u64 <= began.elapsed().as_secs() + 2, "{ages:?}");
}

#[test]
fn looking_has_no_deadline_and_so_retires_nobody() {
    // A look pauses for longer than this budget.
    let server = service().set("service_timeout", 0.01).set("term_on_timeout", 1).start();
    assert_eq!(get_with(admin(&server), "/stacks", &[]).status, 200);
    assert_eq!(json(server.probes(), "/notes")["total"], 0);
}
