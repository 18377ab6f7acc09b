//! Two instances behind haproxy, restarted in turn.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    os::fd::OwnedFd,
};

use anyhow::Result;
use lastwords_bench::stack;
use nix::sys::signal::Signal;

use crate::{
    Options, client,
    load::{Load, Tally, wrk_during},
    process::{Process, Server, command, installed, server},
    report::{row, table, verdict},
};

const HAPROXY: &str = "\
global
    maxconn 1000
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout check 5s
    timeout client 30s
    timeout server 30s
listen app
    bind fd@0
    balance roundrobin
    option httpchk GET /readyz
    default-server check inter 100ms fall 2 rise 1
";

/// A server with probes, and the address of those.
pub fn instance(listen: SocketAddr, probes: SocketAddr) -> Result<(Server, SocketAddr)> {
    let mut command = server(stack::RUN);
    command.env("LASTWORDS_LISTEN", listen.to_string()).env("LASTWORDS_HEALTH_LISTEN", probes.to_string());
    let process = Process::start(command.env("LASTWORDS_SHUTDOWN_DELAY", "500ms"))?;
    let probes = process.logged_address("probes on")?;
    Ok((Server::of(process)?, probes))
}

pub const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub fn run(options: &Options) -> Result<()> {
    if !installed("haproxy") || !installed(Load::Wrk.program()) {
        return Ok(());
    }
    let mut instances = [instance(ANY_PORT, ANY_PORT)?, instance(ANY_PORT, ANY_PORT)?];
    let mut settings = HAPROXY.to_owned();
    for (index, (server, probes)) in instances.iter().enumerate() {
        settings += &format!("    server s{index} {} port {}\n", server.address, probes.port());
    }
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, settings)?;
    let listener = TcpListener::bind(ANY_PORT)?;
    let address = listener.local_addr()?;
    let haproxy = Process::start(
        command("haproxy").args(["-db", "-f"]).arg(file.path()).stdin(OwnedFd::from(listener)),
    )?;
    client::get(address, "/hello")?;

    let restarts = options.size(10, 2);
    let (Tally { answered, failed }, worst) = wrk_during(address, || {
        for index in (0..2).cycle().take(restarts) {
            let (server, probes) = &mut instances[index];
            server.process.signal(Signal::SIGTERM)?;
            server.process.wait()?;
            instances[index] = instance(server.address, *probes)?;
            haproxy.logged(&format!("app/s{index} is UP"))?;
        }
        Ok(())
    })?;
    table(
        "Two instances behind haproxy",
        "Each gets TERM in turn and is started again, under wrk. Retries are off, `/readyz` is checked every \
         100 ms, and `shutdown_delay` is 500 ms.",
        "restarts | answered | failed | worst, ms | target",
    );
    row!("{restarts} | {answered} | {failed} | {worst:.1} | {}", verdict("none failed", failed == 0));
    Ok(())
}
