//! A worker's phases.

pub(crate) mod life;
pub(crate) mod phase;
