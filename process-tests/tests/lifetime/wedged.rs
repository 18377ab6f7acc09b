//! Tasks that are not followed block every thread of the runtime.

use process_tests::Client;

use crate::{assert_note, site::*};

/// Returns once no thread is left, with connections that were accepted before.
fn wedge(site: &Site, count: usize) -> Vec<Client> {
    let mut clients: Vec<_> = (0..count).map(|_| site.server.connect()).collect();
    for client in &mut clients {
        client.get("/pid").unwrap();
    }
    let mut wedging = site.server.connect();
    wedging.send("GET", "/wedge", &[]).unwrap();
    site.server.logged("wedged");
    clients
}

#[track_caller]
fn assert_refused(site: &Site, mut client: Client, trace: &str) {
    assert_eq!(client.read().unwrap().status, 503);
    let span = site.collector.server_span(trace);
    assert_note(&span, "refused", "");
    assert_eq!((span.get("url.path"), span.get("http.response.status_code")), ("/pid", "503"));
}

#[test]
fn unread_requests_get_a_503_and_a_note_and_the_rest_are_counted() {
    let site = Site::start("run", |it| it.set("stuck_timeout", 2));
    let mut http2 = site.server.connect();
    let mut clients = wedge(&site, 21);
    let mut idle = clients.pop().unwrap();
    http2.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    let traces: Vec<_> = clients.iter_mut().map(|client| client.send("GET", "/pid", &[]).unwrap()).collect();

    for (client, trace) in clients.into_iter().zip(traces) {
        assert_refused(&site, client, &trace);
    }
    assert_eq!(idle.read_rest(), "");
    site.server.logged("cuts its drain, with at least 20 ");
    site.server.logged("refused 20 requests that no thread had read, and could not answer 1 connections");
}

#[test]
fn backlog_is_left_to_a_successor() {
    let site = Site::start("run", |it| it.set("stuck_timeout", 1));
    wedge(&site, 1);
    assert_eq!(site.server.get("/pid").status, 200);
}

#[test]
fn backlog_is_refused_when_the_whole_server_stops() {
    for workers in [0, 1] {
        let site = Site::start("run", |it| it.set("stuck_timeout", 2).set("workers", workers));
        wedge(&site, 1);
        let mut clients: Vec<_> = (0..20).map(|_| site.server.connect()).collect();
        let traces: Vec<_> = clients.iter_mut().map(|it| it.send("GET", "/pid", &[]).unwrap()).collect();
        site.server.signal(process_tests::Signal::TERM);

        for (client, trace) in clients.into_iter().zip(traces) {
            assert_refused(&site, client, &trace);
        }
        site.server.logged("refused 20 requests that no thread had read, and could not answer 0 connections");
    }
}
