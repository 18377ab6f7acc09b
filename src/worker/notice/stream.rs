use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;
use pin_project::pin_project;

use super::Notice;
use crate::lifecycle::phase::Reason;

/// A stream that ends on the shutdown notice; see [`Notice::end_stream`].
#[pin_project]
#[must_use = "streams do nothing unless polled"]
pub struct UntilNotice<S, F> {
    #[pin]
    stream: S,
    given: Pin<Box<dyn Future<Output = Reason> + Send>>,
    /// `None` once the notice has been given.
    last: Option<F>,
    _notice: Notice,
}

impl<S, F> UntilNotice<S, F> {
    pub(super) fn new(notice: Notice, stream: S, last: F) -> Self {
        Self { stream, given: Box::pin(notice.given()), last: Some(last), _notice: notice }
    }
}

impl<S: Stream, F: FnOnce(Reason) -> Option<S::Item>> Stream for UntilNotice<S, F> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        if this.last.is_none() {
            return Poll::Ready(None);
        }
        // The notice first, or a stream that is always ready would never hear it.
        match this.given.as_mut().poll(cx) {
            Poll::Ready(reason) => Poll::Ready(this.last.take().and_then(|last| last(reason))),
            Poll::Pending => this.stream.poll_next(cx),
        }
    }
}

impl<S, F> fmt::Debug for UntilNotice<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UntilNotice").field("given", &self.last.is_none()).finish_non_exhaustive()
    }
}
