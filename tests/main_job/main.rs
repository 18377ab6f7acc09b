//! The main job from outside: time out, count, quit gracefully, flush, be replaced.

#[path = "../support/mod.rs"]
mod support;

mod retiring;
mod start_up;
mod telemetry;

const NAP: &str = "/sleepy?nap_seconds=600";
