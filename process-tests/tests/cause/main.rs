//! A note names the cause: the line that took the time, the child that hangs, and who holds what it waits on.
//! The incidents that need a database are in `examples/shop`.
#![cfg(target_os = "linux")]

mod children;
mod neighbours;
mod shares;

use process_tests::*;

fn fixture(collector: &Collector) -> Launch {
    let launch = Launch::example("fixture-cause").exporting(collector).env("OTEL_METRICS_EXPORTER", "none");
    launch.set("workers", 0).set("threads", 4).set("service_timeout", 2).set("stuck_timeout", "off")
}

/// Sends a request on a new connection, and returns that with the trace id.
fn send(server: &Server, path: &str) -> (Client, String) {
    let mut client = server.connect();
    let trace_id = client.send("GET", path, &[]).unwrap();
    (client, trace_id)
}

/// The server span of a request to `path` that times out.
fn note(server: &Server, collector: &Collector, path: &str) -> Span {
    let reply = server.get(path);
    assert_eq!(reply.status, 503);
    collector.server_span(&reply.trace_id)
}

/// The `NAME` of a source line that ends in `// at: NAME`, or else the line.
fn mark(source: &str) -> String {
    source.rsplit("// at: ").next().unwrap().to_owned()
}

/// The mark of the line that the note blames, and what that waited on.
fn blamed(span: &Span) -> [String; 2] {
    println!("{}\n{}\n{}", span.name, span.stack(), span.neighbours().join("\n"));
    [mark(&span.source_line()), span.get("lastwords.waiting_on").to_owned()]
}

/// The marks of the application's frames in the stack text, innermost first.
fn marks(span: &Span) -> Vec<String> {
    let frames = span.stack().lines().filter(|line| line.trim_start().starts_with("at "));
    frames.map(|frame| mark(&source_line(frame))).collect()
}

#[test]
fn request_without_an_id_gets_one_that_the_span_the_log_and_the_answer_share() {
    let collector = Collector::start();
    let server = fixture(&collector).set("service_timeout", 0.3).start();
    let reply = server.get("/bare_spawn");

    let id = reply.header("x-request-id").unwrap();
    assert_eq!(id.len(), 36);
    assert_eq!(collector.server_span(&reply.trace_id).get("lastwords.request.id"), id);
    server.logged(&format!("request_id=\"{id}\""));
}
