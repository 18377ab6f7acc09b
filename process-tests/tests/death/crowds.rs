use std::{collections::HashSet, thread, time::Duration};

use crate::{rig::*, support::*};

fn server_spans(received: &Received) -> impl Iterator<Item = &Span> {
    received.spans.iter().filter(|span| span.is_server)
}

/// Sends `count` requests that hang, each on its own connection.
fn crowd(server: &Server, count: usize) -> Vec<(Client, String)> {
    let address = server.address();
    let one = |_| {
        let mut client = Client::connect(address).unwrap();
        client.send("GET", NAP, &[]).map(|trace| (client, trace)).unwrap()
    };
    (0..count).map(one).collect()
}

#[test]
fn ten_thousand_timeouts_at_once_all_get_their_answer_and_their_span() {
    // Where the system allows no more, as many as it does.
    let count = most_descriptors().saturating_sub(500).min(10_000) as usize;
    let collector = Collector::start();
    let launch = fixture().exporting(&collector).set("service_timeout", 4).set("stuck_timeout", 60);
    let mut server = launch.set("term_on_timeout", count).set("flush_timeout", 20).start();
    let mut clients = crowd(&server, count);

    assert!(clients.iter_mut().all(|(client, _)| client.read().unwrap().status == 503));
    let traces: HashSet<_> = clients.into_iter().map(|(_, trace)| trace).collect();
    // With any status: a runtime that the crowd keeps silent for long does not wait to be relieved.
    server.logged("exits: threshold");
    server.logged("is gone");
    assert!(server.stop().success());
    collector.received.change(|received| {
        let noted = server_spans(received).filter(|span| span.get("error.type") == "timeout");
        let noted: Vec<_> = noted.map(|span| span.trace_id.clone()).collect();
        assert_eq!(noted.len(), count);
        assert!(traces == noted.into_iter().collect());
    });
    assert!(server.times_logged("timeout: GET") < count, "the log is not capped");
}

#[test]
fn full_recorder_fails_no_request_and_keeps_what_it_has() {
    most_descriptors();
    let collector = Collector::start();
    let launch = fixture().exporting(&collector).set("service_timeout", 600);
    let server = launch.set("recorder_size", 1 << 20).start();
    let (worker, (_held, first)) = (server.worker(), server.begin("hold", &[]));
    // A megabyte has records for 765 requests.
    let _crowd = crowd(&server, 850);
    until("the crowd", || server.status()["workers"][0]["in_flight"] == 851);
    assert_eq!(server.get("/sleepy?nap_seconds=0").status, 200);

    signal(worker, Signal::KILL);
    assert_eq!(collector.server_span(&first).get("error.type"), "worker_died");
}

/// `KILLS=200 cargo test --test death random_kills` is the long run, and `KILLS_SEED` gives another.
#[test]
fn random_kills_under_load_lose_no_trace_of_an_answered_request() {
    const WORKERS: u64 = 4;
    let (kills, mut random) = (knob("KILLS", 12), fastrand::Rng::with_seed(knob("KILLS_SEED", 1)));
    let collector = Collector::start();
    let launch = fixture().exporting(&collector).env("OTEL_BSP_SCHEDULE_DELAY", 50);
    let mut server = launch.set("workers", WORKERS).spawn();
    server.settled(WORKERS, &[]);
    // Each answered request's worker and trace.
    let (address, answered) = (server.address(), Watched::<Vec<(u32, String)>>::default());

    let load = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            let mut client = Client::connect(address).unwrap();
            let Ok(worker) = client.get("/pid").map(|reply| reply.body.parse().unwrap()) else { continue };
            for reply in (0..20).map_while(|_| client.get("/sleepy?nap_seconds=0.001").ok()) {
                answered.change(|answered| answered.push((worker, reply.trace_id)));
            }
        }
    };
    under_load(&[&load, &load, &load], || {
        let mut killed = HashSet::new();
        while killed.len() < kills {
            // One that has just answered, so that the kill falls among requests.
            let from = answered.change(|answered| answered.len()) + random.usize(..150);
            let victim =
                answered.wait(|all| all.iter().skip(from).map(|it| it.0).find(|it| !killed.contains(it)));
            thread::sleep(Duration::from_micros(random.u64(..3000)));
            signal(victim.unwrap(), Signal::KILL);
            killed.extend(victim);
        }
    });
    let answered: Vec<_> = answered.change(std::mem::take).into_iter().map(|(_, trace)| trace).collect();
    assert!(server.stop().success());

    assert_eq!(server.times_logged("is gone (SIGKILL)"), kills);
    collector.received.change(|received| {
        let arrived: HashSet<_> = received.spans.iter().map(|span| (&*span.trace_id, &*span.name)).collect();
        let names = ["GET /sleepy", "compute_dynamism", "napping"];
        let whole = |trace: &&String| names.iter().all(|name| arrived.contains(&(trace, name)));
        let lost: Vec<_> = answered.iter().filter(|trace| !whole(trace)).collect();
        let died = server_spans(received).filter(|span| span.get("error.type") == "worker_died").count();
        let twice = received.spans.len() - arrived.len();
        println!(
            "{kills} kills: {} answered, {} lost, {died} died, {twice} spans twice",
            answered.len(),
            lost.len()
        );
        assert!(!answered.is_empty() && lost.is_empty(), "{lost:?}");
    });
}
