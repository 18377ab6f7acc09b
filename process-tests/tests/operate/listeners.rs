//! `also_listen` and `serve_on`.

use std::io::BufRead;

use crate::*;

fn admin_worker(server: &Server) -> u32 {
    get_with(admin(server), "/admin", &[]).body.parse().unwrap()
}

#[test]
fn each_listener_has_its_own_routes_and_the_handle_knows_both_addresses() {
    for workers in [0, 1] {
        let mut server = service().set("workers", workers).start();
        assert_eq!(admin_worker(&server), server.worker());
        assert_eq!((server.get("/admin").status, get_with(admin(&server), "/pid", &[]).status), (404, 404));
        assert_eq!(
            server.get("/addresses").body,
            format!("Some({}) Some({})", server.address(), admin(&server))
        );
        assert!(server.stop().success());
        assert!(!server.log().contains("does not call with_env"));
    }
}

#[test]
fn second_listener_loses_no_request_to_hup_and_outlives_a_kill() {
    let server = service().start();
    let load = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            admin_worker(&server);
        }
    };
    under_load(&[&load], || {
        for _ in 0..3 {
            let old = server.worker();
            server.signal(Signal::HUP);
            server.replaced(old);
        }
    });
    let old = server.worker();
    signal(old, Signal::KILL);
    assert_eq!(server.replaced(old), admin_worker(&server));
}

#[test]
fn request_on_the_second_listener_has_its_deadline_and_holds_the_drain() {
    let mut server = service().set("service_timeout", 3).start();
    let mut client = Client::connect(admin(&server)).unwrap();
    client.get("/admin").unwrap();
    client.send("GET", "/nap", &[]).unwrap();
    server.signal(Signal::TERM);
    assert_eq!(client.read().unwrap().status, 503);
    server.logged("timeout: GET /nap timed out");
    assert!(server.exit().success());
}

#[test]
fn second_listener_has_a_wrap_of_its_own() {
    let server = service().env("WRAP_ADMIN", 1).start();
    let (mut client, mut greeting) = (Client::connect(admin(&server)).unwrap(), String::new());
    client.stream.read_line(&mut greeting).unwrap();
    assert_eq!((&*greeting, client.get("/admin").unwrap().status), ("wrapped\n", 200));
}

#[test]
fn mistakes_in_listeners_stop_the_start_and_are_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (variable, value, message) in [
        ("SERVE_ON", "admni", r#"serve_on("admni") has no also_listen"#),
        ("SERVE_ON", "admin admin", r#"serve_on("admin") was called twice"#),
        ("ADMIN", "9000", r#"also_listen admin="9000": expected host:port"#),
        ("ADMIN", &taken.local_addr().unwrap().to_string(), "(also_listen admin): Address"),
    ] {
        let mut server = service().env(variable, value).spawn();
        assert!(!server.exit().success());
        server.logged(message);
    }
    service().env("SERVE_ON", "").start().logged(r#"nothing is served on the listener "admin""#);
}

#[test]
fn timeout_response_echoes_the_origin_also_for_a_blocked_handler() {
    let server = service().set("service_timeout", 0.3).start();
    for (path, origin) in [("/nap", "https://one.example"), ("/block", "https://two.example")] {
        let reply = get_with(server.address(), path, &[("origin", origin)]);
        assert_eq!((reply.status, &*reply.body), (503, "try again"));
        assert_eq!(reply.header("access-control-allow-origin"), Some(origin));
    }
}
