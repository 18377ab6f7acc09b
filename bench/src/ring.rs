//! Keeps a number of requests in flight on one thread, polling them by hand.

use std::{
    cell::Cell,
    convert::Infallible,
    hint::black_box,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use axum::{body::Body, extract::Request, response::Response};
use tower::Service;

use crate::cases::Case;

thread_local! {
    /// The handler leaves its request here for the next call, so none is built or dropped while timing.
    static REQUEST: Cell<Option<Request>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug)]
pub struct Handler {
    pub suspends: bool,
}

impl Service<Request> for Handler {
    type Response = Response;
    type Error = Infallible;
    type Future = Self;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request) -> Self {
        REQUEST.set(Some(request));
        black_box(*self)
    }
}

impl Future for Handler {
    type Output = Result<Response, Infallible>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        // The ring polls again unasked, so no wake-up is needed.
        match std::mem::take(&mut self.suspends) {
            true => Poll::Pending,
            false => Poll::Ready(Ok(Response::new(Body::empty()))),
        }
    }
}

/// Gives each place a waker of its own that costs what a task's does: an atomic count.
struct Task;

impl Wake for Task {
    fn wake(self: Arc<Self>) {}
}

struct Place<F> {
    future: Pin<Box<Option<F>>>,
    waker: Waker,
}

impl<F: Future> Place<F> {
    /// Whether the place is free afterwards.
    #[inline]
    fn poll(&mut self) -> bool {
        let Some(future) = self.future.as_mut().as_pin_mut() else { return true };
        let polled = future.poll(&mut Context::from_waker(&self.waker));
        let ready = black_box(&polled).is_ready();
        if ready {
            self.future.set(None);
        }
        ready
    }
}

pub struct Ring<S: Service<Request>> {
    service: S,
    places: Vec<Place<S::Future>>,
    next: usize,
}

impl<S: Service<Request>> Ring<S> {
    /// A ring with nothing in flight yet, for use on the calling thread.
    pub fn new(service: S, case: Case) -> Self {
        REQUEST.set(Some(case.request()));
        let place = |_| Place { future: Box::pin(None), waker: Arc::new(Task).into() };
        Self { service, places: (0..case.in_flight).map(place).collect(), next: 0 }
    }

    /// Finishes the oldest request and starts a new one, `count` times.
    pub fn turn(&mut self, count: u64) {
        for _ in 0..count {
            let place = &mut self.places[self.next];
            assert!(place.poll(), "a handler suspends only once");
            let ready = self.service.poll_ready(&mut Context::from_waker(&place.waker));
            assert!(matches!(ready, Poll::Ready(Ok(()))));
            let request = REQUEST.take().expect("the last request reached the handler");
            place.future.set(Some(self.service.call(request)));
            place.poll();
            self.next = if self.next + 1 == self.places.len() { 0 } else { self.next + 1 };
        }
    }
}

impl<S: Service<Request>> Drop for Ring<S> {
    /// Dropped requests would be reported as cancelled, in the time of the next benchmark.
    fn drop(&mut self) {
        self.places.iter_mut().for_each(|place| _ = place.poll());
    }
}
