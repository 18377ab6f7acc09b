//! Wiring: `serve`, `run`, and a worker's life under them.

mod boot;
mod handle;
pub(crate) mod http;
mod listeners;
#[cfg(feature = "supervisor")]
mod run;
mod siblings;

use std::{collections::BTreeMap, fmt, io, os::fd::AsFd, process::ExitCode, time::Duration};

use ::http::{Response, request::Parts};
use bytes::Bytes;
pub use handle::Handle;
use tokio::io::{AsyncRead, AsyncWrite};

use self::siblings::Sibling;
use crate::{
    App, BoxError, Connection, Error, Limit, Settings, Signal, Worker, config::for_each_setting,
    server::http::Wrap, timeout::Rules, util::socket::Bound,
};

/// Serves `app` in this process, in place of `axum::serve`, with settings from the environment.
///
/// Short for [`Server::serve`], which also takes telemetry and exit hooks.
///
/// # Errors
/// If a `LASTWORDS_*` variable or the listener cannot be used.
pub async fn serve(listener: impl AsFd, app: impl App) -> Result<ExitCode, Error> {
    Server::new().with_env()?.serve(listener, async |_| Ok(app)).await
}

/// Builds a server, and then [`serve`](Self::serve)s it in this process or [`run`](Self::run)s it as
/// supervised worker processes. Both apply the [`TimeoutLayer`](crate::TimeoutLayer) themselves.
#[derive(Default)]
#[must_use]
pub struct Server {
    settings: Settings,
    rules: Rules,
    wrap: Option<Wrap>,
    /// Those of `also_listen`, by name.
    addresses: BTreeMap<String, String>,
    named_wraps: BTreeMap<String, Wrap>,
    left_signals: Vec<Signal>,
    handle: Handle,
    #[cfg(feature = "otel")]
    telemetry: Option<crate::otel::Telemetry>,
    #[cfg(feature = "supervisor")]
    hooks: crate::worker::hooks::Hooks,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($argument:ty): $kind:ident = $default:expr;)*) => {
        /// The methods of [`Settings`].
        impl Server {$(
            $(#[$doc])*
            pub fn $name(mut self, value: $argument) -> Self {
                self.settings = self.settings.$name(value);
                self
            }
        )*}
    };
}
for_each_setting!(setters);

impl Server {
    /// A server with the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces every setting. `Server::from(settings)` starts from them.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Reads the `LASTWORDS_*` variables, which override what was set before.
    ///
    /// # Errors
    /// If a value cannot be read. The message names the variable and the value.
    pub fn with_env(mut self) -> Result<Self, Error> {
        self.settings = self.settings.with_env()?;
        Ok(self)
    }

    /// Traces the requests, and flushes when a worker or the supervisor exits.
    #[cfg(feature = "otel")]
    pub fn telemetry(mut self, telemetry: crate::otel::Telemetry) -> Self {
        self.telemetry = Some(telemetry);
        self
    }

    /// See [`TimeoutLayer::budget`](crate::TimeoutLayer::budget).
    pub fn budget(mut self, rule: impl Fn(&Parts) -> Limit + Send + Sync + 'static) -> Self {
        self.rules.set_rule(rule);
        self
    }

    /// See [`TimeoutLayer::timeout_response`](crate::TimeoutLayer::timeout_response).
    pub fn timeout_response(mut self, response: Response<impl Into<Bytes>>) -> Self {
        self.rules.set_response(response);
        self
    }

    /// See [`TimeoutLayer::timeout_response_for`](crate::TimeoutLayer::timeout_response_for).
    pub fn timeout_response_for<B: Into<Bytes>>(
        mut self,
        rule: impl Fn(&Parts) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        self.rules.set_response_rule(rule);
        self
    }

    /// Listens on `address` too, which is `host:port` or `unix:PATH`. Like the main listener it stays open
    /// while workers are replaced, and under `run` a socket of that `name` from systemd takes its place.
    ///
    /// ```no_run
    /// use axum::{Router, routing::get};
    ///
    /// lastwords::Server::new().also_listen("admin", "127.0.0.1:9000").run(async |worker| {
    ///     worker.serve_on("admin", Router::new().route("/version", get(async || "1.4.2")));
    ///     Ok(Router::new().route("/", get(async || "hello")))
    /// })?;
    /// # Ok::<_, lastwords::Error>(())
    /// ```
    pub fn also_listen(mut self, name: impl Into<String>, address: impl ToString) -> Self {
        self.addresses.insert(name.into(), address.to_string().trim().to_owned());
        self
    }

    /// Passes each connection to the main listener through `wrap`, typically a TLS handshake. It runs in
    /// the connection's own task, within `header_timeout`. Spans then have `url.scheme = https`.
    pub fn wrap_connections<F, S>(mut self, wrap: impl Fn(Connection) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.wrap = Some(Wrap::new(wrap));
        self
    }

    /// Like [`wrap_connections`](Self::wrap_connections), for a listener of [`also_listen`](Self::also_listen).
    pub fn wrap_connections_on<F, S>(
        mut self,
        name: impl Into<String>,
        wrap: impl Fn(Connection) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.named_wraps.insert(name.into(), Wrap::new(wrap));
        self
    }

    /// Installs no handler for `signal`, in the supervisor or in a worker.
    pub fn leave_signal(mut self, signal: Signal) -> Self {
        self.left_signals.push(signal);
        self
    }

    /// A handle that stops the server, changes its settings or tells where it listens, while it runs.
    #[must_use]
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Serves the application that `boot` makes, in this process and on the calling runtime, until a
    /// stop signal or until the worker retires. Then come the drain, the hooks and the flush.
    ///
    /// The status is a failure if the worker quit by itself. If a thread is blocked or the drain was
    /// cut, this does not return but ends the process with that status, because dropping the runtime
    /// could wait for ever. Other calls of `serve` on this runtime or on the main thread quit with it.
    ///
    /// # Errors
    /// If `boot` fails, or `listener` or `health_listen` cannot be used.
    pub async fn serve<A, F>(
        self,
        listener: impl AsFd,
        boot: impl FnOnce(Worker) -> F,
    ) -> Result<ExitCode, Error>
    where
        A: App,
        F: Future<Output = Result<A, BoxError>>,
    {
        let bound = listener.as_fd().try_clone_to_owned().and_then(Bound::from_fd);
        drop(listener);
        let bound = bound.map_err(Error::io("use the listening socket"))?;
        let (listeners, probes) = self.bind(Some(bound), Vec::new())?;
        let worker = self.lone_worker(&listeners, probes)?;
        let sibling = Sibling::new(worker.lifecycle().clone());
        tokio::join!(biased; sibling.retire_together(), self.run_worker(worker, listeners, boot)).1
    }
}

impl From<Settings> for Server {
    fn from(settings: Settings) -> Self {
        Self::new().settings(settings)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("settings", &self.settings)
            .field("rules", &self.rules)
            .finish_non_exhaustive()
    }
}
