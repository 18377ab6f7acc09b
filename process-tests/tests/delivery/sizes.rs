use crate::*;

fn limited(largest: usize) -> Collector {
    let collector = Collector::start();
    collector.received.change(|received| received.largest = Some(largest));
    collector
}

fn chatter(collector: &Collector) -> usize {
    let has_bulk = |record: &&LogRecord| record.attributes.iter().any(|attribute| attribute.key == "bulk");
    collector.received.change(|received| received.logs.iter().filter(has_bulk).count())
}

/// Sends 2.4 MB of spans and of log records, and a note. Gives how many requests were refused.
fn deliver_bulk(collector: &Collector, protocol: &str) -> usize {
    let launch = fixture("log_layer", collector).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
    let mut server = launch.env("OTEL_BLRP_SCHEDULE_DELAY", 600_000).set("service_timeout", 1).start();
    let mut client = server.connect();
    let traces: Vec<_> = (0..300).map(|_| client.get("/chatty/8000").unwrap().trace_id).collect();
    let noted = time_out(&server);
    assert!(server.stop().success());

    assert!(traces.iter().all(|trace| collector.spans(trace).len() == 1), "{}", server.log());
    assert_eq!(chatter(collector), 300);
    assert_eq!(collector.server_span(&noted).get("error.type"), "timeout");
    note_record(collector, &noted);
    collector.received.change(|received| received.too_large)
}

#[test]
fn no_batch_passes_one_mebibyte() {
    assert_eq!(deliver_bulk(&limited(1 << 20), "http/protobuf"), 0);
}

#[test]
fn a_batch_that_is_refused_for_its_size_is_split() {
    for protocol in PROTOCOLS {
        assert_ne!(deliver_bulk(&limited(100_000), protocol), 0);
    }
}

#[test]
fn a_huge_span_or_log_record_loses_only_its_bulk() {
    for (protocol, largest) in [("grpc", 4 << 20), ("http/protobuf", 50_000)] {
        let collector = limited(largest);
        let mut server =
            fixture("log_layer,no_log", &collector).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol).start();
        let ordinary = server.get("/chatty/5000000").trace_id;
        let noted = server.get("/bulky/5000000/600000").trace_id;
        let span = collector.server_span(&noted);
        assert_eq!((span.get("error.type"), span.get("lastwords.truncated")), ("timeout", "true"));
        assert!(span.get("bulk").starts_with("xxx") && span.event("exception").is_some());

        assert!(server.stop().success());
        assert_eq!(collector.server_span(&ordinary).get("lastwords.truncated"), "true");
        assert_eq!(chatter(&collector), 1);
    }
}
