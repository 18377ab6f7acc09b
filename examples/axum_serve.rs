//! The layer alone, under `axum::serve`.
//!
//! ```sh
//! LASTWORDS_SERVICE_TIMEOUT=1 LASTWORDS_TERM_ON_TIMEOUT=1 cargo run --example axum_serve
//! curl -i localhost:3000/slow
//! ```

use std::{env, process::ExitCode, time::Duration};

use axum::{Router, routing::get};
use lastwords::{BoxError, Settings, TimeoutLayer, Worker};
use tokio::net::TcpListener;
use tracing_subscriber::prelude::*;

async fn slow() -> &'static str {
    tokio::time::sleep(Duration::from_secs(600)).await;
    "at last"
}

#[tokio::main]
async fn main() -> Result<ExitCode, BoxError> {
    let telemetry = lastwords::otel::from_env()?;
    tracing_subscriber::registry().with(telemetry.layer()).init();

    let worker = Worker::new(Settings::new().with_env()?);
    telemetry.attach(&worker);
    worker.own_process()?;
    worker.on_exit("goodbye", async |reason| eprintln!("goodbye: {reason}"));

    let app = Router::new().route("/slow", get(slow)).layer(TimeoutLayer::for_worker(&worker));
    let listener = TcpListener::bind(env::var("LASTWORDS_LISTEN").unwrap_or("127.0.0.1:3000".into())).await?;
    eprintln!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(worker.draining()).await?;
    Ok(worker.finish().await)
}
