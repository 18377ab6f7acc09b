//! A buffer to encode a span in, which each thread keeps.

use std::{
    cell::Cell,
    mem,
    ops::{Deref, DerefMut},
};

/// A buffer that one huge span has grown is not kept.
const KEPT: usize = 64 << 10;

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Empty when it is taken, and given back when it is dropped.
pub(in crate::otel) struct Scratch(Vec<u8>);

impl Scratch {
    #[inline]
    pub(in crate::otel) fn take() -> Self {
        Self(SPARE.try_with(Cell::take).unwrap_or_default())
    }
}

impl Deref for Scratch {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if self.0.capacity() <= KEPT {
            self.0.clear();
            let _ = SPARE.try_with(|spare| spare.set(mem::take(&mut self.0)));
        }
    }
}
