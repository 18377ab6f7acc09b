//! Who may read the pages.

use crate::*;

/// Asserts the status of all three pages, on the probes' port and on the application's.
#[track_caller]
fn assert_answers(server: &Server, headers: &str, status: u16) {
    for address in [server.probes(), admin(server)] {
        for page in ["/status", "/stacks", "/notes"] {
            let reply = raw(address, &format!("GET {page} HTTP/1.1\r\n{headers}"));
            assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{headers}: {reply}");
        }
    }
}

#[test]
fn pages_answer_under_this_machines_names_only() {
    let server = service().start();
    for host in ["127.0.0.1:80", "[::1]:80", "LocalHost:80", "localhost.", "app.localhost", "web-1"] {
        assert_answers(&server, &format!("host: {host}"), 200);
    }
    for host in ["shop.example", "localhost.shop.example:80", "127.0.0.1.shop.example", "example.", "a b"] {
        assert_answers(&server, &format!("host: {host}"), 403);
    }
    let absolute = raw(server.probes(), "GET http://shop.example/stacks HTTP/1.1\r\nhost: localhost");
    assert!(absolute.starts_with("HTTP/1.1 403") && absolute.contains("status_hosts"), "{absolute}");
    for probe in ["/livez", "/readyz"] {
        let reply = raw(server.probes(), &format!("GET {probe} HTTP/1.1\r\nhost: shop.example"));
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    }
}

#[test]
fn cors_layer_does_not_open_the_pages_to_other_sites() {
    let server = service().start();
    for (origin, status) in [("https://shop.example", 403), ("null", 403), ("http://localhost:5173", 200)] {
        assert_answers(&server, &format!("host: localhost\r\norigin: {origin}"), status);
    }
}

#[test]
fn forwarded_request_needs_status_public_and_its_host_status_hosts() {
    let forwarded = |host: &str| format!("host: {host}\r\nx-forwarded-for: 192.0.2.1");
    assert_answers(&service().start(), &forwarded("localhost"), 403);

    let public = || service().set("status_public", true);
    let server = public().set("status_hosts", " Ops.Example:8443, https://other.example/ ").start();
    for (host, status) in [("ops.example", 200), ("other.example:80", 200), ("shop.example", 403)] {
        assert_answers(&server, &forwarded(host), status);
    }
    assert_answers(&public().set("status_hosts", "*").start(), &forwarded("shop.example"), 200);
}
