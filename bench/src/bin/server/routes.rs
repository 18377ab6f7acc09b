//! The application.

use std::{collections::BTreeMap, sync::Mutex, thread, time::SystemTime};

use axum::{Json, Router, extract::Path, routing::get};

/// When each numbered request reached its handler, which is when its budget began.
static STARTS: Mutex<BTreeMap<usize, SystemTime>> = Mutex::new(BTreeMap::new());

pub fn router() -> Router {
    Router::new()
        .route("/hello", get(async || "hello"))
        .route("/ten", get(ten))
        .route("/hang/{number}", get(hang))
        .route("/block/{number}", get(block))
        .route("/starts", get(async || Json(std::mem::take(&mut *STARTS.lock().unwrap()))))
}

/// With the server span, ten spans.
async fn ten() -> &'static str {
    for step in 0..9_i64 {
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
    thread::sleep(lastwords_bench::stack::BLOCK);
}
