//! Settings that change while the server runs.

use std::collections::BTreeSet;

use crate::{fixture, support::*};

/// Waits until `count` workers, none of them in `but`, have granted a request this many minutes.
fn granting(server: &Server, minutes: &str, count: usize, but: &BTreeSet<u32>) -> BTreeSet<u32> {
    let mut seen = BTreeSet::new();
    eventually("every worker to have the setting", || {
        // Connections that come together go to different workers.
        let mut clients: Vec<_> = (0..8).map(|_| server.connect()).collect();
        for client in &mut clients {
            let body = client.get("/left").map(|reply| reply.body).unwrap_or_default();
            let granted = body.split_once(' ').filter(|(_, left)| *left == minutes);
            seen.extend(granted.map(|(pid, _)| pid.parse::<u32>().unwrap()).filter(|pid| !but.contains(pid)));
        }
        (seen.len() == count).then(|| seen.clone())
    })
}

#[test]
fn change_reaches_every_worker_and_their_successors() {
    let server = fixture("run").set("workers", 2).start();
    let first = granting(&server, "1", 2, &BTreeSet::new());

    assert_eq!(server.get("/set/service_timeout/10m").body, "set");
    assert_eq!(granting(&server, "10", 2, &BTreeSet::new()), first);

    server.signal(Signal::HUP);
    granting(&server, "10", 2, &first);
}

#[test]
fn threshold_can_be_switched_on_while_running() {
    let server = fixture("run").set("service_timeout", 0.3).start();
    let worker = server.worker();
    assert!(server.get("/set/workers/3").body.contains("only these change"));
    assert!(server.get("/set/term_on_timeout/soon").body.starts_with("term_on_timeout=\"soon\""));

    server.get("/set/term_on_timeout/1");
    assert_eq!(server.get("/hang").status, 503);
    assert_ne!(server.replaced(worker), worker);
}

/// The bounds other than `notice_timeout` outlast the test's patience, so none of them is what ends this.
#[test]
fn retirement_ends_despite_stalled_readers_and_a_flood_of_changes() {
    let launch = fixture("run")
        .set("notice_timeout", 0.5)
        .set("drain_timeout", 600)
        .set("stuck_timeout", 600)
        .set("header_timeout", 600);
    let server = launch.start();
    let worker = server.worker();
    let mut stalled = server.connect();
    stalled.send("GET", "/flood", &[]).unwrap();
    assert_eq!(stalled.read_head().unwrap().status, 200);
    let mut client = server.connect();
    client.get("/churn").unwrap();
    // More steps than an observer's queue holds.
    (0..600).for_each(|_| assert_eq!(client.get("/pid").unwrap().status, 200));
    client.get("/retire").unwrap();

    assert_ne!(server.replaced(worker), worker);
    server.logged(&format!("(pid {worker}) exits: application"));
    assert!(!server.log().contains("cuts its drain"));
}
