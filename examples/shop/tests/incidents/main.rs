//! Each test stages an incident, and checks that one note names its cause.
//!
//! `cargo test --test incidents -- --ignored --nocapture` prints the notes.
#![cfg(target_os = "linux")]

mod stage;

use process_tests::{Span, source_line};
use stage::Stage;

#[track_caller]
fn assert_blames(span: &Span, function: &str, code: &str, waiting_on: &str) {
    assert_eq!((span.get("code.function.name"), span.get("lastwords.waiting_on")), (function, waiting_on));
    assert!(span.source_line().contains(code), "it blames `{}`", span.source_line());
}

/// The first neighbour is `who`, at a line with `code`.
#[track_caller]
fn assert_suspects(span: &Span, who: &str, code: &str) {
    let first = span.neighbours()[0];
    assert!(first.starts_with(who) && source_line(first).contains(code), "it suspects {first}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn wait_for_a_row_lock_names_the_statement_and_the_job_that_holds_the_row() {
    let stage = Stage::with_silent_partner("/charges");
    stage.sql("UPDATE accounts SET balance = -5 WHERE id = 7");
    stage.unanswered.wait(|calls| calls.arrived.first().cloned()).unwrap();

    let span = stage.note(stage.send("POST", "/accounts/7/deposit/20"));
    assert_blames(&span, "shop::accounts::deposit", "update.execute", "socket");
    assert_suspects(&span, "1× job settle", "charge.timeout");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn wait_for_the_pool_names_the_route_that_holds_it() {
    let mut stage = Stage::new();
    stage.hold("LOCK orders");
    let exports = [(); 3].map(|()| stage.send("GET", "/export"));
    stage.until_waiting_for_locks(3);

    let victim = stage.send("GET", "/accounts/1");
    let _others = [(); 12].map(|()| stage.send("GET", "/accounts/2"));
    let span = stage.note(victim);
    assert_blames(&span, "shop::db::begin", "pool.begin()", "semaphore");
    assert!(span.stack().contains("in sqlx_core::pool::inner::PoolInner"), "{}", span.stack());
    assert!(span.stack().contains("at shop::accounts::balance"), "{}", span.stack());
    assert_eq!(span.stack().matches(" s waiting").count(), 1, "{}", span.stack());
    assert_suspects(&span, "3× GET /export", "FROM orders");
    assert!(exports.iter().all(|(_, trace_id)| span.links.contains(trace_id)), "{:?}", span.links);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn slow_query_is_told_from_the_pool_and_does_not_outlive_its_request() {
    let mut stage = Stage::new();
    stage.hold("LOCK orders");
    let request = stage.send("GET", "/accounts/1/orders");
    stage.until_waiting_for_locks(1);

    let span = stage.note(request);
    assert_blames(&span, "shop::orders::history", "ordered.fetch_all", "socket");
    assert!(!span.stack().contains("pool") && !span.stack().contains("short waits"), "{}", span.stack());
    // The table is still locked, so only `statement_timeout` can have ended it.
    stage.until_waiting_for_locks(0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn two_hundred_small_queries_are_many_short_waits_at_their_line() {
    let stage = Stage::new();
    stage.sql(
        "ALTER TABLE products RENAME TO stored;
         CREATE VIEW products AS SELECT * FROM stored WHERE (SELECT pg_sleep(0.012)::text) = ''",
    );

    let span = stage.note(stage.send("GET", "/accounts/1/orders"));
    assert_blames(&span, "shop::orders::history", "name.fetch_one", "socket");
    assert!(span.stack().lines().next().unwrap().contains("short waits"), "{}", span.stack());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn fan_out_names_the_call_that_hangs() {
    let stage = Stage::with_silent_partner("/carriers/5/");
    let span = stage.note(stage.send("GET", "/shipping/1"));
    assert_blames(&span, "shop::partners::Partners::quote", "quote.timeout", "socket");
    assert!(span.stack().contains("in a child") && span.stack().contains("at shop::orders::shipping"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn spawned_call_is_named_and_does_not_outlive_its_request() {
    let stage = Stage::with_silent_partner("/charges");
    let span = stage.note(stage.send("POST", "/accounts/1/orders/1"));
    assert_blames(&span, "shop::partners::Partners::charge", "charge.timeout", "socket");
    assert!(span.stack().contains("at shop::orders::place"), "{}", span.stack());
    // Nothing drops the task, and the client's own limit is longer than this waits.
    assert_eq!(stage.unanswered.wait(|calls| (calls.given_up > 0).then_some(calls.given_up)), Some(1));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn grpc_call_is_named_and_carries_what_is_left_of_the_deadline() {
    let stage = Stage::with_silent_partner("/grpc");
    let span = stage.note(stage.send("POST", "/accounts/1/orders/1"));
    assert_blames(&span, "shop::partners::Partners::check_warehouse", ".check(request)", "socket");

    let timeout = stage.unanswered.change(|calls| calls.arrived[0].clone());
    let microseconds: u32 = timeout.strip_suffix('u').unwrap().parse().unwrap();
    assert!(microseconds <= 2_050_000, "{timeout}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn wait_for_an_actor_names_the_line_at_which_the_actor_is_stuck() {
    let stage = Stage::with_silent_partner("/mail");
    let span = stage.note(stage.send("POST", "/accounts/1/orders/1"));
    assert_blames(&span, "shop::mailer::Mailer::send_receipt", "outcome.await", "channel");
    assert_suspects(&span, "1× task", "/mail/");
}

#[test]
fn code_in_the_docs_is_the_shops_own() {
    let sources = [include_str!("../../src/db.rs"), include_str!("../../src/accounts.rs")].concat()
        + include_str!("../../src/orders.rs")
        + include_str!("../../src/partners.rs");
    let trimmed = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    for page in [include_str!("../../../../docs/sqlx.md"), include_str!("../../../../docs/notes.md")] {
        let blocks: Vec<_> =
            page.split("```rust\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
        assert!(!blocks.is_empty());
        for block in blocks {
            assert!(trimmed(&sources).contains(&trimmed(block)), "not in the shop:\n{block}");
        }
    }
}
