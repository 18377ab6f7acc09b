//! The application under test. Both stacks serve exactly this.

use std::{sync::Mutex, time::Duration};

use axum::{Router, routing::get};
use tracing::{Instrument, info_span};

use crate::process::number;

/// How long `/sleepy` and `/block` take.
pub const HANG_MS: &str = "REPRO_HANG_MS";

static LEDGER: Mutex<u64> = Mutex::new(0);

pub fn router() -> Router {
    // Stands in for the other half of a deadlock.
    std::mem::forget(LEDGER.lock());
    Router::new()
        .route("/pid", get(async || std::process::id().to_string()))
        .route("/sleepy", get(sleepy))
        .route("/block", get(block))
        .route("/deadlock", get(deadlock))
}

async fn sleepy() {
    authenticate().await;
    let nap = async {
        tokio::time::sleep(hang()).await;
    };
    nap.instrument(info_span!("napping")).await;
}

async fn block() {
    authenticate().await;
    let _span = info_span!("blocking").entered();
    std::thread::sleep(hang());
}

async fn deadlock() -> String {
    authenticate().await;
    let _span = info_span!("deadlocking").entered();
    let balance = LEDGER.lock().unwrap();
    balance.to_string()
}

fn hang() -> Duration {
    Duration::from_millis(number(HANG_MS).unwrap_or_default())
}

/// Gives each trace one span that finishes in time.
async fn authenticate() {
    tokio::time::sleep(Duration::from_millis(50)).instrument(info_span!("authenticating")).await;
}
