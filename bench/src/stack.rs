//! The stacks that `server` can run.

use std::time::Duration;

/// How long `/block` holds its thread.
pub const BLOCK: Duration = Duration::from_millis(200);
/// The processor time that `/compute` takes.
pub const COMPUTE: Duration = Duration::from_millis(20);
/// The bytes that `/whole` gives and `/upload` is sent.
pub const LARGE_BODY: usize = 1 << 20;

/// The variable that chooses the stack.
pub const STACK: &str = "BENCH_STACK";
/// The variable that gives every stack its budget, in milliseconds.
pub const BUDGET_MS: &str = "BENCH_BUDGET_MS";
/// The variable that adds this many routes `/route/N`, each with a budget of its own.
pub const ROUTES: &str = "BENCH_ROUTES";
/// The variable that makes the server speak TLS.
pub const TLS: &str = "BENCH_TLS";
/// The variable that says how `/spawn` and `/follow` start their children.
pub const CHILD_KIND: &str = "BENCH_CHILD_KIND";
/// Its values.
pub const CHILD_KINDS: [&str; 4] = ["lastwords", "plain", "await-tree", "async-backtrace"];

/// `axum::serve` alone.
pub const BARE: &str = "bare";
/// `axum::serve` with `tower::timeout`.
pub const TOWER: &str = "tower";
/// `axum::serve` with `tower_http::timeout`.
pub const TOWER_HTTP: &str = "tower-http";
/// That with `TraceLayer`, tracing-opentelemetry and the SDK's batch exporter and metrics.
pub const USUAL: &str = "usual";
/// `axum::serve` with our layer.
pub const LAYER: &str = "layer";
/// Our `run`, with no telemetry.
pub const RUN: &str = "run";
/// Our `run`, with telemetry from the environment.
pub const TRACED: &str = "traced";
