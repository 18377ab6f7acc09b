use crate::{NAP, support::*};

#[test]
fn nth_timeout_replaces_the_worker_and_every_trace_arrives_first() {
    for protocol in ["http/protobuf", "grpc"] {
        let collector = Collector::start();
        let launch =
            Launch::example("sleepy").exporting(&collector).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let server = launch.set("service_timeout", "300ms").set("term_on_timeout", 3).start();
        let first = server.worker();

        let mut replies = vec![server.get(NAP), server.get(NAP)];
        assert_eq!(server.worker(), first);
        replies.push(server.get(NAP));
        assert_ne!(server.replaced(first), first);

        for (count, reply) in (1..).zip(replies) {
            assert_eq!((reply.status, reply.body.as_str()), (503, "the request timed out\n"));
            let spans = collector.spans(&reply.trace_id);
            assert_eq!(spans.len(), 3, "{spans:?}");
            let span = collector.server_span(&reply.trace_id);
            assert_eq!((span.name.as_str(), span.parent_id.as_str()), ("GET /sleepy", CALLER_SPAN));
            assert_eq!((span.is_error, span.get("error.type")), (true, "timeout"));
            assert_eq!(span.get("lastwords.timeout.count"), count.to_string());
            assert_eq!(span.get("lastwords.timeout.budget"), "0.3");
            assert_eq!(span.resource["process.pid"], first.to_string());
        }
    }
}

#[test]
fn lone_worker_that_quits_by_itself_flushes_and_fails() {
    let collector = Collector::start();
    let launch = Launch::example("sleepy").exporting(&collector).set("workers", 0);
    let mut server = launch.set("service_timeout", 0.3).set("term_on_timeout", 1).start();
    let reply = server.get(NAP);

    assert_eq!(server.exit().code(), Some(1));
    assert_eq!(collector.spans(&reply.trace_id).len(), 3);
    assert!(server.log().trim_end().ends_with("exits: threshold; 4 spans delivered, 0 not delivered"));
}

#[test]
fn every_stop_signal_flushes_and_succeeds() {
    for workers in [0, 1] {
        for stop in [Signal::TERM, Signal::QUIT, Signal::INT] {
            let collector = Collector::start();
            let mut server = Launch::example("sleepy").exporting(&collector).set("workers", workers).start();
            let reply = server.get("/sleepy?nap_seconds=0");
            server.signal(stop);

            assert!(server.exit().success());
            assert_eq!(collector.spans(&reply.trace_id).len(), 3);
        }
    }
}

#[test]
fn last_line_counts_what_no_collector_took() {
    let collector = Collector::down();
    let mut server = Launch::example("sleepy").exporting(&collector).set("workers", 0).start();
    assert_eq!(server.get("/hello").body, "hello");

    assert!(server.stop().success());
    assert_eq!(server.logged("exits: SIGTERM; "), "0 spans delivered, 2 not delivered");
}

#[test]
fn layer_alone_examples_answer_flush_and_fail() {
    for name in ["axum_serve", "plain_hyper"] {
        let collector = Collector::start();
        let launch = Launch::example(name).exporting(&collector);
        let mut server = launch.set("service_timeout", 0.2).set("term_on_timeout", 1).spawn();
        let reply = server.get("/slow");

        assert_eq!((reply.status, reply.body.as_str()), (503, "the request timed out\n"));
        assert_eq!(server.exit().code(), Some(1));
        assert!(collector.spans(&reply.trace_id)[0].get("code.file.path").ends_with(&format!("{name}.rs")));
    }
}
