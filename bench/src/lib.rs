//! What the benchmark programs share.
//!
//! `driver` runs everything and prints the tables. It starts `server` for the rows that need a process,
//! `layer` for criterion's timings, and `heap`, whose counting allocator would distort those.

pub mod cases;
pub mod contenders;
pub mod ring;
pub mod stack;
