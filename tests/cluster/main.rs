//! Supervised workers from outside: replacement, deployment, stopping, probes and limits.

#[path = "../support/rig.rs"]
mod rig;
#[path = "../support/mod.rs"]
mod support;

mod limits;
mod places;
mod probes;
mod reloading;
mod replacing;
mod stopping;
mod tls;
