//! Containers, systemd, proxies and the application's own child processes.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    os::{
        fd::OwnedFd,
        unix::net::{UnixDatagram, UnixStream},
    },
    path::Path,
};

use tempfile::TempDir;

use crate::{rig::*, support::*};

fn children(process: u32) -> Vec<u32> {
    let parent = |pid: &u32| -> Option<u32> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
    };
    let all =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|pid| parent(pid) == Some(process)).collect()
}

fn get_over_unix(socket: &Path, path: &str) -> std::io::Result<String> {
    let (mut stream, mut reply) = (UnixStream::connect(socket)?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut reply).map(|_| reply)
}

#[test]
#[ignore = "needs unshare, and user namespaces"]
fn as_pid_1_the_supervisor_reaps_orphans_and_stops_on_term() {
    let mut server = through_shell(r#"exec unshare --map-root-user --pid --fork --mount-proc "$0""#).start();
    server.logged("supervisor (pid 1) listening");
    let init = children(server.child.id())[0];
    let worker = children(init)[0];
    server.get("/child/server");
    let orphan = children(worker)[0];
    until("the child to start", || server.times_logged("is ready") == 2);
    let grandchild = children(orphan)[0];
    signal(worker, Signal::KILL);
    until("the adoption", || children(init).contains(&orphan));
    signal(orphan, Signal::KILL);

    until("the orphans to be reaped", || {
        [orphan, grandchild].iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists())
    });
    assert_eq!(server.get("/hello").status, 200);
    signal(init, Signal::TERM);
    assert!(server.exit().success());
}

#[test]
fn systemd_passes_the_socket_and_hears_of_the_start_a_reload_and_the_stop_only() {
    for workers in [0, 1] {
        let (folder, flags) = (TempDir::new().unwrap(), Flags::new(&[]));
        let systemd = UnixDatagram::bind(folder.path().join("notify")).unwrap();
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        let hear = || {
            let mut message = [0; 64];
            systemd.recv(&mut message).map(|len| String::from_utf8_lossy(&message[..len]).trim().to_owned())
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut early = Client::connect(listener.local_addr().unwrap()).unwrap();
        let mut launch =
            flags.steer(through_shell(r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" 3<&0 </dev/null"#));
        launch.0.stdin(OwnedFd::from(listener)).env("NOTIFY_SOCKET", folder.path().join("notify"));
        flags.raise("hold-boot");
        let mut server = launch.set("workers", workers).spawn();
        server.logged("holding the boot");
        systemd.set_nonblocking(true).unwrap();
        assert!(hear().is_err(), "ready before the boot");
        systemd.set_nonblocking(false).unwrap();
        flags.lower("hold-boot");

        assert_eq!(hear().unwrap(), "READY=1");
        assert!(!early.get("/child/descriptors").unwrap().body.contains("socket:"));
        drop(early);
        if workers > 0 {
            let old = server.worker();
            server.signal(Signal::HUP);
            server.replaced(old);
            assert!(hear().unwrap().starts_with("RELOADING=1"));
            assert!(hear().unwrap().starts_with("READY=1"));
        }
        // A request holds the stop open, as the notice is sent from another thread.
        let _waiting = server.begin("wait", &[]);
        server.signal(Signal::TERM);
        assert_eq!(hear().unwrap(), "STOPPING=1");
        flags.raise("release");
        assert!(server.exit().success());
        systemd.set_nonblocking(true).unwrap();
        assert!(hear().is_err());
    }
}

#[test]
fn unix_socket_is_taken_over_from_an_earlier_run_but_not_from_a_live_one() {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("app.sock");
    let launch = || fixture().set("listen", format!("unix:{}", socket.display())).set("service_timeout", 0.5);
    for _ in 0..2 {
        let mut server = launch().spawn();
        server.settled(1, &[]);
        assert_eq!(launch().spawn().exit().code(), Some(1));

        assert!(get_over_unix(&socket, "/hold/it").unwrap().starts_with("HTTP/1.1 503"));
        assert!(get_over_unix(&socket, "/hello").unwrap().ends_with("hello"));
        server.signal_group(Signal::KILL);
        server.exit();
        until("the socket to close", || UnixStream::connect(&socket).is_err());
    }
}

#[test]
#[ignore = "needs nginx"]
fn behind_nginx_on_a_unix_socket_replacements_fail_no_request() {
    let folder = TempDir::new().unwrap();
    let (root, front) = (folder.path().display(), folder.path().join("front.sock"));
    let server = fixture().set("listen", format!("unix:{root}/app.sock")).spawn();
    let mut gone = server.settled(1, &[]);
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {root};"));
    let config = format!(
        "daemon off; master_process off; pid {root}/pid; events {{}}
         http {{
             access_log off; {}
             upstream app {{ server unix:{root}/app.sock max_fails=0; keepalive 4; }}
             server {{
                 listen unix:{root}/front.sock;
                 location / {{
                     proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';
                     proxy_next_upstream off;
                 }}
             }}
         }}",
        temporary.join(" ")
    );
    fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut nginx = Launch::program(Path::new("/usr/sbin/nginx"));
    nginx.0.args(["-e", "stderr", "-c"]).arg(folder.path().join("nginx.conf"));
    let nginx = nginx.spawn();
    until("nginx", || get_over_unix(&front, "/hello").is_ok());

    let load = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            let reply = get_over_unix(&front, "/sleepy?nap_seconds=0.001").unwrap();
            assert!(reply.ends_with("rested"), "{reply}");
        }
    };
    under_load(&[&load, &load], || {
        for _ in 0..5 {
            server.signal(Signal::HUP);
            gone.extend(server.settled(1, &gone));
        }
    });
    assert!(!nginx.log().contains("upstream"), "{}", nginx.log());
    assert!(get_over_unix(&front, "/status").unwrap().starts_with("HTTP/1.1 403"));
}

#[test]
fn connect_info_is_the_peer() {
    let server = fixture().start();
    let mut client = server.connect();
    assert_eq!(client.get("/peer").unwrap().body, client.stream.get_ref().local_addr().unwrap().to_string());
}

#[test]
fn children_of_a_worker_inherit_neither_its_sockets_nor_its_role() {
    let server = fixture().start();
    let open = server.get("/child/descriptors").body;
    assert!(
        open.contains("0 -> /dev/null") && !open.contains("socket:") && !open.contains("memfd"),
        "{open}"
    );
    assert!(!open.contains("fixture-cluster"), "{open}");

    let child = server.get("/child/server").body;
    assert_ne!(
        server.logged(&format!("supervisor (pid {child}) listening on ")),
        server.address().to_string()
    );
}
