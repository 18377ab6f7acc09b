//! What a note says and that it always goes out, for every way in which a request can hang or end.
#![cfg(target_os = "linux")]

use process_tests as support;

mod answers;
mod builds;
mod endings;
mod exits;
mod gate;
mod lines;
mod never_lost;
mod open_spans;

use gate::Gate;
use support::*;

/// The fixture with `options`, in one process, where a request times out soon and nobody is ever stuck.
fn fixture(options: &str, collector: &Collector) -> Launch {
    prepared(Launch::example("fixture-notes"), collector).env("FIXTURE", options)
}

fn prepared(launch: Launch, collector: &Collector) -> Launch {
    let launch = launch.exporting(collector).env("OTEL_METRICS_EXPORTER", "none");
    // Beside other tests, reading the debug information can take longer than the usual flush waits.
    launch.set("flush_timeout", 20).set("workers", 0).set("service_timeout", 0.5).set("stuck_timeout", "off")
}

/// The places, as `file:line`, that the fixture marks with `// at: NAME`.
fn marked(name: &str) -> Vec<String> {
    let files = [
        ("hangs.rs", include_str!("../../fixtures/notes/hangs.rs")),
        ("endings.rs", include_str!("../../fixtures/notes/endings.rs")),
    ];
    let mark = format!("// at: {name}");
    let mut places = Vec::new();
    for (file, text) in files {
        let lines = text.lines().zip(1..).filter(|(line, _)| line.ends_with(&mark));
        places.extend(lines.map(|(_, number)| format!("{file}:{number}")));
    }
    assert!(!places.is_empty(), "no line is marked {name}");
    places
}

/// The span's `code.*` attributes, in the form of [`marked`].
fn place(span: &Span) -> String {
    format!("{}:{}", span.get("code.file.path").rsplit('/').next().unwrap(), span.get("code.line.number"))
}

fn stack(span: &Span) -> &str {
    &span.event("exception").expect("the span has no exception event")["exception.stacktrace"]
}

#[track_caller]
fn assert_noted(span: &Span, cause: &str, at: &str) {
    assert_eq!((span.get("error.type"), place(span)), (cause, marked(at).remove(0)), "{span:#?}");
    assert_eq!(span.is_error, cause != "cancelled");
    assert_eq!(span.event("exception").unwrap()["exception.type"], cause);
}

/// Sends a request on a new connection, and returns that with the trace id.
fn send(server: &Server, path: &str) -> (Client, String) {
    let mut client = server.connect();
    let trace_id = client.send("GET", path, &[]).unwrap();
    (client, trace_id)
}
