use crate::{NAP, support::*};

#[test]
fn server_span_follows_the_conventions_and_holds_the_handler() {
    let collector = Collector::start();
    let mut server = Launch::example("sleepy").exporting(&collector).start();
    let mut client = server.connect();
    client
        .send("GET", "/context?token=secret", &[("user-agent", "tester"), ("connection", "close")])
        .unwrap();
    let reply = client.read().unwrap();
    server.stop();

    let span = collector.server_span(&reply.trace_id);
    assert_eq!(reply.body, format!("00-{}-{}-01", span.trace_id, span.span_id));
    assert!(span.event("looking around").is_some() && !span.is_error);
    let mut attributes: Vec<_> =
        span.attributes.iter().map(|(key, value)| format!("{key}={value}")).collect();
    attributes.sort();
    assert_eq!(
        attributes.join(" "),
        "client.address=127.0.0.1 http.request.method=GET http.response.status_code=200 http.route=/context \
         network.protocol.version=1.1 server.address=test url.path=/context url.scheme=http \
         user_agent.original=tester"
    );
}

#[test]
fn malformed_traceparent_starts_a_new_trace() {
    let collector = Collector::start();
    let server = Launch::example("sleepy").exporting(&collector).start();
    let id = "0af7651916cd43dd8448eb211c80319c";
    for header in [
        "garbage".to_owned(),
        format!("00-{}-{CALLER_SPAN}-01", &id[1..]),
        format!("00-{id}-0000000000000000-01"),
        format!("00-{}-{CALLER_SPAN}-01", id.to_uppercase()),
        format!("ff-{id}-{CALLER_SPAN}-01"),
    ] {
        let mut client = server.connect();
        client.send("GET", "/context", &[("traceparent", &header)]).unwrap();
        let sent = client.read().unwrap().body;
        assert!(sent.len() == 55 && !sent.contains(&id[1..]), "{header} gave {sent}");
    }
}

#[test]
fn disabled_sdk_exports_nothing_and_the_note_is_still_logged() {
    let collector = Collector::start();
    let launch = Launch::example("sleepy").exporting(&collector).env("OTEL_SDK_DISABLED", "TRUE");
    let mut server = launch.set("service_timeout", 0.3).start();
    let reply = server.get(NAP);
    server.stop();

    assert!(server.logged("timeout: GET /sleepy").contains(&reply.trace_id));
    assert_eq!(collector.received.change(|it| it.attempts + it.metrics.len() + it.logs.len()), 0);
}

#[test]
fn unsampled_slow_request_whose_client_leaves_keeps_its_note() {
    let collector = Collector::start();
    let launch = Launch::example("sleepy").exporting(&collector).env("OTEL_TRACES_SAMPLER", "always_off");
    let server = launch.set("slow_after", "1ms").start();
    let mut client = server.connect();
    let trace_id = client.send("GET", NAP, &[]).unwrap();
    // Long enough to be slow, and over before the first stack has been symbolized.
    assert_eq!(server.get("/sleepy?nap_seconds=0.05").status, 200);
    drop(client);

    let span = collector.server_span(&trace_id);
    assert_eq!(span.get("error.type"), "cancelled");
    assert!(span.event("lastwords.slow").is_some(), "{span:?}");
}
