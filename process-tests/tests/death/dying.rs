use std::{thread, time::Duration};

use crate::{
    lines::{assert_at, freeze},
    rig::*,
    support::*,
};

/// The server span of a request whose worker died.
#[track_caller]
pub fn death_note(collector: &Collector, trace: &str, exit: &str, running: bool) -> Span {
    let span = collector.server_span(trace);
    assert_eq!((span.is_error, span.get("error.type")), (true, "worker_died"));
    assert_eq!((span.get("lastwords.worker.exit"), span.get("lastwords.worker.index")), (exit, "0"));
    assert_eq!(
        (span.get("lastwords.running"), span.parent_id.as_str()),
        (&*running.to_string(), CALLER_SPAN)
    );
    span
}

/// Sends a request that waits without ever being polled again.
pub fn nap(server: &Server) -> (Client, String) {
    let (before, mut client) =
        (server.status()["workers"][0]["in_flight"].as_u64().unwrap(), server.connect());
    let trace = client.send("GET", NAP, &[]).unwrap();
    until("the request", || server.status()["workers"][0]["in_flight"] == before + 1);
    (client, trace)
}

#[test]
fn killed_worker_leaves_every_span_open_or_finished_in_its_place() {
    let collector = Collector::start();
    let mut server = fixture().exporting(&collector).start();
    let (worker, answered) = (server.worker(), server.get("/sleepy?nap_seconds=0").trace_id);
    let ((_waiting, waiting), (_held, held)) = (server.begin("wait", &[]), server.begin("hold", &[]));
    signal(worker, Signal::KILL);
    assert_ne!(server.replaced(worker), worker);

    let blocked = death_note(&collector, &held, "SIGKILL", true);
    assert_eq!((blocked.name.as_str(), blocked.get("http.route")), ("GET /hold/{tag}", "/hold/{tag}"));
    assert_eq!(blocked.resource["process.pid"], worker.to_string());
    let request = collector.server_span(&waiting);
    let [outer, query, prepared] = ["outer", "query", "prepared"].map(|name| collector.span(&waiting, name));
    assert_eq!((&outer.parent_id, &query.parent_id), (&request.span_id, &outer.span_id));
    assert_eq!(query.get("table"), "naps");
    for open in [&outer, &query] {
        assert_eq!((open.is_error, open.get("lastwords.interrupted")), (true, "true"));
        assert!(request.start <= open.start && open.start < open.end && open.end == blocked.end);
    }
    assert_eq!((prepared.is_error, prepared.get("rows"), prepared.events.len()), (false, "3", 1));
    server.logged("open spans: outer, query");

    assert!(server.stop().success());
    assert_eq!([&answered, &waiting, &held].map(|trace| collector.spans(trace).len()), [3, 4, 2]);
    assert!(collector.spans(&answered).iter().all(|span| !span.is_error));
}

