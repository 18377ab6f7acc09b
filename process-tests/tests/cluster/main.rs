//! Supervised workers from outside: replacement, deployment, stopping, probes and limits.

use process_tests as support;
use process_tests::rig;

mod limits;
mod places;
mod probes;
mod reloading;
mod replacing;
mod stopping;
mod tls;
