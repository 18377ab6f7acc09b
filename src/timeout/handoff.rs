//! How our own server gives the layer its way to answer. A request extension would cost an allocation.

use std::{cell::Cell, sync::Arc};

use crate::flight::Answerer;

thread_local! {
    static OFFERED: Cell<Option<Arc<dyn Answerer>>> = const { Cell::new(None) };
}

/// Offers `answerer`, if there is one, to the request that starts during `poll`.
#[cfg(feature = "serve")]
#[inline]
pub(crate) fn offer<T>(answerer: Option<Arc<dyn Answerer>>, poll: impl FnOnce() -> T) -> T {
    OFFERED.set(answerer);
    let polled = poll();
    OFFERED.set(None);
    polled
}

#[inline]
pub(super) fn take() -> Option<Arc<dyn Answerer>> {
    OFFERED.try_with(Cell::take).ok().flatten()
}
