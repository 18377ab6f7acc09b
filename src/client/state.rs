//! What the driver publishes, and how callers and observers read it.

use tokio::sync::watch;

use super::{Error, connection::Link};

/// Where a [`Connector`](super::Connector) is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// There is no connection and one is being made, or will be after `reconnect_after`. Callers wait.
    Connecting,
    /// Requests go onto the connection.
    Active,
    /// The notice has come and the `on_shutdown` callbacks are running. Requests still go onto the
    /// connection.
    Notified,
    /// No new request goes onto the connection, which closes once those in flight are done. Callers
    /// wait for the next connection if `reconnect_after` is set, and fail if not.
    GracefulShutdown,
    /// The connection has ended and there will be no other.
    Closed,
}

/// Follows a connector's [`State`] without keeping the connector alive.
///
/// The latest value wins: a slow reader misses states and delays nothing.
#[derive(Clone, Debug)]
pub struct States(watch::Receiver<Status>);

impl States {
    pub(super) fn new(mut status: watch::Receiver<Status>) -> Self {
        status.mark_changed();
        Self(status)
    }

    /// The current state on the first call, and after that the next change. `None` follows
    /// [`State::Closed`].
    pub async fn next(&mut self) -> Option<State> {
        self.0.changed().await.ok()?;
        Some(self.0.borrow_and_update().state)
    }
}

#[derive(Debug)]
pub(super) struct Status {
    pub state: State,
    pub route: Route,
}

/// What happens to a new request.
#[derive(Clone, Debug)]
pub(super) enum Route {
    Send(Link),
    Wait,
    Fail(Error),
}

impl Status {
    /// Where a request goes now, or `None` if it has to wait.
    pub fn link(&self) -> Option<Result<Link, Error>> {
        match &self.route {
            Route::Send(link) if !link.is_spent() => Some(Ok(link.clone())),
            Route::Send(_) | Route::Wait => None,
            Route::Fail(error) => Some(Err(error.clone())),
        }
    }
}

/// Waits until a request can be sent, or never can.
pub(super) async fn next_link(mut status: watch::Receiver<Status>) -> Result<Link, Error> {
    loop {
        if let Some(link) = status.borrow_and_update().link() {
            return link;
        }
        status.changed().await.map_err(|_| Error::Disconnected)?;
    }
}
