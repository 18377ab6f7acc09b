use std::time::Duration;

use crate::{
    request::{
        RequestHandle,
        state::{Event, Kind},
    },
    util::{clock, clock::NEVER},
};

/// How long a call to something else may outlast the request.
const NOTE_FIRST: Duration = Duration::from_millis(50);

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
    /// The deadline of the request or job whose code is calling, be it through a [followed](crate::follow)
    /// child. Any other task has none of its own: move this one into it.
    #[must_use]
    pub fn current() -> Option<Self> {
        RequestHandle::current().map(Self)
    }

    /// The time left; zero once the request is over. `None` if it is exempt, if its response body streams, and
    /// in [spawned](crate::spawn) work that has outlived it.
    #[must_use]
    pub fn remaining(&self) -> Option<Duration> {
        let left = self.0.with(|entry| match entry.state().deadline() {
            _ if !entry.state().is_open() => None,
            _ if entry.state().kind() == Kind::Body => Some(NEVER),
            NEVER => Some(NEVER),
            deadline => Some(deadline.saturating_sub(entry.group().now())),
        });
        let in_task = || RequestHandle::innermost()?.with(|entry| entry.state().kind().is_task());
        clock::duration(left.flatten().unwrap_or_else(|| if in_task() == Some(true) { NEVER } else { 0 }))
    }

    /// The timeout to give a call to something else: what is left and 50 ms, so that the request's own note
    /// comes first and names the call, or `most` if that is less. It is at least a millisecond, because
    /// PostgreSQL and others take zero for no limit.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn rates(client: reqwest::Client, deadline: lastwords::Deadline) -> reqwest::Result<reqwest::Response> {
    /// client.get("http://127.0.0.1:3001/rates").timeout(deadline.timeout(Duration::from_secs(5))).send().await
    /// # }
    /// ```
    #[must_use]
    pub fn timeout(&self, most: Duration) -> Duration {
        let left =
            self.remaining().map_or(most, |left| if left.is_zero() { left } else { left + NOTE_FIRST });
        left.min(most).max(Duration::from_millis(1))
    }

    /// Grants the request `more` time, up to what its `grpc-timeout` or `wait_timeout` leaves.
    /// Does nothing once the request has been answered.
    pub fn extend(&self, more: Duration) {
        self.0.with(|entry| entry.handle(Event::Extend(clock::nanos(more))));
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Deadline {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(_: &mut http::request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        Self::current().ok_or(crate::request::reply::NO_LAYER)
    }
}
