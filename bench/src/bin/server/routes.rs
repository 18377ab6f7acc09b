//! The application.

use std::{
    collections::BTreeMap,
    env,
    sync::Mutex,
    thread,
    time::{Duration, SystemTime},
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::Path,
    routing::{get, post},
};
use lastwords::TimeoutLayer;
use lastwords_bench::stack;
use nix::time::ClockId;

use crate::children;

/// When each numbered request reached its handler, which is when its budget began.
static STARTS: Mutex<BTreeMap<usize, SystemTime>> = Mutex::new(BTreeMap::new());

static ZEROS: [u8; stack::LARGE_BODY] = [0; stack::LARGE_BODY];

pub fn router() -> Router {
    let more: u64 = env::var(stack::ROUTES).map_or(0, |count| count.parse().expect("a number of routes"));
    let add = |router: Router, number| {
        let budget = TimeoutLayer::new(Duration::from_secs(20 + number));
        router.route(&format!("/route/{number}"), get(async || "hello").layer(budget))
    };
    (0..more)
        .fold(Router::new(), add)
        .route("/hello", get(async || "hello"))
        .route("/stream/{count}/{size}", get(stream))
        .route("/whole", get(async || Bytes::from_static(&ZEROS)))
        .route("/upload", post(async |body: Bytes| body.len().to_string()))
        .route("/spans/{count}", get(spans))
        .merge(children::router())
        .route("/hang/{number}", get(hang))
        .route("/block/{number}", get(block))
        .route("/compute", get(compute))
        .route("/starts", get(async || Json(std::mem::take(&mut *STARTS.lock().unwrap()))))
}

/// `count` chunks of `size` bytes, each ready at once.
async fn stream(Path((count, size)): Path<(usize, usize)>) -> Body {
    let chunk = Ok::<_, std::convert::Infallible>(Bytes::from_static(&ZEROS[..size]));
    Body::from_stream(futures_util::stream::iter(std::iter::repeat_n(chunk, count)))
}

/// `count` includes the server span.
async fn spans(Path(count): Path<i64>) -> &'static str {
    for step in 1..count {
        let _span = tracing::info_span!("step", step).entered();
    }
    "hello"
}

fn start(number: usize) {
    let now = SystemTime::now();
    STARTS.lock().unwrap().insert(number, now);
}

async fn hang(Path(number): Path<usize>) {
    start(number);
    // Unlike `pending`, a channel registers the waker, so there is a stack to capture.
    let (_sender, receiver) = tokio::sync::oneshot::channel::<()>();
    _ = receiver.await;
}

async fn block(Path(number): Path<usize>) {
    start(number);
    thread::sleep(stack::BLOCK);
}

async fn compute() {
    let cpu_time = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has this clock"));
    let until = cpu_time() + stack::COMPUTE;
    while cpu_time() < until {}
}
