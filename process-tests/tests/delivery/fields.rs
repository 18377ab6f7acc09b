use crate::*;

#[test]
fn a_note_has_fields_in_a_json_log_and_in_its_otlp_record() {
    let collector = Collector::start();
    let server = fixture("json", &collector).spawn();
    let address = server.logged("listening on ");
    let address = address.split(['"', ' ', ',']).next().unwrap().parse().unwrap();
    let trace_id = Client::connect(address).unwrap().get("/bulky/1/600000").unwrap().trace_id;

    server.logged(&trace_id);
    let log = server.log();
    let json: serde_json::Value =
        serde_json::from_str(log.lines().find(|line| line.contains(&trace_id)).unwrap()).unwrap();
    let (otlp, span) =
        (plain(note_record(&collector, &trace_id).attributes), collector.server_span(&trace_id));
    assert_eq!((&json["trace_id"], &otlp["trace_id"]), (&trace_id.as_str().into(), &trace_id));
    assert!(json["code.line.number"].is_u64());
    for name in [
        "error.type",
        "http.route",
        "code.file.path",
        "code.line.number",
        "code.function.name",
        "lastwords.blocked",
    ] {
        assert_eq!(json[name].to_string().trim_matches('"'), span.attributes[name], "{name}");
        assert_eq!(otlp[name], span.attributes[name], "{name}");
    }
}

#[test]
fn in_plain_text_the_fields_have_a_line_of_their_own() {
    let server = fixture("", &Collector::start()).start();
    let trace_id = time_out(&server);
    server.logged("lastwords.worker.index=");
    let start = format!("    trace_id=\"{trace_id}\" error.type=\"timeout\"");
    assert!(server.log().lines().any(|line| line.starts_with(&start)), "{}", server.log());
}

#[test]
fn active_requests_have_a_method_and_a_scheme() {
    let collector = Collector::start();
    let server =
        fixture("", &collector).set("service_timeout", 600).env("OTEL_METRIC_EXPORT_INTERVAL", 20).start();
    let mut client = server.connect();
    client.send("GET", "/pending", &[]).unwrap();
    let point =
        collector.received.wait(|received| points(received, "http.server.active_requests").pop()).unwrap();
    let labels = plain(point.attributes);
    assert_eq!((&*labels["http.request.method"], &*labels["url.scheme"]), ("GET", "http"));
    assert_eq!(point.value, Some(Value::AsInt(1)));
}
