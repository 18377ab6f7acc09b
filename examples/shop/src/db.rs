//! The pool, and transactions that end with their request.

use std::time::Duration;

use lastwords::Deadline;
use sqlx::{PgPool, PgTransaction, postgres::PgPoolOptions};

/// For a route that has no deadline.
const LONGEST_STATEMENT: Duration = Duration::from_secs(300);

pub async fn connect(url: &str) -> sqlx::Result<PgPool> {
    let pool = PgPoolOptions::new().max_connections(3).connect(url).await?;
    sqlx::raw_sql(include_str!("schema.sql")).execute(&pool).await?;
    Ok(pool)
}

/// Begins a transaction in which no statement may take longer than the request has left.
pub async fn begin(pool: &PgPool, deadline: Deadline) -> sqlx::Result<PgTransaction<'static>> {
    let mut tx = pool.begin().await?;
    let limit = deadline.timeout(LONGEST_STATEMENT).as_millis().to_string();
    sqlx::query("SELECT set_config('statement_timeout', $1, true)").bind(limit).execute(&mut *tx).await?;
    Ok(tx)
}
