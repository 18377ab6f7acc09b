//! Balances, and the job that settles those that are overdrawn.

use std::time::Duration;

use axum::extract::{Path, State};
use lastwords::{Deadline, Worker};
use sqlx::{query, query_scalar};

use crate::{Failure, Result, Shop, db};

pub async fn balance(State(shop): State<Shop>, Path(id): Path<i64>, deadline: Deadline) -> Result<String> {
    let mut tx = db::begin(&shop.pool, deadline).await?;
    let select = query_scalar("SELECT balance FROM accounts WHERE id = $1").bind(id);
    let balance: i64 = select.fetch_one(&mut *tx).await?;
    Ok(format!("{balance}\n"))
}

pub async fn deposit(
    State(shop): State<Shop>,
    Path((id, amount)): Path<(i64, i64)>,
    deadline: Deadline,
) -> Result<()> {
    let mut tx = db::begin(&shop.pool, deadline).await?;
    let update = query("UPDATE accounts SET balance = balance + $1 WHERE id = $2").bind(amount).bind(id);
    update.execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}

pub async fn settle_regularly(worker: Worker, shop: Shop) {
    while worker.until_draining(tokio::time::sleep(Duration::from_secs(1))).await.is_some() {
        // A job that does not finish has had its note.
        if let Ok(Err(Failure(error))) = worker.job("settle", Duration::from_secs(60), settle(&shop)).await {
            tracing::error!(error, "an account could not be settled");
        }
    }
}

/// Charges one overdrawn account. Its row stays locked for as long as the payment provider takes.
async fn settle(shop: &Shop) -> Result<()> {
    let deadline = Deadline::current().ok_or("not in a job")?;
    let mut tx = db::begin(&shop.pool, deadline).await?;
    let overdrawn = query_scalar("SELECT id FROM accounts WHERE balance < 0 LIMIT 1 FOR UPDATE SKIP LOCKED");
    let Some(id) = overdrawn.fetch_optional(&mut *tx).await? else { return Ok(()) };
    shop.partners.charge(id, deadline).await?;
    query("UPDATE accounts SET balance = 0 WHERE id = $1").bind(id).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}
