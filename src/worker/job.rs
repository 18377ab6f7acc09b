//! Work that is no request.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use http::Request;

use super::Worker;
use crate::{
    lifecycle::phase::Phase,
    note::Cause,
    request::{
        InFlight,
        budget::Budget,
        entry::Start,
        events::RequestState,
        head::{Head, Known},
        reply::Protocol,
        sink::Outcome,
        state::{Kind, Terms},
    },
    util::clock::{self, NEVER},
};

/// Why a [job](Worker::job) gave no output. Its note has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the job did not finish: {}", cause.as_str())]
#[non_exhaustive]
pub struct JobError {
    /// It timed out, panicked, was cut by the drain, or was refused.
    pub cause: Cause,
}

/// Gives a job that is dropped its note, while its future can still be polled.
struct Running<'a, F: Future> {
    in_flight: Option<InFlight>,
    future: Pin<&'a mut Option<F>>,
}

impl<F: Future> Drop for Running<'_, F> {
    fn drop(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight
                .cancel(|cx| self.future.as_mut().as_pin_mut().expect("it has not ended").poll(cx).map(drop));
            let _ = in_flight.run(|| self.future.set(None));
        }
    }
}

impl Worker {
    /// Runs `future` as a request would be run: with a deadline, a span called `name`, a note if it does not
    /// finish, the count toward `term_on_timeout`, and a place in the recorder and in the drain. A `budget` of
    /// `None` is no deadline. The name should come from a small set, as a route does.
    ///
    /// ```
    /// # async fn next_message() -> String { String::new() }
    /// # async fn handle(_: String) {}
    /// # async fn consume(worker: lastwords::Worker) {
    /// use std::time::Duration;
    ///
    /// while let Some(message) = worker.until_draining(next_message()).await {
    ///     if let Err(error) = worker.job("deliver", Duration::from_secs(30), handle(message)).await {
    ///         eprintln!("{error}");
    ///     }
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    /// If it times out, panics or is cut by the drain. The future is then dropped.
    pub async fn job<F: Future>(
        &self,
        name: &str,
        budget: impl Into<Option<Duration>>,
        future: F,
    ) -> Result<F::Output, JobError> {
        let mut future = pin!(Some(future));
        let mut running =
            Running { in_flight: Some(self.start_job(name, budget.into())), future: future.as_mut() };
        let Running { in_flight, future } = &mut running;
        let polled = poll_fn(|cx| {
            let in_flight = in_flight.as_mut().expect("it has not ended");
            in_flight.poll(cx, |cx| future.as_mut().as_pin_mut().expect("it has not ended").poll(cx))
        })
        .await;

        let in_flight = in_flight.take().expect("it has just ended");
        let failed = match polled {
            Ok(output) => match in_flight.complete(Outcome::default) {
                Ok(()) => return Ok(output),
                Err(failed) => failed,
            },
            Err(_) => in_flight,
        };
        let _ = failed.run(|| future.set(None));
        Err(JobError { cause: failed.cause().unwrap_or(Cause::Shutdown) })
    }

    fn start_job(&self, name: &str, budget: Option<Duration>) -> InFlight {
        let (group, granted) = (self.group(), clock::limit(budget));
        let terms = Terms {
            kind: Kind::Job,
            protocol: Protocol::Http,
            budget: Budget::new(group.now(), granted, NEVER),
            exempt: granted == NEVER,
            service_timeout: group.live().service_timeout.get(),
            // That setting is measured against what requests take.
            slow_after: NEVER,
            stall_timeout: NEVER,
        };
        let (request, mut known) = (Request::new(()), Known::of_job());
        let head = Head { route: name, ..Head::of(&request, &mut known) };
        let in_flight = InFlight::start(Start {
            group,
            terms,
            head: &head,
            wait: None,
            timeout_response: None,
            responder: None,
        });
        in_flight.announce(RequestState::Started, Duration::ZERO);
        // The drain is over, and nothing would wait for it.
        if self.phase() >= Phase::Exiting {
            in_flight.fail(Cause::Shutdown, None);
        }
        in_flight
    }

    /// Whether the drain has begun, so that a loop should take no more work.
    #[must_use]
    pub fn is_draining(&self) -> bool {
        self.lifecycle().is_draining()
    }

    /// The output of `future`, or `None` once the drain has begun. It is for the wait for the next piece of
    /// work, which must be safe to drop.
    pub async fn until_draining<F: Future>(&self, future: F) -> Option<F::Output> {
        let (mut future, mut draining) = (pin!(future), pin!(self.draining()));
        poll_fn(|cx| match draining.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => future.as_mut().poll(cx).map(Some),
        })
        .await
    }
}
