//! Handlers that block their threads, and what that costs the others.

mod limits;
mod own_threads;
mod storms;

use process_tests::{rig::*, *};

fn fixture(options: &str) -> Launch {
    let launch = Launch::example("fixture-blocking").env("FIXTURE", options);
    launch.set("health_listen", "127.0.0.1:0").set("stuck_timeout", 600)
}

/// Sends `count` requests, each on a connection of its own, and reads nothing.
fn send_many(server: &Server, path: &str, count: usize) -> Vec<Client> {
    let send = |_| {
        let mut client = server.connect();
        client.send("GET", path, &[]).unwrap();
        client
    };
    (0..count).map(send).collect()
}

fn read_all(clients: Vec<Client>) -> Vec<Reply> {
    clients.into_iter().map(|mut client| client.read().unwrap()).collect()
}

/// Only a worker whose runtime still serves can answer this.
#[track_caller]
fn until_blocked(server: &Server, count: usize) {
    until(&format!("{count} blocked threads"), || server.get("/blocked").body == count.to_string());
}

/// Runs `work` while another client asks for `/hello`, and never gets anything else.
fn beside_healthy_traffic(server: &Server, work: impl FnOnce()) {
    let hello = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            assert_eq!(server.get("/hello").status, 200);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    };
    under_load(&[&hello], work);
}
