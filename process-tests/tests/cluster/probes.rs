use serde_json::{Value, json};

use crate::{rig::*, support::*};

fn readiness(server: &Server, status: u16) {
    until("readiness to change", || server.probe("/readyz").status == status);
}

#[test]
fn probes_are_answered_while_every_request_thread_is_blocked() {
    for workers in [0, 1] {
        let server = fixture().set("workers", workers).set("service_timeout", 600).start();
        let _held = [server.begin("hold", &[]), server.begin("hold", &[])];

        assert_eq!(server.probe("/livez").status, 200);
        readiness(&server, 200);
        until("fresh figures", || server.status()["workers"][0]["in_flight"] == 2);
    }
}

#[test]
fn server_is_alive_but_not_ready_until_a_worker_has_booted() {
    for workers in [0, 1] {
        let flags = Flags::new(&["hold-boot"]);
        let server = flags.fixture().set("workers", workers).spawn();
        server.logged("holding the boot");
        assert_eq!((server.probe("/livez").status, server.probe("/readyz").status), (200, 503));
        assert_eq!(server.members()[0].2, "booting");

        flags.lower("hold-boot");
        readiness(&server, 200);
    }
}

#[test]
fn after_term_readiness_fails_and_serving_goes_on_until_the_delay_ends() {
    for workers in [0, 1] {
        let launch = fixture().set("workers", workers).set("shutdown_delay", 600);
        let mut server = launch.set("stop_timeout", 900).start();
        assert_eq!(server.get("/readyz").status, 200);
        server.signal(Signal::TERM);

        readiness(&server, 503);
        until("the mounted route to agree", || server.get("/readyz").status == 503);
        assert_eq!((server.probe("/livez").status, server.get("/hello").status), (200, 200));
        server.signal(Signal::QUIT);
        assert!(server.exit().success());
    }
}

#[test]
fn readiness_fails_while_the_application_check_fails_panics_or_blocks() {
    std::thread::scope(|scope| {
        for (workers, fault) in [(0, "unready"), (1, "unready"), (1, "panic-check"), (1, "block-check")] {
            scope.spawn(move || {
                let flags = Flags::new(&["check"]);
                let server = flags.fixture().set("workers", workers).start();
                readiness(&server, 200);
                flags.raise(fault);
                readiness(&server, 503);
                assert_eq!((server.get("/readyz").status, server.get("/hello").status), (503, 200));
                flags.lower(fault);
                readiness(&server, 200);
            });
        }
    });
}

#[test]
fn status_has_each_worker_and_the_recent_notes() {
    for workers in [0, 2] {
        let server = fixture().set("workers", workers).set("service_timeout", 0.3).spawn();
        let pids = server.settled(workers.max(1), &[]);
        let reply = server.get("/sleepy?nap_seconds=600&password=hunter2");
        let status = eventually("the note", || Some(server.status()).filter(|it| it["notes"][0].is_object()));

        let (note, listed) = (&status["notes"][0], status["workers"].as_array().unwrap());
        assert_eq!((&note["cause"], &note["route"]), (&json!("timeout"), &json!("/sleepy")));
        assert_eq!(note["trace_id"], reply.trace_id);
        assert!(note["location"].as_str().unwrap().contains("routes.rs:"));
        assert_eq!(listed.iter().map(|it| it["timeouts"].as_u64().unwrap()).sum::<u64>(), 1);
        assert!(listed.iter().all(|it| it["age_seconds"].as_f64().unwrap() >= 0.3));
        assert!(!status.to_string().contains("hunter2"));

        let mounted: Value =
            eventually("the mounted route", || serde_json::from_str(&server.get("/status").body).ok());
        assert_eq!(mounted["workers"].as_array().unwrap().len(), pids.len());
    }
}

#[test]
fn status_is_refused_through_a_proxy_unless_it_is_public() {
    for (public, expected) in [(false, 403), (true, 200)] {
        let server = fixture().set("status_public", public).start();
        for address in [server.probes(), server.address()] {
            let mut client = Client::connect(address).unwrap();
            client.send("GET", "/status", &[("x-forwarded-for", "192.0.2.1")]).unwrap();
            assert_eq!(client.read().unwrap().status, expected);
        }
    }
}

#[test]
fn idle_connections_to_the_probes_starve_neither_them_nor_a_replacement() {
    let server = through_shell(r#"ulimit -n 150; exec "$0""#).start();
    let old = server.worker();
    let _crowd: Vec<_> = (0..200).map(|_| Client::connect(server.probes()).unwrap()).collect();
    assert_eq!(server.probe("/livez").status, 200);
    server.signal(Signal::HUP);

    assert_ne!(server.replaced(old), old);
    assert_eq!(server.times_logged("cannot"), 0);
}
