//! Where a handler is stuck: raw addresses taken cheaply, and turned into frames later.

mod capture;
mod children;
mod described;
mod neighbours;
mod profile;
mod select;
mod statics;
mod symbolizer;
mod symbols;
#[cfg(test)]
mod tests;
mod waiting;

pub(crate) use self::{
    capture::{CAPPED, Capture, Position, awaits_followed_child, in_panic_hook, request_boundary},
    children::{ChildSample, ChildSamples},
    neighbours::{Sighted, write_others},
    profile::{Sample, write_waits},
    symbolizer::Symbols,
};
