//! Notes for the endings that are not a timeout.

use std::{thread, time::Duration};

use crate::{open_spans::assert_interrupted_once, *};

#[test]
fn panic_is_answered_500_and_noted_with_its_message_and_place() {
    let collector = Collector::start();
    let mut server =
        fixture("panic_hook", &collector).set("service_timeout", 600).set("term_on_timeout", 1).start();
    let mut client = server.connect();
    let reply = client.get("/panic").unwrap();
    assert_eq!(reply.status, 500);
    assert!(!reply.body.contains("user") && !reply.body.contains(".rs"));
    assert_eq!(client.get("/timeouts").unwrap().body, "0");
    server.stop();

    let span = collector.server_span(&reply.trace_id);
    assert_noted(&span, "panic", "panic");
    assert!(stack(&span).starts_with("at "), "the panic machinery is noise");
    let message = &span.event("exception").unwrap()["exception.message"];
    assert!(message.contains("no such\nuser") && message.contains(&marked("panic")[0]), "{message}");
    assert!(server.logged("panic: GET /panic").contains("no such\\nuser"));
    assert_interrupted_once(&collector, &reply.trace_id);
}

#[test]
fn request_cut_by_the_drain_is_answered_and_noted() {
    for route in ["wait", "block"] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let mut server =
            fixture("", &collector).set("service_timeout", 600).set("drain_timeout", 0.3).start();
        let (mut client, trace_id) = send(&server, &gate.path(route));
        let _held = gate.hold();

        assert!(server.stop().success());
        assert_eq!(client.read().unwrap().status, 503);
        assert_noted(&collector.server_span(&trace_id), "shutdown", route);
        assert_interrupted_once(&collector, &trace_id);
    }
}

#[test]
fn client_that_gives_up_after_a_second_leaves_a_note_whatever_the_sampler_says() {
    for options in ["", "layer_alone"] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let launch = fixture(options, &collector).env("OTEL_TRACES_SAMPLER", "always_off");
        let server = launch.set("service_timeout", 600).start();
        let (client, trace_id) = send(&server, &gate.path("wait"));
        let _held = gate.hold();
        // The request's age is the condition under test.
        thread::sleep(Duration::from_millis(1100));
        drop(client);

        assert_noted(&collector.server_span(&trace_id), "cancelled", "wait");
        assert!(server.logged("cancelled: GET /wait/").contains(&trace_id));
        assert_eq!(server.get("/timeouts").body, "0");
    }
}

#[test]
fn client_that_leaves_sooner_ends_its_spans_and_is_not_logged() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let launch = fixture("", &collector).env("OTEL_BSP_SCHEDULE_DELAY", 10);
    let mut server = launch.set("service_timeout", 600).start();
    // On a busy machine, a second may pass before the server sees the client go.
    let span = eventually("a request that ends within a second", || {
        let (client, trace_id) = send(&server, &gate.path("wait"));
        let _held = gate.hold();
        drop(client);
        Some(collector.server_span(&trace_id)).filter(|span| span.end - span.start < 900_000_000)
    });
    server.stop();

    assert_eq!(
        (span.get("error.type"), span.is_error, span.get("code.line.number")),
        ("cancelled", false, "")
    );
    assert_eq!(collector.spans(&span.trace_id).len(), 4);
    assert!(!server.log().contains(&span.trace_id));
}
