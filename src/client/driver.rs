//! The task behind a connector: it owns the connection and makes every change of state.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep, timeout},
};

use super::{
    BoxFuture, Connector, Error, Notice, State,
    connection::{Connection, Target},
    state::{Route, Status},
};

pub(super) type Callback = Arc<dyn Fn(Connector, Notice) -> BoxFuture<()> + Send + Sync>;

pub(super) struct Driver {
    target: Target,
    reconnect_after: Option<Duration>,
    callbacks: Vec<Callback>,
    status: watch::Sender<Status>,
    /// Each [`Connector`] holds a receiver, so this closes when the last one is dropped.
    users: watch::Sender<()>,
}

impl Driver {
    pub fn new(target: Target, reconnect_after: Option<Duration>, callbacks: Vec<Callback>) -> Self {
        let status = watch::Sender::new(Status { state: State::Connecting, route: Route::Wait });
        Self { target, reconnect_after, callbacks, status, users: watch::Sender::new(()) }
    }

    pub async fn connect(self) -> Result<Connector, Error> {
        let connection = self.target.open().await?;
        self.publish(State::Active, Route::Send(connection.link.clone()));
        Ok(self.spawn(Some(connection)))
    }

    pub fn spawn(self, first: Option<Connection>) -> Connector {
        let connector = self.connector();
        tokio::spawn(async move {
            let error = tokio::select! {
                error = self.run(first) => error,
                () = self.users.closed() => Error::Disconnected,
            };
            self.publish(State::Closed, Route::Fail(error));
        });
        connector
    }

    /// Returns what callers are told from then on.
    async fn run(&self, first: Option<Connection>) -> Error {
        let mut attempted = Instant::now();
        let mut opened = match first {
            Some(connection) => Ok(connection),
            None => self.target.open().await,
        };
        loop {
            let (error, closing) = match opened {
                Ok(connection) => {
                    let (error, closing) = self.serve(connection).await;
                    let route = self.reconnect_after.map_or(Route::Fail(error.clone()), |_| Route::Wait);
                    self.publish(State::GracefulShutdown, route);
                    (error, closing)
                }
                Err(error) => {
                    tracing::warn!("{error}");
                    (error, None)
                }
            };
            let closed = async {
                if let Some(task) = closing {
                    let _ = task.await;
                }
            };
            let Some(interval) = self.reconnect_after else {
                closed.await;
                return error;
            };
            // The next connection doesn't wait for this one to close: a single long response would
            // hold up every caller.
            let pause = sleep(interval.saturating_sub(attempted.elapsed()));
            let mut attempt = pin!(async {
                pause.await;
                (Instant::now(), self.target.open().await)
            });
            (attempted, opened) = tokio::select! {
                outcome = &mut attempt => outcome,
                () = closed => {
                    self.publish(State::Connecting, Route::Wait);
                    attempt.await
                }
            };
        }
    }

    /// Routes requests onto the connection for as long as it should get any. Returns why that ended,
    /// and the connection's task if it is still running.
    async fn serve(&self, connection: Connection) -> (Error, Option<JoinHandle<()>>) {
        let Connection { link, mut watch, mut task } = connection;
        self.publish(State::Active, Route::Send(link.clone()));
        let mut error = Error::Disconnected;
        let noticed = async {
            let notice = watch.notice().await;
            tracing::debug!(reason = ?notice.reason, "the server gave its shutdown notice");
            error = Error::ShutDown(notice.clone());
            self.publish(State::Notified, Route::Send(link.clone()));
            // In a task of their own, so that they run to their end even if the connection ends first.
            let _ = tokio::spawn(run_callbacks(self.callbacks.clone(), self.connector(), notice)).await;
        };
        let open = tokio::select! {
            // A notice that came just ahead of the connection's end still counts.
            biased;
            () = noticed => true,
            _ = &mut task => false,
            () = link.spent() => true,
        };
        (error, open.then_some(task))
    }

    fn publish(&self, state: State, route: Route) {
        self.status.send_replace(Status { state, route });
    }

    fn connector(&self) -> Connector {
        Connector::new(self.status.subscribe(), self.users.subscribe())
    }
}

async fn run_callbacks(callbacks: Vec<Callback>, connector: Connector, notice: Notice) {
    let mut running = JoinSet::new();
    for callback in callbacks {
        let (connector, notice) = (connector.clone(), notice.clone());
        running.spawn(async move { callback(connector, notice).await });
    }
    let finished = timeout(notice.timeout, async {
        while let Some(outcome) = running.join_next().await {
            if let Err(error) = outcome {
                tracing::warn!(%error, "an on_shutdown callback failed");
            }
        }
    });
    if finished.await.is_err() {
        tracing::warn!(count = running.len(), after = ?notice.timeout, "gave up on on_shutdown callbacks");
    }
}
