//! Where there is no way to take another thread's stack.

use std::time::Instant;

use super::ThreadId;

#[derive(Debug)]
pub(crate) enum Snapshot {}

impl Snapshot {
    pub(crate) fn ask(_thread: ThreadId) -> Option<Self> {
        None
    }

    pub(crate) fn wait(self, _deadline: Instant) -> Option<Vec<usize>> {
        match self {}
    }

    pub(super) fn peek(_thread: ThreadId) -> Option<Vec<usize>> {
        None
    }
}

pub(crate) enum Crashes {}

impl Crashes {
    pub(crate) fn watch() -> Option<Self> {
        None
    }

    pub(crate) fn next(&mut self, _record: impl FnOnce(i32, ThreadId, &[usize])) {
        match *self {}
    }
}

#[cfg(feature = "supervisor")]
pub(crate) fn stacks_of(
    _process: u32,
    _images: &[crate::sys::images::Image],
) -> std::collections::BTreeMap<u32, Vec<usize>> {
    std::collections::BTreeMap::new()
}
