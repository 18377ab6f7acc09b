//! Nothing that an application or an operator sets up may suppress a note.

use crate::{open_spans::assert_interrupted_once, *};

/// Checks for one log record of the timeout, with its trace id and line.
#[track_caller]
fn assert_logged_once(server: &mut Server, reply: &Reply) {
    server.stop();
    let log = server.log();
    assert_eq!(log.matches(&format!("trace_id={}", reply.trace_id)).count(), 1);
    let record = log.split_once(&format!("trace_id={}", reply.trace_id)).unwrap().1;
    let mut frames = record.lines().skip(1).take_while(|line| line.starts_with("    "));
    assert!(frames.any(|line| line.contains(&marked("wait")[0])));
}

#[test]
fn note_is_exported_and_logged_whatever_is_filtered_sampled_or_limited() {
    let limits = [("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "0"), ("OTEL_SPAN_EVENT_COUNT_LIMIT", "0")];
    for (options, variables) in [
        ("", &[][..]),
        ("", &[("OTEL_TRACES_SAMPLER", "always_off")]),
        ("current_thread", &[("RUST_LOG", "off")]),
        ("layer_alone", &[("RUST_LOG", "off")]),
        ("", &limits),
        ("", &[("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")]),
        ("no_subscriber", &[]),
        ("own_provider", &[("OTEL_TRACES_SAMPLER", "always_off")]),
    ] {
        println!("{options} {variables:?}");
        let (collector, gate) = (Collector::start(), Gate::new());
        let launch =
            variables.iter().fold(fixture(options, &collector), |it, (name, value)| it.env(name, value));
        let mut server = launch.start();
        let reply = server.get(&gate.path("crowded"));

        let span = collector.server_span(&reply.trace_id);
        assert_noted(&span, "timeout", "wait");
        assert_eq!((span.parent_id.as_str(), span.get("http.route")), (CALLER_SPAN, "/crowded/{gate}"));
        assert_logged_once(&mut server, &reply);
        assert_eq!(collector.spans(&reply.trace_id).len(), 1);
    }
}

#[test]
fn note_is_exported_when_the_caller_did_not_sample() {
    let (collector, trace_id) = (Collector::start(), new_trace_id());
    let server = fixture("", &collector).start();
    let mut client = server.connect();
    client.send("GET", "/timer", &[("traceparent", &format!("00-{trace_id}-{CALLER_SPAN}-00"))]).unwrap();

    assert_noted(&collector.server_span(&trace_id), "timeout", "timer");
}

#[test]
fn note_is_logged_without_telemetry_or_when_a_span_processor_panics() {
    for options in ["no_telemetry", "no_telemetry,no_subscriber", "own_provider,faulty_processor"] {
        let (collector, gate) = (Collector::start(), Gate::new());
        let mut server = fixture(options, &collector).start();
        let reply = server.get(&gate.path("wait"));
        assert_logged_once(&mut server, &reply);
    }
}

#[test]
fn own_provider_and_exporter_get_the_note_and_the_open_spans() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let mut server = fixture("own_provider", &collector).set("term_on_timeout", 1).start();
    let reply = server.get(&gate.path("wait"));
    server.exit();

    let span = collector.server_span(&reply.trace_id);
    assert_noted(&span, "timeout", "wait");
    assert_eq!(span.resource["service.name"], "my-own");
    assert_interrupted_once(&collector, &reply.trace_id);
}

#[test]
fn own_exporter_gets_the_note_of_a_killed_worker() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let mut server =
        fixture("own_provider", &collector).set("workers", 1).set("service_timeout", 600).start();
    let worker = server.worker();
    let (_client, trace_id) = send(&server, &gate.path("wait"));
    let _held = gate.hold();
    signal(worker, Signal::KILL);

    let span = collector.server_span(&trace_id);
    assert_eq!((span.get("error.type"), span.get("lastwords.worker.exit")), ("worker_died", "SIGKILL"));
    assert_eq!(span.resource["service.name"], "my-own");
    assert_eq!(span.resource["process.pid"], worker.to_string());
    server.stop();
    assert_eq!(collector.span(&trace_id, "inner").get("lastwords.interrupted"), "true");
    assert_eq!(collector.spans(&trace_id).len(), 4);
}

#[test]
fn storm_caps_stacks_and_records_but_not_spans_or_the_timeout_that_retires() {
    const STORM: usize = 400;
    let collector = Collector::start();
    let mut server = fixture("", &collector).set("service_timeout", 2).set("term_on_timeout", STORM).start();
    let clients: Vec<_> = (0..STORM).map(|_| send(&server, "/timer").0).collect();
    clients.into_iter().for_each(|mut client| assert_eq!(client.read().unwrap().status, 503));
    server.exit();

    let mut notes = collector.received.change(|it| it.spans.clone());
    notes.retain(|span| span.get("error.type") == "timeout");
    assert_eq!(notes.len(), STORM);
    // The caps are per second, and a busy machine spreads the storm over more of them.
    let ends = || notes.iter().map(|span| span.end);
    let seconds = ((ends().max().unwrap() - ends().min().unwrap()) / 1_000_000_000) as usize + 2;
    let (capped, stacks): (Vec<_>, Vec<_>) =
        notes.iter().partition(|span| stack(span).contains("stack: left out"));
    assert!(stacks.len() <= 50 * seconds + 16, "{} stacks in {seconds} s", stacks.len());
    assert!(capped.iter().any(|span| stack(span).contains("many requests failed in the same second")));

    let log = server.log();
    let logged = log.matches("timeout: GET /timer").count();
    let counts =
        log.lines().filter_map(|line| line.split_once(" more notes were left out")?.0.rsplit(' ').next());
    let left_out: usize = counts.map(|count| count.parse::<usize>().unwrap()).sum();
    assert!(left_out > 0 && logged + left_out == STORM, "{logged} logged, {left_out} left out");

    let last = notes.iter().find(|span| span.get("lastwords.timeout.count") == STORM.to_string()).unwrap();
    assert_noted(last, "timeout", "timer");
    assert!(log.contains(&last.trace_id));
}