#[test]
fn each_way_of_dying_is_named_and_the_request_that_ran_is_marked() {
    let ways =
        [("abort", "SIGABRT"), ("segfault", "SIGSEGV"), ("overflow", "SIGABRT"), ("exit", "exit status 3")];
    for (how, exit) in ways {
        let collector = Collector::start();
        let server = through_shell(r#"ulimit -c 0; exec "$0""#).exporting(&collector).start();
        let (worker, (_napping, bystander), mut client) = (server.worker(), nap(&server), server.connect());
        assert_eq!(server.get("/panic").status, 500);
        let culprit = client.send("GET", &format!("/die/{how}"), &[]).unwrap();
        assert!(client.read().is_err());

        let span = death_note(&collector, &culprit, exit, true);
        assert!(span.event("exception").unwrap()["exception.message"].ends_with("running on a thread"));
        assert!(collector.span(&culprit, "dying").is_error);
        death_note(&collector, &bystander, exit, false);
        server.logged(&format!("(pid {worker}) is gone ({exit}): it died"));
        assert_ne!(server.worker(), worker);
    }
}

/// The fixture's hook aborts where `panic = "abort"` would: just after the hooks have run.
#[test]
fn panic_that_aborts_leaves_its_message_and_location() {
    let (collector, flags) = (Collector::start(), Flags::new(&["abort-on-panic"]));
    let server = flags.steer(through_shell(r#"ulimit -c 0; exec "$0""#)).exporting(&collector).start();
    let mut client = server.connect();
    let trace = client.send("GET", "/panic", &[]).unwrap();

    let span = death_note(&collector, &trace, "SIGABRT", true);
    assert!(span.event("exception").unwrap()["exception.message"].contains("woke up on the wrong side"));
    assert!(span.get("code.file.path").ends_with("routes.rs"));
    let source = include_str!("../../../examples/sleepy/routes.rs");
    let line = source.lines().nth(span.get("code.line.number").parse::<usize>().unwrap() - 1);
    assert!(line.unwrap().contains("panic!"));
}

#[test]
fn frozen_worker_is_killed_and_replaced_and_its_note_has_the_line() {
    let collector = Collector::start();
    let server = fixture().exporting(&collector).set("stuck_timeout", 2).start();
    let (worker, (_held, trace)) = (server.worker(), server.begin("hold", &[]));
    freeze(worker);

    assert_at(&death_note(&collector, &trace, "SIGKILL", true), "hold");
    server.logged(&format!("to replace pid {worker}: it was silent for stuck_timeout"));
    server.logged(&format!("(pid {worker}) is gone (SIGKILL): it was silent for stuck_timeout"));
    assert_ne!(server.worker(), worker);
}

#[test]
fn pause_of_the_whole_group_kills_nobody() {
    let mut server = fixture().set("workers", 2).set("stuck_timeout", 2).spawn();
    let workers = server.settled(2, &[]);
    server.signal_group(Signal::STOP);
    // The pause is the subject, so here a length of time is waited for.
    thread::sleep(Duration::from_secs(3));
    server.signal_group(Signal::CONT);

    assert_eq!(server.get("/sleepy?nap_seconds=0.5").status, 200);
    assert_eq!(server.settled(2, &[]), workers);
    assert!(server.stop().success());
    assert_eq!(server.times_logged("is gone (exit status 0): SIGTERM"), 2);
}

#[test]
fn unsampled_request_gets_its_server_span() {
    let (collector, trace) = (Collector::start(), new_trace_id());
    let mut server = fixture().exporting(&collector).start();
    let worker = server.worker();
    let _held = server.begin("hold", &[("traceparent", &format!("00-{trace}-{CALLER_SPAN}-00"))]);
    signal(worker, Signal::KILL);

    assert_eq!(death_note(&collector, &trace, "SIGKILL", true).name, "GET /hold/{tag}");
    assert!(server.stop().success());
    assert_eq!(collector.spans(&trace).len(), 1);
}

#[test]
fn without_telemetry_the_note_goes_to_the_log_and_to_status() {
    let flags = Flags::new(&["no-telemetry"]);
    let server = flags.fixture().start();
    let (worker, (_held, trace)) = (server.worker(), server.begin("hold", &[]));
    signal(worker, Signal::KILL);

    let note = server.logged("worker_died: GET /hold/");
    assert!(
        note.contains("(SIGKILL)") && note.contains("running on a thread") && note.contains(&trace),
        "{note}"
    );
    until("the note in /status", || server.status()["notes"][0]["trace_id"] == trace);
}

#[test]
fn request_that_has_had_its_note_gets_no_second_one_when_the_worker_dies() {
    let collector = Collector::start();
    let mut server =
        fixture().exporting(&collector).set("service_timeout", 0.5).set("stuck_timeout", 600).start();
    let (worker, (mut held, trace)) = (server.worker(), server.begin("hold", &[]));
    assert_eq!(held.read().unwrap().status, 503);
    collector.server_span(&trace);
    // Batches go one at a time, so a later note shows that this one was acknowledged.
    collector.server_span(&server.get(NAP).trace_id);
    signal(worker, Signal::KILL);
    server.replaced(worker);

    assert!(server.stop().success());
    let spans = collector.spans(&trace);
    assert_eq!((spans.len(), collector.server_span(&trace).get("error.type")), (2, "timeout"), "{spans:?}");
}

#[test]
fn long_values_are_cut_and_secrets_stay_out() {
    let collector = Collector::start();
    let server = fixture().exporting(&collector).start();
    let (worker, mut client, long) = (server.worker(), server.connect(), "z".repeat(20_000));
    let headers = [("user-agent", &*long), ("x-request-id", &long), ("cookie", "hunter2")];
    let trace = client.send("GET", &format!("/hold/{long}?password=hunter2"), &headers).unwrap();
    server.logged("holding z");
    signal(worker, Signal::KILL);

    let span = death_note(&collector, &trace, "SIGKILL", true);
    assert!(
        span.get("url.path").starts_with("/hold/zzz") && span.get("http.route") == "/hold/{tag}",
        "{span:?}"
    );
    assert!(!format!("{span:?}{}", server.logged("worker_died")).contains("hunter2"));
}

#[test]
fn recorder_is_as_large_as_asked_and_has_no_name() {
    let server = fixture().set("recorder_size", 1 << 20).start();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", server.worker())).unwrap();
    let mapping = maps.lines().find(|line| line.ends_with("/memfd:lastwords (deleted)")).unwrap();
    let mut bounds = mapping.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
    assert_eq!(end - start, 1 << 20);
}
