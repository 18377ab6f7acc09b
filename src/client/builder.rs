//! A connector's settings.

use std::{fmt, sync::Arc, time::Duration};

use http::{Uri, uri::Scheme};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    BoxFuture, Connector, Error, Notice,
    connection::{self, Dial, Target},
    driver::{Callback, Driver},
    io::Io,
};
use crate::BoxError;

/// Configures a [`Connector`]. Made by [`Connector::builder`].
#[derive(Clone)]
#[must_use = "a builder does nothing until it connects"]
pub struct Builder {
    origin: Uri,
    watch_path: String,
    connect_timeout: Duration,
    reconnect_after: Option<Duration>,
    dial: Option<Dial>,
    callbacks: Vec<Callback>,
}

impl Builder {
    pub(super) fn new(origin: Uri) -> Self {
        Self {
            origin,
            watch_path: crate::WATCH_PATH.to_owned(),
            connect_timeout: Duration::from_secs(10),
            reconnect_after: None,
            dial: None,
            callbacks: Vec::new(),
        }
    }

    /// Reconnects whenever the connection is given up or lost, starting attempts at least this far
    /// apart. A connection older than that is replaced at once. Off by default.
    ///
    /// Callers wait for as long as it takes, so give them a timeout of their own.
    pub fn reconnect_after(mut self, interval: Duration) -> Self {
        self.reconnect_after = Some(interval);
        self
    }

    /// The time that one attempt has until the server has spoken HTTP/2. 10 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Where the server's watch endpoint is, if not at [`WATCH_PATH`](crate::WATCH_PATH).
    pub fn watch_path(mut self, path: impl Into<String>) -> Self {
        self.watch_path = path.into();
        self
    }

    /// Adds a callback for each shutdown notice. Requests that it sends, through the connector it is
    /// given or any other clone, still reach the worker that is leaving.
    ///
    /// Callbacks run side by side, each in its own task. One that panics, or is still running after
    /// [`Notice::timeout`], is logged and given up.
    pub fn on_shutdown<F, Fut>(mut self, callback: F) -> Self
    where
        F: Fn(Connector, Notice) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.callbacks.push(Arc::new(move |connector, notice| Box::pin(callback(connector, notice))));
        self
    }

    /// Opens each connection with this function in place of plain TCP: for TLS (offer `h2` by ALPN),
    /// a Unix socket or socket options. The origin then only names the requests' scheme and authority.
    pub fn connect_with<F, Fut, T, E>(mut self, connect: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
        T: AsyncRead + AsyncWrite + Send + 'static,
        E: Into<BoxError>,
    {
        self.dial = Some(Arc::new(move || -> BoxFuture<Result<Io, BoxError>> {
            let opening = connect();
            Box::pin(async move { Ok(Io::new(opening.await.map_err(Into::into)?)) })
        }));
        self
    }

    /// Connects, and fails if this first attempt does.
    pub async fn connect(self) -> Result<Connector, Error> {
        let driver = self.into_driver()?;
        driver.connect().await
    }

    /// Returns at once and connects in the background, so that with
    /// [`reconnect_after`](Self::reconnect_after) a client can start before its server.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn connect_lazy(self) -> Result<Connector, Error> {
        Ok(self.into_driver()?.spawn(None))
    }

    fn into_driver(self) -> Result<Driver, Error> {
        let refuse = |problem| Error::Setup(format!("origin {}: {problem}", self.origin));
        let scheme = self.origin.scheme().cloned().unwrap_or(Scheme::HTTP);
        let authority = self.origin.authority().cloned().ok_or_else(|| refuse("it has no host"))?;
        if authority.as_str().contains('@') {
            return Err(Error::Setup("the origin holds credentials; send them in a header".to_owned()));
        }
        if !matches!(self.origin.path(), "" | "/") || self.origin.query().is_some() {
            return Err(refuse("give only the scheme, host and port"));
        }
        let dial = match self.dial {
            Some(dial) => dial,
            None if scheme == Scheme::HTTP => connection::tcp(&authority),
            None => return Err(refuse("only plain http is built in; supply TLS with connect_with")),
        };
        let watch_path = Some(&self.watch_path)
            .filter(|path| path.starts_with('/'))
            .and_then(|path| path.parse().ok())
            .ok_or_else(|| Error::Setup(format!("watch path {:?} is not a path", self.watch_path)))?;
        let target = Target { scheme, authority, watch_path, dial, timeout: self.connect_timeout };
        Ok(Driver::new(target, self.reconnect_after, self.callbacks))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("origin", &self.origin)
            .field("watch_path", &self.watch_path)
            .field("connect_timeout", &self.connect_timeout)
            .field("reconnect_after", &self.reconnect_after)
            .finish_non_exhaustive()
    }
}
