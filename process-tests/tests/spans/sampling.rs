//! What is exported of a request that is sampled, and of one that is not.

use crate::*;

/// The fixture on lastwords' tracer provider, or on one of its own.
fn on_provider(own: bool, collector: &Collector) -> Launch {
    if own { fixture(collector).env("OWN_PROVIDER", 1) } else { fixture(collector) }
}

#[test]
fn timeout_has_its_whole_trace_and_an_unsampled_success_has_none() {
    for own in [false, true] {
        let collector = Collector::start();
        let mut server = on_provider(own, &collector).set("service_timeout", 1).start();
        let fine = get(&server, "/steps/2/return", false);
        let hung = [false, true].map(|sampled| send(&server, "/steps/2/hang", sampled));
        let hung = hung.map(|(mut client, trace_id)| (client.read().unwrap().status, trace_id));
        server.stop();

        assert!(collector.spans(&fine).is_empty());
        for (status, trace_id) in hung {
            assert_eq!(status, 503);
            assert_eq!(children(&collector, &trace_id), ["last", "step", "step"]);
            let request = collector.server_span(&trace_id);
            assert_eq!((request.get("url.scheme"), request.get("server.address")), ("http", "test"));
            let [step, last] = ["step", "last"].map(|name| collector.span(&trace_id, name));
            assert_eq!((&step.parent_id, &last.parent_id), (&request.span_id, &request.span_id));
            assert_eq!(
                (step.is_error, step.get("number"), &*step.event("read").unwrap()["rows"]),
                (false, "0", "3")
            );
            assert_eq!(
                ["lastwords.interrupted", "state", "progress"].map(|key| last.get(key)),
                ["true", "set again", "3"]
            );
            assert!(last.event("waiting").is_some());
        }
    }
}

#[test]
fn unsampled_slow_request_has_its_whole_trace() {
    let collector = Collector::start();
    let mut server = fixture(&collector).set("slow_after", 0.3).start();
    let (mut client, trace_id) = send(&server, "/steps/2/wait", false);
    server.logged("slow: GET /steps");
    collector.span(&trace_id, "step");
    server.get("/release");
    assert_eq!(client.read().unwrap().status, 200);
    server.stop();

    assert_eq!(children(&collector, &trace_id), ["last", "step", "step"]);
    assert_eq!(collector.server_span(&trace_id).get("lastwords.slow"), "true");
    assert!(collector.spans(&trace_id).iter().all(|span| !span.is_error));
}

#[test]
fn note_counts_the_spans_that_were_too_many_to_keep() {
    let collector = Collector::start();
    let mut server = fixture(&collector).set("service_timeout", 3).start();
    let trace_id = get(&server, "/steps/2000/hang", false);
    server.stop();

    let left_out: usize = collector.server_span(&trace_id).get("lastwords.spans_left_out").parse().unwrap();
    server.logged(&format!("{left_out} spans were left out"));
    let steps: Vec<_> = collector.spans(&trace_id).into_iter().filter(|span| span.name == "step").collect();
    assert_eq!(steps.len() + left_out, 2000);
    assert!(["0", "1999"].iter().all(|number| steps.iter().any(|step| step.get("number") == *number)));
}

#[test]
fn sampled_span_is_exported_while_its_request_runs_on() {
    let collector = Collector::start();
    let launch = fixture(&collector).env("OTEL_BSP_SCHEDULE_DELAY", 10);
    let server = launch.set("service_timeout", "off").start();
    let (_client, trace_id) = send(&server, "/steps/1/hang", true);
    collector.span(&trace_id, "step");
}

#[test]
fn spans_that_outlive_their_request_follow_the_sampler() {
    for (sampled, expected) in [(true, &["afterwards", "detached"][..]), (false, &[])] {
        let collector = Collector::start();
        let mut server = fixture(&collector).start();
        let trace_id = get(&server, "/detach", sampled);
        server.get("/release");
        server.logged("the task has ended");
        server.stop();

        assert_eq!(children(&collector, &trace_id), expected);
    }
}

#[test]
fn killed_worker_leaves_the_spans_of_an_old_unsampled_request() {
    let collector = Collector::start();
    let mut server = fixture(&collector).set("slow_after", 0.3).start();
    let (_client, trace_id) = send(&server, "/steps/0/hang", false);
    server.logged("slow: GET /steps");
    signal(server.worker(), Signal::KILL);

    let request = collector.server_span(&trace_id);
    assert_eq!((request.get("error.type"), request.get("url.scheme")), ("worker_died", "http"));
    assert_eq!(collector.span(&trace_id, "last").get("lastwords.interrupted"), "true");
    server.stop();
}

#[test]
fn applications_sampler_and_processor_see_the_spans() {
    let collector = Collector::start();
    let mut server = on_provider(true, &collector).start();
    let mut client = server.connect();
    let trace_id = client.send("GET", "/steps/1/return", &[("user-agent", "probe")]).unwrap();
    client.read().unwrap();
    drop(client);
    server.stop();

    let name = "GET /steps/{count}/{then}";
    let shown = server.logged(&format!("sampling {name} of {trace_id}:"));
    for attribute in
        ["url.scheme=http", "server.address=test", "client.address=127.0.0.1", "user_agent.original=probe"]
    {
        assert!(shown.contains(attribute), "{shown}");
    }
    for name in [name, "step", "last"] {
        server.logged(&format!("ended {name} of {trace_id}"));
        assert_eq!(collector.span(&trace_id, name).get("witnessed"), "true");
    }
}
