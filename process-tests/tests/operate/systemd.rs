//! Named sockets, reloads and the watchdog. The tests play systemd's part.

use std::{
    fs,
    net::TcpListener,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
    path::Path,
};

use tempfile::TempDir;

use crate::*;

/// An abstract `NOTIFY_SOCKET`.
struct Manager(UnixDatagram, String);

impl Manager {
    fn new() -> Self {
        let name = new_trace_id();
        let socket = UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket, name)
    }

    fn service(&self) -> Launch {
        service().env("NOTIFY_SOCKET", format!("@{}", self.1))
    }

    /// The next message, but for those that ask for more time.
    fn hear(&self) -> String {
        let mut buffer = [0; 4096];
        let length = self.0.recv(&mut buffer).unwrap();
        let message = String::from_utf8_lossy(&buffer[..length]).into_owned();
        if message.starts_with("EXTEND_TIMEOUT_USEC=") { self.hear() } else { message }
    }
}

#[test]
fn sockets_go_to_the_listeners_by_name_whatever_their_order() {
    for workers in [0, 1] {
        let sockets = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [named, main] = sockets.each_ref().map(|socket| socket.local_addr().unwrap());
        for name in ["admin", "health"] {
            let script = format!(
                r#"LISTEN_PID=$$ LISTEN_FDS=2 LISTEN_FDNAMES={name}:app.socket exec "$0" 3<&0 4<&1 </dev/null >/dev/null"#
            );
            let mut launch = configured(Launch::program(Path::new("sh"))).set("workers", workers);
            let [first, second] = sockets.each_ref().map(|socket| OwnedFd::from(socket.try_clone().unwrap()));
            launch.0.args(["-c", &script]).arg(example("fixture-operate")).stdin(first).stdout(second);
            let mut server = launch.start();

            assert_eq!(server.address(), main);
            assert_eq!(if name == "admin" { admin(&server) } else { server.probes() }, named);
            assert_eq!(get_with(named, "/admin", &[]).status, if name == "admin" { 200 } else { 404 });
            assert!(server.stop().success());
        }
    }
}

#[test]
fn reload_is_confirmed_once_every_worker_is_replaced_and_never_if_one_fails() {
    let (manager, folder) = (Manager::new(), TempDir::new().unwrap());
    let flag = folder.path().join("broken");
    let server = manager.service().set("workers", 2).env("FAIL_IF", flag.display()).start();
    let old = server.settled(2, &[]);
    assert_eq!(manager.hear(), "READY=1\n");

    fs::write(&flag, "").unwrap();
    server.signal(Signal::HUP);
    assert!(manager.hear().starts_with("STATUS=reload failed: "));

    fs::remove_file(&flag).unwrap();
    server.signal(Signal::HUP);
    assert!(manager.hear().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(manager.hear(), "READY=1\nSTATUS=\n");
    let new = server.members().into_iter().filter(|(_, pid, phase)| phase == "serving" && !old.contains(pid));
    assert_eq!(new.count(), 2);
}

#[test]
fn watchdog_is_pinged_again_and_again() {
    for workers in [0, 1] {
        let manager = Manager::new();
        let _server = manager.service().set("workers", workers).env("WATCHDOG_USEC", 100_000).start();
        let pings = std::iter::repeat_with(|| manager.hear()).take(4).filter(|it| it == "WATCHDOG=1\n");
        assert!(pings.count() >= 3);
    }
}

#[test]
fn notify_socket_that_cannot_be_reached_is_a_warning() {
    let folder = TempDir::new().unwrap();
    let server = service().env("NOTIFY_SOCKET", folder.path().join("missing").display()).start();
    server.logged("cannot notify systemd");
}
