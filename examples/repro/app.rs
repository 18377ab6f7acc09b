//! The application under test. Both stacks serve exactly this.

use std::{sync::Mutex, time::Duration};

use axum::{Router, extract::Query, routing::get};
use serde::Deserialize;
use tracing::{Instrument, info_span};

static LEDGER: Mutex<u64> = Mutex::new(0);

#[derive(Deserialize)]
struct Delay {
    ms: u64,
}

pub fn router() -> Router {
    // Stands in for the other half of a deadlock.
    std::mem::forget(LEDGER.lock());
    Router::new()
        .route("/pid", get(async || std::process::id().to_string()))
        .route("/sleepy", get(sleepy))
        .route("/block", get(block))
        .route("/deadlock", get(deadlock))
}

async fn sleepy(Query(delay): Query<Delay>) {
    authenticate().await;
    let nap = async {
        tokio::time::sleep(Duration::from_millis(delay.ms)).await;
    };
    nap.instrument(info_span!("napping")).await;
}

async fn block(Query(delay): Query<Delay>) {
    authenticate().await;
    let _span = info_span!("blocking").entered();
    std::thread::sleep(Duration::from_millis(delay.ms));
}

async fn deadlock() -> String {
    authenticate().await;
    let _span = info_span!("deadlocking").entered();
    let balance = LEDGER.lock().unwrap();
    balance.to_string()
}

/// Gives each trace one span that finishes in time.
async fn authenticate() {
    tokio::time::sleep(Duration::from_millis(50)).instrument(info_span!("authenticating")).await;
}
