//! Placing orders, and listing them.

use axum::extract::{Path, State};
use futures_util::{StreamExt, TryStreamExt, stream};
use lastwords::Deadline;
use sqlx::{query, query_as, query_scalar};

use crate::{Result, Shop, db};

const CARRIERS: u32 = 12;

pub async fn place(
    State(shop): State<Shop>,
    Path((account, product)): Path<(i64, i64)>,
    deadline: Deadline,
) -> Result<()> {
    shop.partners.check_warehouse(deadline).await?;
    // In a task, so that a client that leaves cannot stop it between the payment and the order.
    lastwords::spawn(pay_and_record(shop.clone(), account, product, deadline)).await??;
    shop.mailer.send_receipt(account).await
}

async fn pay_and_record(shop: Shop, account: i64, product: i64, deadline: Deadline) -> Result<()> {
    shop.partners.charge(account, deadline).await?;
    query("INSERT INTO orders VALUES ($1, $2)").bind(account).bind(product).execute(&shop.pool).await?;
    Ok(())
}

/// Makes a query for each order, where a join would do.
pub async fn history(State(shop): State<Shop>, Path(id): Path<i64>, deadline: Deadline) -> Result<String> {
    let mut tx = db::begin(&shop.pool, deadline).await?;
    let ordered = query_scalar("SELECT product FROM orders WHERE account = $1").bind(id);
    let products: Vec<i64> = ordered.fetch_all(&mut *tx).await?;
    let mut names: Vec<String> = Vec::new();
    for product in products {
        let name = query_scalar("SELECT name FROM products WHERE id = $1").bind(product);
        names.push(name.fetch_one(&mut *tx).await?);
    }
    Ok(names.join("\n"))
}

/// Asks every carrier for a quote, four at a time.
pub async fn shipping(
    State(shop): State<Shop>,
    Path(product): Path<i64>,
    deadline: Deadline,
) -> Result<String> {
    let ask = |carrier| lastwords::follow(shop.partners.quote(carrier, product, deadline));
    let quotes: Vec<_> = stream::iter(0..CARRIERS).map(ask).buffer_unordered(4).try_collect().await?;
    Ok(quotes.join("\n"))
}

/// Has no deadline, and shares the pool with the routes that have one.
pub async fn export(State(shop): State<Shop>) -> Result<String> {
    let rows: Vec<(i64, i64)> = query_as("SELECT account, product FROM orders").fetch_all(&shop.pool).await?;
    Ok(rows.iter().map(|(account, product)| format!("{account},{product}\n")).collect())
}
