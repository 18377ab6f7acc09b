//! Server-sent events that end on the shutdown notice, so the browser moves to the next worker.
//!
//! ```sh
//! cargo run --example events     # then open http://localhost:3000
//! kill -HUP <the supervisor's pid>
//! ```

use std::{convert::Infallible, process::ExitCode, time::Duration};

use axum::{
    Router,
    response::{
        Html, IntoResponse,
        sse::{Event, Sse},
    },
    routing::get,
};
use futures_util::stream;
use lastwords::Notice;

/// `EventSource` reconnects by itself, after the time that `retry:` gave it.
const PAGE: &str = r#"<!doctype html><title>Events</title><pre id="log"></pre><script>
const show = line => { log.append(line + "\n"); console.log(line); };
const events = new EventSource("/events");
events.addEventListener("tick", event => show(`tick from worker ${event.data}`));
events.addEventListener("shutdown", event => show(`the worker is leaving: ${event.data}`));
</script>"#;

async fn events(notice: Notice) -> impl IntoResponse {
    let ticks = stream::unfold(tokio::time::interval(Duration::from_secs(1)), async |mut clock| {
        clock.tick().await;
        let tick = Event::default().event("tick").data(std::process::id().to_string());
        Some((Ok::<_, Infallible>(tick), clock))
    });
    let last = Event::default().event("shutdown").retry(Duration::from_millis(250));
    Sse::new(notice.end_stream(ticks, |reason| Some(Ok(last.data(reason.as_str())))))
}

fn main() -> Result<ExitCode, lastwords::Error> {
    let app = Router::new().route("/", get(Html(PAGE))).route("/events", get(events));
    lastwords::Server::new().with_env()?.run(async |_worker| Ok(app))
}
