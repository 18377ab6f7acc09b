//! Operating a service: its pages, its listeners, its deployments and systemd.

mod access;
mod browser;
mod deploying;
mod exits;
mod listeners;
mod notes;
mod stacks;
mod systemd;
mod versions;

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use process_tests::{rig::*, *};
use serde_json::Value;

/// With its probes and its admin port, and no request that times out by itself.
fn service() -> Launch {
    configured(Launch::example("fixture-operate"))
}

fn configured(launch: Launch) -> Launch {
    let launch = launch.set("health_listen", "127.0.0.1:0").set("service_timeout", 600);
    launch.env("ADMIN", "127.0.0.1:0").env("SERVE_ON", "admin")
}

fn admin(server: &Server) -> SocketAddr {
    server.logged("listener admin on ").parse().unwrap()
}

/// The number of the fixture's line that ends in the comment `marker`.
fn line(marker: &str) -> usize {
    let mut lines = include_str!("../../fixtures/operate.rs").lines();
    lines.position(|line| line.ends_with(&format!("// {marker}"))).unwrap() + 1
}

/// Sends `count` requests, and reads no answer.
fn send(server: &Server, path: &str, count: usize) -> Vec<Client> {
    let send = |_| {
        let mut client = server.connect();
        client.send("GET", path, &[]).unwrap();
        client
    };
    (0..count).map(send).collect()
}

fn get_with(address: SocketAddr, path: &str, headers: &[(&str, &str)]) -> Reply {
    let mut client = Client::connect(address).unwrap();
    client.send("GET", path, headers).unwrap();
    client.read().unwrap()
}

fn json(address: SocketAddr, path: &str) -> Value {
    serde_json::from_str(&get_with(address, path, &[("accept", "application/json")]).body).unwrap()
}

/// The group of `/stacks` whose innermost line of the application is `marker`.
fn group_at(stacks: &Value, marker: &str) -> Option<Value> {
    let is_there = |group: &&Value| {
        let own = group["frames"].as_array().unwrap().iter().find(|frame| frame["application"] == true);
        own.is_some_and(|frame| frame["line"] == line(marker))
    };
    stacks["groups"].as_array().unwrap().iter().find(is_there).cloned()
}

/// Waits until `/stacks` has `count` at the line `marker`.
#[track_caller]
fn in_flight(address: SocketAddr, marker: &str, count: usize) -> Value {
    eventually(&format!("{count} at {marker}"), || {
        group_at(&json(address, "/stacks"), marker).filter(|group| group["count"] == count)
    })
}

/// Waits until `/notes` has counted `total`.
#[track_caller]
fn noted(address: SocketAddr, total: usize) -> Value {
    eventually(&format!("{total} notes"), || Some(json(address, "/notes")).filter(|it| it["total"] == total))
}

/// The whole answer to a request whose head has exactly these lines.
fn raw(address: SocketAddr, head: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("{head}\r\nconnection: close\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}
