use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Mutex, Once},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Bytes,
    extract::Query,
    response::{
        IntoResponse,
        sse::{Event, Sse},
    },
    routing::{get, post},
};
use futures_util::stream;
use lastwords::Notice;
use serde::{Deserialize, Deserializer, de::Error};
use tracing::{Instrument, Span, info, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub fn router() -> Router {
    Router::new()
        .route("/hello", get(async || "hello"))
        .route("/pid", get(async || std::process::id().to_string()))
        .route("/sleepy", get(sleepy))
        .route("/block", get(block))
        .route("/spin", get(spin))
        .route("/deadlock", get(deadlock))
        .route("/context", get(context))
        .route("/panic", get(panic))
        .route("/abort", get(abort))
        .route("/events", get(events))
        .route("/upload", post(upload))
        .route(lastwords::WATCH_PATH, get(lastwords::watch))
}

#[derive(Deserialize)]
struct Time {
    #[serde(default, alias = "nap_seconds", deserialize_with = "duration")]
    seconds: Duration,
}

fn duration<'de, D: Deserializer<'de>>(seconds: D) -> Result<Duration, D::Error> {
    Duration::try_from_secs_f64(f64::deserialize(seconds)?).map_err(D::Error::custom)
}

fn compute_dynamism() {
    info_span!("compute_dynamism").in_scope(|| ());
}

async fn sleepy(Query(time): Query<Time>) -> &'static str {
    compute_dynamism();
    tokio::time::sleep(time.seconds).instrument(info_span!("napping")).await;
    "rested"
}

async fn block(Query(time): Query<Time>) -> &'static str {
    compute_dynamism();
    let _span = info_span!("blocking").entered();
    std::thread::sleep(time.seconds);
    "unblocked"
}

async fn spin(Query(time): Query<Time>) -> &'static str {
    compute_dynamism();
    let (_span, started) = (info_span!("spinning").entered(), Instant::now());
    while started.elapsed() < time.seconds {}
    "dizzy"
}

async fn deadlock() -> &'static str {
    static LOCK: Mutex<()> = Mutex::new(());
    static NEVER_RELEASED: Once = Once::new();

    compute_dynamism();
    let _span = info_span!("deadlocking").entered();
    NEVER_RELEASED.call_once(|| std::mem::forget(LOCK.lock()));
    let _guard = LOCK.lock();
    "unlocked"
}

async fn context() -> String {
    info!("looking around");
    let mut headers = HashMap::new();
    opentelemetry::global::get_text_map_propagator(|it| {
        it.inject_context(&Span::current().context(), &mut headers)
    });
    headers.remove("traceparent").unwrap_or_default()
}

async fn panic() {
    compute_dynamism();
    let _span = info_span!("panicking").entered();
    panic!("woke up on the wrong side");
}

async fn abort() {
    compute_dynamism();
    let _span = info_span!("aborting").entered();
    std::process::abort();
}

async fn events(notice: Notice) -> impl IntoResponse {
    let ticks = stream::unfold(tokio::time::interval(Duration::from_secs(1)), async |mut clock| {
        clock.tick().await;
        Some((Ok::<_, Infallible>(Event::default().event("tick").data("zzz")), clock))
    });
    let last = Event::default().event("shutdown").retry(Duration::from_millis(250));
    Sse::new(notice.end_stream(ticks, |reason| Some(Ok(last.data(reason.as_str())))))
}

async fn upload(Query(time): Query<Time>, body: Bytes) -> String {
    if !time.seconds.is_zero() {
        tokio::time::sleep(time.seconds).await;
    }
    body.len().to_string()
}
