//! A small shop on sqlx and PostgreSQL, with the mistakes that real ones have. `tests/incidents` provokes them.
//!
//! ```sh
//! DATABASE_URL=postgres://localhost/shop LASTWORDS_SERVICE_TIMEOUT=2 cargo run -p shop
//! curl localhost:3000/accounts/1
//! ```
//!
//! It creates its tables. `PARTNERS_URL` is where its payment provider, carriers, mail and warehouse are.

mod accounts;
mod db;
mod mailer;
mod orders;
mod partners;

use std::{env, io::IsTerminal, process::ExitCode};

use axum::{
    Router,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use lastwords::{BoxError, Server, TimeoutLayer, Worker};
use sqlx::PgPool;
use tracing_subscriber::{filter::LevelFilter, fmt, prelude::*};

use crate::{mailer::Mailer, partners::Partners};

#[derive(Clone)]
struct Shop {
    pool: PgPool,
    partners: Partners,
    mailer: Mailer,
}

fn main() -> Result<ExitCode, lastwords::Error> {
    let telemetry = lastwords::otel::from_env()?;
    let log = fmt::layer().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry().with(telemetry.layer()).with(log.with_filter(LevelFilter::INFO)).init();

    Server::new().with_env()?.telemetry(telemetry).run(boot)
}

/// Runs in each worker, so each has a pool of its own.
async fn boot(worker: Worker) -> Result<Router, BoxError> {
    let pool = db::connect(&env::var("DATABASE_URL").map_err(|_| "DATABASE_URL is not set")?).await?;
    let partners = Partners::new(env::var("PARTNERS_URL").unwrap_or("http://127.0.0.1:3001".to_owned()))?;
    let shop = Shop { pool, mailer: Mailer::start(partners.clone()), partners };
    tokio::spawn(accounts::settle_regularly(worker, shop.clone()));

    Ok(Router::new()
        .route("/accounts/{id}", get(accounts::balance))
        .route("/accounts/{id}/deposit/{amount}", post(accounts::deposit))
        .route("/accounts/{id}/orders", get(orders::history))
        .route("/accounts/{id}/orders/{product}", post(orders::place))
        .route("/shipping/{product}", get(orders::shipping))
        .route("/export", get(orders::export).layer(TimeoutLayer::exempt()))
        .with_state(shop))
}

type Result<T, E = Failure> = std::result::Result<T, E>;

/// Any error, as a 500.
struct Failure(BoxError);

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        tracing::error!(error = self.0, "request failed");
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}
