//! A route's future, which reaches the layer in its first poll.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum::{response::Response, routing::future::RouteFuture};
use pin_project::pin_project;

use crate::{flight::Answerer, timeout::handoff};

#[pin_project]
pub(super) struct Handler {
    #[pin]
    pub(super) route: RouteFuture<Infallible>,
    pub(super) answerer: Option<Arc<dyn Answerer>>,
}

impl Future for Handler {
    type Output = Result<Response, Infallible>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        handoff::offer(this.answerer.take(), || this.route.poll(cx))
    }
}
