use crate::{rig::*, support::*};

fn attempts(collector: &Collector) -> usize {
    collector.received.change(|received| received.attempts)
}

#[test]
fn what_a_retiring_worker_cannot_deliver_the_supervisor_delivers_later_and_once() {
    for trouble in [None, Some(Behaviour::Hang), Some(Behaviour::Status(429)), Some(Behaviour::Status(503))] {
        let mut collector = Collector::down();
        if let Some(trouble) = trouble {
            collector.behave(trouble);
            collector.come_up();
        }
        let launch = fixture().exporting(&collector).env("OTEL_BSP_EXPORT_TIMEOUT", 2000);
        let mut server =
            launch.set("service_timeout", 0.3).set("term_on_timeout", 1).set("flush_timeout", 0.5).spawn();
        let (old, reply) = (server.settled(1, &[])[0], server.get(NAP));
        assert_eq!(reply.status, 503);
        server.logged(&format!("(pid {old}) is gone (exit status 0): threshold"));
        assert_eq!(server.get("/hello").status, 200);
        assert!(collector.spans(&reply.trace_id).is_empty());

        match trouble {
            Some(_) => collector.behave(Behaviour::Accept),
            None => collector.come_up(),
        }
        let span = collector.server_span(&reply.trace_id);
        assert_eq!((span.get("error.type"), &span.resource["process.pid"]), ("timeout", &old.to_string()));
        assert!(span.get("code.file.path").ends_with("routes.rs"));
        assert!(server.stop().success());
        assert_eq!(collector.spans(&reply.trace_id).len(), 3, "{trouble:?}");
    }
}

#[test]
fn hung_collector_delays_no_request_or_replacement() {
    let collector = Collector::start();
    collector.behave(Behaviour::Hang);
    let launch = fixture().exporting(&collector).env("OTEL_BSP_EXPORT_TIMEOUT", 600_000);
    let server = launch.env("OTEL_EXPORTER_OTLP_TIMEOUT", 600_000).set("flush_timeout", 600).start();
    let old = server.worker();
    server.get("/panic");
    until("the export", || attempts(&collector) == 1);
    assert!((0..100).all(|_| server.worker() == old));

    server.signal(Signal::HUP);
    until("the flush", || server.members().contains(&(0, old, "exiting".to_owned())));
    assert_ne!(server.worker(), old);
}

#[test]
fn hung_collector_holds_a_stop_for_flush_timeout_only_and_the_loss_is_counted() {
    let collector = Collector::start();
    collector.behave(Behaviour::Hang);
    let launch = fixture().exporting(&collector).env("OTEL_BSP_EXPORT_TIMEOUT", 600_000);
    let launch = launch.env("OTEL_EXPORTER_OTLP_TIMEOUT", 600_000).set("stop_timeout", 600);
    let mut server = launch.set("flush_timeout", 0.5).start();
    server.get("/sleepy?nap_seconds=0");

    assert!(server.stop().success());
    assert_eq!(server.logged("left by workers: "), "0 spans delivered, 4 not delivered");
}

#[test]
fn spans_that_the_collector_rejects_are_counted_and_not_sent_again() {
    for (behaviour, why, tally) in [
        (Behaviour::Reject(1), "rejected 1 spans: not to my taste", "3 spans delivered, 1 not delivered"),
        (Behaviour::Status(400), "refused a batch", "0 spans delivered, 4 not delivered"),
    ] {
        let collector = Collector::start();
        collector.behave(behaviour);
        let mut server = fixture().exporting(&collector).start();
        server.get("/sleepy?nap_seconds=0");

        assert!(server.stop().success());
        server.logged(why);
        assert!(server.logged("exits: SIGTERM; ").starts_with(tally));
        assert_eq!(attempts(&collector), 1);
    }
}

#[test]
fn full_queue_gives_up_ordinary_spans_counts_them_and_keeps_the_note() {
    let mut collector = Collector::down();
    let launch = fixture().exporting(&collector).env("OTEL_BSP_MAX_QUEUE_SIZE", 10);
    let mut server = launch.start();
    let (worker, mut client) = (server.worker(), server.connect());
    assert!((0..48).all(|_| client.get("/hello").unwrap().status == 200));
    until("the count", || server.times_logged(" spans were given up") > 0);
    let (_held, trace) = server.begin("hold", &[]);
    signal(worker, Signal::KILL);
    server.replaced(worker);

    collector.come_up();
    assert_eq!(collector.server_span(&trace).get("error.type"), "worker_died");
    assert!(server.stop().success());
    assert!(
        collector.received.change(|it| it.spans.iter().filter(|span| span.name == "GET /hello").count())
            <= 10
    );
}
