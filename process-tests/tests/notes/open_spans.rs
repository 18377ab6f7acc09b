//! The spans that were open at the deadline.

use crate::*;

/// Checks what the fixture's `in_spans` must have left, once its server has flushed.
#[track_caller]
pub fn assert_interrupted_once(collector: &Collector, trace_id: &str) {
    let mut names: Vec<_> =
        collector.spans(trace_id).into_iter().filter(|span| !span.is_server).map(|span| span.name).collect();
    names.sort();
    assert_eq!(names, ["finished", "inner", "outer"]);
    assert_eq!(collector.spans(trace_id).len(), 4);

    let server = collector.server_span(trace_id);
    let [finished, outer, inner] = ["finished", "outer", "inner"].map(|name| collector.span(trace_id, name));
    assert_eq!((finished.is_error, finished.get("lastwords.interrupted")), (false, ""));
    for (span, parent) in [(&outer, &server), (&inner, &outer)] {
        assert_eq!((span.is_error, span.get("lastwords.interrupted")), (true, "true"));
        assert_eq!((&span.parent_id, span.end), (&parent.span_id, server.end));
    }
    assert_eq!((outer.get("user"), inner.get("rows")), ("ada", "7"));
    assert_eq!(inner.event("asking").unwrap()["attempt"], "2");
}

#[test]
fn open_spans_are_exported_once_whether_or_not_the_handler_returns() {
    for (route, returns) in [("wait", false), ("block", false), ("block", true)] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let mut server = fixture("", &collector).set("threads", 1).set("drain_timeout", 0).start();
        let reply = server.get(&gate.path(route));
        let held = gate.hold();
        assert_noted(&collector.server_span(&reply.trace_id), "timeout", route);
        if returns {
            drop(held);
            // The only thread answers this, so the handler has returned.
            server.worker();
        }
        server.stop();

        assert_interrupted_once(&collector, &reply.trace_id);
    }
}

#[test]
fn other_request_in_the_same_trace_is_left_alone() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let mut server = fixture("", &collector).start();
    let (mut other, trace_id) = send(&server, &gate.path("exempt"));
    let held = gate.hold();

    let mut failing = server.connect();
    failing
        .send("GET", "/instrumented", &[("traceparent", &format!("00-{trace_id}-{CALLER_SPAN}-01"))])
        .unwrap();
    assert_eq!(failing.read().unwrap().status, 503);
    collector.span(&trace_id, "GET /instrumented");
    drop(held);
    assert_eq!(other.read().unwrap().status, 200);
    server.stop();

    let (mut failed, fine): (Vec<_>, Vec<_>) =
        collector.spans(&trace_id).into_iter().partition(|it| it.is_error);
    failed.sort_by_key(|span| span.is_server);
    assert_eq!(
        failed.iter().map(|span| &span.name).collect::<Vec<_>>(),
        ["instrumented", "GET /instrumented"]
    );
    assert_eq!(fine.len(), 4);
    assert!(fine.iter().all(|span| span.get("lastwords.interrupted").is_empty()));
}
