//! What reaches the collector and the log when a worker dies, or the collector is in trouble.

#[path = "../support/rig.rs"]
mod rig;
#[path = "../support/mod.rs"]
mod support;

mod crowds;
mod dying;
mod outages;
