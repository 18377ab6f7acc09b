use std::{collections::HashSet, thread, time::Duration};

use futures_util::future::join_all;

use crate::{rig::*, support::*};

const BREATH: Duration = Duration::from_millis(1);

/// The worker that answered, and whether the connection stays open.
fn ask(client: &mut Client) -> (String, bool) {
    let reply = client.get("/pid").unwrap();
    assert_eq!(reply.status, 200);
    thread::sleep(BREATH);
    let open = reply.header("connection") != Some("close");
    (reply.body, open)
}

#[test]
fn replacement_costs_no_request_on_any_kind_of_connection() {
    let server = fixture().start();
    let seen = Watched::<[HashSet<String>; 3]>::default();
    let saw = |kind: usize, worker| seen.change(|seen| _ = seen[kind].insert(worker));
    let fresh = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            saw(0, ask(&mut server.connect()).0);
        }
    };
    let kept_alive = |going_on: &dyn Fn() -> bool| {
        let mut client = server.connect();
        while going_on() {
            let (worker, open) = ask(&mut client);
            saw(1, worker);
            if !open {
                client = server.connect();
            }
        }
    };
    let http2 = |going_on: &dyn Fn() -> bool| {
        block_on(async {
            let (mut connection, trace) = (Http2::connect(server.address()).await, new_trace_id());
            while going_on() {
                for answer in join_all([(); 4].map(|()| connection.get("/pid", &trace))).await {
                    match answer {
                        Ok((200, worker)) => saw(2, worker),
                        Err(Unanswered::Refused) => connection = Http2::connect(server.address()).await,
                        other => panic!("{other:?}"),
                    }
                }
                tokio::time::sleep(BREATH).await;
            }
        });
    };
    under_load(&[&fresh, &kept_alive, &http2], || {
        let mut gone = Vec::new();
        for _ in 0..10 {
            let worker = server.settled(1, &gone)[0];
            let by_all = |seen: &[HashSet<String>; 3]| seen.iter().all(|it| it.contains(&worker.to_string()));
            seen.wait(|seen| by_all(seen).then_some(())).expect("a client never reached the new worker");
            gone.push(worker);
            server.signal(Signal::HUP);
        }
    });
}

#[test]
fn retiring_worker_serves_until_its_successor_is_ready_and_then_finishes_its_requests() {
    let flags = Flags::new(&[]);
    let server = flags.fixture().start();
    let (old, (mut waiting, _)) = (server.worker(), server.begin("wait", &[]));
    flags.raise("hold-boot");
    server.get("/retire");
    let successor: u32 = server.logged("holding the boot of ").parse().unwrap();
    assert!((0..20).all(|_| server.worker() == old));
    assert_eq!(server.probe("/readyz").status, 200);

    flags.lower("hold-boot");
    until("the drain", || server.members().contains(&(0, old, "draining".to_owned())));
    flags.raise("release");
    let reply = waiting.read().unwrap();
    assert_eq!((reply.header("connection"), &reply.body), (Some("close"), &old.to_string()));
    assert_eq!(server.replaced(old), successor);
    server.logged(&format!("(pid {successor}) started, to replace pid {old}: application"));
    server.logged(&format!("(pid {old}) is gone (exit status 0): application"));
}

#[test]
fn old_worker_serves_on_while_successors_fail_to_boot() {
    let flags = Flags::new(&[]);
    let server = flags.fixture().start();
    let old = server.settled(1, &[])[0];
    flags.raise("fail-boot");
    server.get("/retire");
    until("two failures", || {
        assert_eq!((server.worker(), server.probe("/readyz").status), (old, 200));
        server.times_logged("is gone (exit status 1): the database is on holiday") >= 2
    });

    flags.lower("fail-boot");
    assert_ne!(server.replaced(old), old);
}

#[test]
fn successor_that_is_not_ready_within_boot_timeout_is_killed() {
    let flags = Flags::new(&[]);
    let server = flags.fixture().set("boot_timeout", 2).start();
    let old = server.worker();
    flags.raise("hold-boot");
    server.get("/retire");
    let slow = server.logged("holding the boot of ");

    server.logged(&format!("(pid {slow}) is gone (SIGKILL): it was not ready within boot_timeout"));
    assert_eq!(server.worker(), old);
}

