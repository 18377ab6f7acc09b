//! The shutdown notice from outside: streams, the watch endpoint, the examples and the connector.

use process_tests as support;

mod browser;
mod connector;
mod drain;
mod examples;
mod watching;

use support::{Client, Launch, Server};

/// Every bound and timer outlasts a test's patience, so a drain that ends has not run into one.
fn patient(example: &str) -> Launch {
    ["notice_timeout", "drain_timeout", "stop_timeout", "header_timeout"]
        .into_iter()
        .fold(Launch::example(example), |launch, bound| launch.set(bound, 600))
}

fn fixture() -> Launch {
    patient("fixture-streams")
}

/// A connection on which the head of this stream has been read.
fn subscribe(server: &Server, path: &str) -> Client {
    let mut client = server.connect();
    client.send("GET", path, &[]).unwrap();
    assert_eq!(client.read_head().unwrap().status, 200);
    client
}
