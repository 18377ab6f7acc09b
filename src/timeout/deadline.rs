use std::time::Duration;

use crate::{
    request::RequestHandle,
    util::{clock, clock::NEVER},
};

/// A request's deadline, for its handler to read and extend. An axum extractor.
///
/// ```
/// use std::time::Duration;
///
/// async fn search(deadline: lastwords::Deadline) -> String {
///     deadline.extend(Duration::from_secs(5));
///     format!("{:?} left for the database", deadline.remaining())
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Deadline(RequestHandle);

impl Deadline {
    /// The deadline of the request whose handler is calling. A task that the handler spawns has
    /// none of its own: move this one into it.
    #[must_use]
    pub fn current() -> Option<Self> {
        RequestHandle::current().map(Self)
    }

    /// The time left; zero once the request is over, and `None` if it is exempt.
    #[must_use]
    pub fn remaining(&self) -> Option<Duration> {
        let left = self.0.with(|entry| match entry.deadline() {
            _ if !entry.is_open() => 0,
            NEVER => NEVER,
            deadline => deadline.saturating_sub(entry.worker().now()),
        });
        clock::duration(left.unwrap_or(0))
    }

    /// Grants the request `more` time, up to what its `grpc-timeout` or `wait_timeout` leaves.
    /// Does nothing once the request has been answered.
    pub fn extend(&self, more: Duration) {
        self.0.change(|entry| {
            entry.adopt(Some(entry.budget.granted.saturating_add(clock::nanos(more))), None, None)
        });
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Deadline {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(_: &mut http::request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        Self::current().ok_or(crate::request::reply::NO_LAYER)
    }
}
