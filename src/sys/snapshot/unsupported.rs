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
