//! The main job from outside: time out, count, quit gracefully, flush, be replaced.

use process_tests as support;

mod retiring;
mod start_up;
mod telemetry;

const NAP: &str = "/sleepy?nap_seconds=600";
