//! One server span, with the note on it, beside other instrumentation.

use crate::{fixture, support::*};

fn has_one_server_span(instrumentation: &str) {
    for (host, side) in [("axum", "OUTSIDE"), ("axum", "INSIDE"), ("run", "INSIDE")] {
        let collector = Collector::start();
        let launch = fixture(host).env(side, instrumentation).exporting(&collector);
        let mut server = launch.set("service_timeout", 0.3).start();
        let [fine, hung] = ["/pid", "/hang?token=secret"].map(|path| server.get(path).trace_id);
        server.stop();

        for id in [&fine, &hung] {
            let spans = collector.spans(id);
            let servers: Vec<_> = spans.iter().filter(|span| span.is_server).collect();
            assert_eq!(servers.len(), 1, "{host} {side}: {spans:#?}");
            assert_eq!(servers[0].parent_id, CALLER_SPAN, "{host} {side}");
            let has_parent =
                |span: &Span| span.is_server || spans.iter().any(|it| it.span_id == span.parent_id);
            assert!(spans.iter().all(has_parent), "{host} {side}: {spans:#?}");
        }
        let strays: Vec<_> = collector.received.change(|received| {
            let is_hang = |span: &&Span| span.is_server && span.get("error.type") == "timeout";
            received.spans.iter().filter(is_hang).map(|span| span.trace_id.clone()).collect()
        });
        assert_eq!(strays, [hung.as_str()], "{host} {side}");
        let span = collector.server_span(&hung);
        assert!(
            span.is_error && span.get("code.file.path").ends_with("routes.rs"),
            "{host} {side}: {span:#?}"
        );
        assert!(!format!("{span:?}").contains("secret"), "{host} {side}: {span:#?}");
        let all = collector.received.change(|received| format!("{:?}", received.spans));
        assert!(!all.contains("secret"), "{host} {side}: {all}");
        assert_eq!(collector.span(&hung, "hanging").get("lastwords.interrupted"), "true");
    }
}

#[test]
fn tower_https_trace_layer() {
    has_one_server_span("tower-http");
}

#[test]
fn axum_tracing_opentelemetry() {
    has_one_server_span("axum-tracing");
}

#[test]
fn opentelemetry_instrumentation_tower() {
    has_one_server_span("otel-tower");
}