#[test]
fn server_whose_workers_never_boot_fails_with_their_error() {
    for workers in [0, 2] {
        let flags = Flags::new(&["fail-boot"]);
        let mut server = flags.fixture().set("workers", workers).spawn();

        assert_eq!(server.exit().code(), Some(1));
        assert_eq!(server.logged("Error: "), "the worker failed to boot: the database is on holiday");
        assert!(server.times_logged(") started") <= 3 * workers);
    }
}

#[test]
fn term_to_one_worker_replaces_just_that_one_under_the_same_index() {
    let server = fixture().set("workers", 3).start();
    let before = server.settled(3, &[]);
    signal(before[1], Signal::TERM);

    let after = server.settled(3, &before[1..2]);
    assert_eq!((after[0], after[2]), (before[0], before[2]));
    until("the successor to answer", || server.get("/index").body == "1");
}

#[test]
fn ttin_adds_a_worker_and_ttou_removes_one_but_never_the_last() {
    let server = fixture().start();
    let first = server.worker();
    server.signal(Signal::TTIN);
    let second = server.settled(2, &[])[1];

    server.signal(Signal::TTOU);
    server.logged(&format!("worker 1 (pid {second}) is gone (exit status 0): SIGTTOU"));
    server.signal(Signal::TTOU);
    until("the second TTOU", || server.times_logged("got SIGTTOU") == 2);
    assert_eq!(server.settled(1, &[]), [first]);
}

#[test]
fn max_requests_retires_a_worker_after_about_that_many() {
    let server = fixture().set("max_requests", 50).spawn();
    let old = server.settled(1, &[])[0];
    assert!((0..45).all(|_| server.worker() == old));
    assert_eq!(server.settled(1, &[]), [old]);

    (0..12).for_each(|_| _ = server.worker());
    server.logged(&format!("(pid {old}) is gone (exit status 0): request_limit"));
}

#[test]
fn timeouts_further_apart_than_timeout_window_do_not_add_up() {
    let launch = fixture().set("service_timeout", 0.6).set("term_on_timeout", 2).set("timeout_window", 0.5);
    let server = launch.spawn();
    let old = server.settled(1, &[])[0];
    assert!((0..3).all(|_| server.get(NAP).status == 503));
    until("their notes", || server.times_logged("timeout: GET") == 3);
    assert_eq!(server.settled(1, &[]), [old]);

    let mut clients = [(); 4].map(|()| server.connect());
    clients.iter_mut().for_each(|client| _ = client.send("GET", NAP, &[]).unwrap());
    server.logged(&format!("(pid {old}) is gone (exit status 0): threshold"));
}

#[test]
fn replacements_leak_no_descriptors_in_the_supervisor() {
    let server = fixture().start();
    let mut worker = server.worker();
    let before = descriptors(server.child.id());
    for _ in 0..10 {
        server.signal(Signal::HUP);
        worker = server.replaced(worker);
    }
    until("the descriptors to be closed", || descriptors(server.child.id()) <= before);
}

#[test]
fn replacements_that_do_not_help_are_held_back_until_a_thread_blocks() {
    let launch = fixture().set("term_on_timeout", 1).set("service_timeout", 0.3).set("stuck_timeout", 2);
    let server = launch.start();
    let mut worker = server.worker();
    for _ in 0..3 {
        assert_eq!(server.get(NAP).status, 503);
        worker = server.replaced(worker);
    }
    assert_eq!(server.get(NAP).status, 503);
    server.logged("did not help, so it serves on for 60 s");
    assert_eq!(server.worker(), worker);

    let _held = server.begin("hold", &[]);
    server.logged(&format!("to replace pid {worker}"));
}

#[test]
fn termination_log_says_why_the_server_ended_unless_it_was_told_to() {
    for workers in [0, 1] {
        let log = tempfile::NamedTempFile::new().unwrap();
        let launch = |flags: &Flags| {
            flags.fixture().set("workers", workers).set("termination_log", log.path().display())
        };
        let text = || std::fs::read_to_string(log.path()).unwrap();
        let (plain, failing) = (Flags::new(&[]), Flags::new(&["fail-boot"]));

        launch(&plain).start().stop();
        assert_eq!(text(), "");
        launch(&failing).spawn().exit();
        assert!(text().contains("the database is on holiday"), "{}", text());
        let mut server = launch(&plain).start();
        server.get("/stop");
        server.exit();
        assert!(text().starts_with("the server ended by itself: application"), "{}", text());
    }
}
