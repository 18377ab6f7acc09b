//! Where a handler is stuck: raw addresses taken cheaply, and turned into frames later.

mod capture;
mod neighbours;
mod profile;
mod select;
mod symbolizer;
mod symbols;
#[cfg(test)]
mod tests;
mod waiting;

pub(crate) use self::{
    capture::{CAPPED, Capture, Position, awaits_followed_child, in_panic_hook, request_boundary},
    neighbours::{Sighted, write_others},
    profile::{ChildSample, ChildSamples, Sample, write_waits},
    symbolizer::Symbols,
};
