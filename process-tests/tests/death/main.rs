//! What reaches the collector and the log when a worker dies, or the collector is in trouble.

use process_tests as support;
use process_tests::rig;

mod crowds;
mod dying;
mod lines;
mod memory;
mod next_start;
mod outages;
