//! Which spans are exported, and what is on them.

mod conventions;
mod filters;
mod sampling;

use process_tests::*;

fn fixture(collector: &Collector) -> Launch {
    Launch::example("fixture-spans").exporting(collector)
}

/// Sends a request in a new trace that is sampled or not, and returns the trace's id.
fn send(server: &Server, path: &str, sampled: bool) -> (Client, String) {
    let (mut client, trace_id) = (server.connect(), new_trace_id());
    let traceparent = format!("00-{trace_id}-{CALLER_SPAN}-0{}", u8::from(sampled));
    client.send("GET", path, &[("traceparent", &traceparent)]).unwrap();
    (client, trace_id)
}

/// Like [`send`], and waits for the answer.
fn get(server: &Server, path: &str, sampled: bool) -> String {
    let (mut client, trace_id) = send(server, path, sampled);
    client.read().unwrap();
    trace_id
}

/// The sorted names of the trace's spans, other than the server span.
fn children(collector: &Collector, trace_id: &str) -> Vec<String> {
    let spans = collector.spans(trace_id).into_iter().filter(|span| !span.is_server);
    let mut names: Vec<_> = spans.map(|span| span.name).collect();
    names.sort();
    names
}
