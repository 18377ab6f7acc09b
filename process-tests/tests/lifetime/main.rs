//! What comes after a response's head, and work that is no request.

mod bodies;
mod connections;
mod grpc;
mod jobs;
mod site;
mod wedged;

use process_tests::{Launch, Span};

fn fixture(host: &str) -> Launch {
    Launch::example("fixture-lifetime").env("HOST", host)
}

/// Asserts that `span` has a note with this cause, at the fixture's line that ends in `marker` if one is given.
#[track_caller]
fn assert_note(span: &Span, cause: &str, marker: &str) {
    assert_eq!((span.get("error.type"), span.is_error), (cause, true), "{span:?}");
    if marker.is_empty() {
        return;
    }
    let sources = [
        ("lifetime/main.rs", include_str!("../../fixtures/lifetime/main.rs")),
        ("lifetime/grpc.rs", include_str!("../../fixtures/lifetime/grpc.rs")),
        ("lifetime/routes.rs", include_str!("../../fixtures/lifetime/routes.rs")),
    ];
    let source = sources.iter().find(|(name, _)| span.get("code.file.path").ends_with(name));
    let line = source
        .and_then(|(_, text)| text.lines().nth(span.get("code.line.number").parse::<usize>().ok()? - 1));
    assert!(line.is_some_and(|line| line.ends_with(marker)), "{line:?} is not {marker}: {span:?}");
}
