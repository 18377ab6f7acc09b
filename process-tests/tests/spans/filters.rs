//! The telemetry's layer beside a log layer, however the two are filtered.

use crate::*;

const REQUESTS: usize = 5;
const FILTERS: [&str; 3] = ["info", "info,fixture_spans=debug", "debug"];
const SUBSCRIBERS: [&str; 6] =
    ["ours-first", "ours-last", "global-first", "global-last", "with-logs", "each-filtered"];

/// Makes payments, checks the log, and returns their trace ids once the server has stopped.
fn pay(launch: Launch, subscriber: &str, filter: &str) -> Vec<String> {
    let mut server = launch.env("SUBSCRIBER", subscriber).env("LOG", filter).start();
    let trace_ids = (0..REQUESTS).map(|_| get(&server, "/pay", true)).collect();
    server.stop();

    let log = server.log();
    let debug_lines = if filter == "info" { 0 } else { REQUESTS };
    assert_eq!(
        ["payment declined", "refunded", "card read", "lacks"].map(|text| log.matches(text).count()),
        [REQUESTS, REQUESTS, debug_lines, 0],
        "{subscriber} at {filter}"
    );
    trace_ids
}

fn nothing_is_lost_or_leaked(launch: impl Fn(&Collector) -> Launch) {
    let filtered = SUBSCRIBERS.into_iter().flat_map(|subscriber| FILTERS.map(|filter| (subscriber, filter)));
    for (subscriber, filter) in filtered.chain([("unfiltered", "trace")]) {
        let collector = Collector::start();
        for trace_id in pay(launch(&collector), subscriber, filter) {
            assert_eq!(children(&collector, &trace_id), ["refunding"], "{subscriber} at {filter}");
            let (server, child) = (collector.server_span(&trace_id), collector.span(&trace_id, "refunding"));
            assert_eq!(child.parent_id, server.span_id, "{subscriber} at {filter}");
            let events: Vec<_> = server.events.iter().chain(&child.events).map(|(name, _)| name).collect();
            // That subscriber filters out the `tracing` span on which the first event would be.
            let expected = &["payment declined", "refunded"][usize::from(subscriber == "each-filtered")..];
            assert_eq!(events, expected, "{subscriber} at {filter}");
        }
    }
}

#[test]
fn check_for_debug_output_costs_no_layer_anything() {
    nothing_is_lost_or_leaked(fixture);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sqlx_query_costs_no_layer_anything() {
    let postgres = Postgres::start();
    nothing_is_lost_or_leaked(|collector| fixture(collector).env("DATABASE_URL", postgres.url()));
}

#[test]
fn disabled_telemetry_costs_the_log_nothing() {
    for subscriber in ["ours-first", "ours-last", "global-first"] {
        for filter in FILTERS {
            pay(Launch::example("fixture-spans").env("OTEL_SDK_DISABLED", true), subscriber, filter);
        }
    }
}

#[test]
fn debug_output_is_exported_when_asked_for() {
    let collector = Collector::start();
    let mut server = fixture(&collector).env("EXPORT", "info,fixture_spans=debug").start();
    let trace_id = get(&server, "/pay", true);
    server.stop();

    assert_eq!(collector.span(&trace_id, "private").event("card read").unwrap()["card"], "4111");
    assert!(collector.server_span(&trace_id).event("payment declined").is_some());
}

#[test]
fn missing_layer_is_reported() {
    let server = fixture(&Collector::start()).env("SUBSCRIBER", "ours-missing").env("LOG", "info").start();
    server.logged("subscriber lacks Telemetry::layer");
}
