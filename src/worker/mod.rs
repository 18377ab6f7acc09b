//! A worker, as the application sees it.

pub(crate) mod exit;
pub(crate) mod hooks;
pub(crate) mod notice;
mod observe;
#[cfg(feature = "serve")]
pub(crate) mod probes;
mod schedule;
#[cfg(unix)]
pub(crate) mod signals;

use std::{
    collections::BTreeMap,
    fmt,
    process::ExitCode,
    sync::{Arc, Once},
    time::Instant,
};

pub use observe::{Observation, Observer, Phases};

use self::hooks::Hooks;
use crate::{
    Error, Settings,
    lifecycle::phase::{Phase, Reason},
    note::stack::Symbols,
    request::{RequestHandle, group::WorkerState, panic, table, watchdog},
    util::{log, sync, sync::Mutex},
};

/// One serving process: its count of timeouts, its phase, its reason to quit and its exit hooks.
///
/// `serve` and `run` make one and hand it to the boot closure. With the layer alone, make one with
/// [`Worker::new`]. Clones are the same worker.
///
/// ```no_run
/// use axum::{Router, routing::get};
/// use lastwords::{Settings, TimeoutLayer, Worker};
///
/// # async fn serve() -> Result<std::process::ExitCode, lastwords::BoxError> {
/// let worker = Worker::new(Settings::new().term_on_timeout(1).with_env()?);
/// worker.on_exit("goodbye", async |reason| println!("quitting: {reason}"));
/// let app = Router::new().route("/", get(async || "hello")).layer(TimeoutLayer::for_worker(&worker));
///
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
/// axum::serve(listener, app).with_graceful_shutdown(worker.draining()).await?;
/// Ok(worker.finish().await)
/// # }
/// ```
#[derive(Clone)]
pub struct Worker {
    pub(crate) state: Arc<WorkerState>,
    pub(crate) parts: Arc<Parts>,
}

/// What only the worker's own threads use.
#[derive(Debug, Default)]
pub(crate) struct Parts {
    pub(crate) hooks: Hooks,
    /// Changed settings that the supervisor has not been told yet.
    pub(crate) changes: Mutex<BTreeMap<String, String>>,
    /// The whole server's state as JSON, which the supervisor sends when `Life::status_wanted` rises.
    #[cfg(feature = "serve")]
    pub(crate) cluster_status: tokio::sync::watch::Sender<String>,
}

impl Worker {
    /// A worker that is serving. It handles no signals and ends no process, unless
    /// [`own_process`](Self::own_process) says so.
    #[must_use]
    pub fn new(settings: Settings) -> Self {
        check(&settings);
        let worker = Self::booting(settings, None);
        worker.state.update(|life| life.advance(Phase::Serving));
        worker
    }

    /// `index` is `Some` under a supervisor.
    pub(crate) fn booting(settings: Settings, index: Option<usize>) -> Self {
        panic::watch(|| RequestHandle::current().is_some());

        let parts = Arc::<Parts>::default();
        let hooks = parts.hooks.clone();
        let depart =
            move |state: Arc<WorkerState>| drop(sync::spawn("exit", move || exit::run(&state, &hooks)));
        let state = Arc::new(WorkerState::new(settings, index, Box::new(depart)));
        watchdog::watch(&state);
        Self { state, parts }
    }

    /// The worker's place among the supervisor's, from 0. Its successor has the same.
    #[must_use]
    pub fn index(&self) -> usize {
        self.state.index.unwrap_or(0)
    }

    /// Where it is in its life.
    #[must_use]
    pub fn phase(&self) -> Phase {
        self.state.read(|life| life.status.phase)
    }

    /// Why it quits, once it does.
    #[must_use]
    pub fn reason(&self) -> Option<Reason> {
        self.state.read(|life| life.status.reason)
    }

    /// How many timeouts it has counted.
    #[must_use]
    pub fn timeouts(&self) -> u64 {
        self.state.tally.lock().total
    }

    /// How many of its requests have no response yet.
    #[must_use]
    pub fn in_flight(&self) -> usize {
        table::count(&self.state, |_, entry| entry.is_open())
    }

    /// Asks this worker to quit gracefully. Under a supervisor it serves until its successor is ready.
    pub fn retire(&self) {
        self.state.retire(Reason::Application);
    }

    /// Stops the whole server as TERM would, the supervisor and its other workers included.
    pub fn stop_server(&self) {
        match self.state.index {
            Some(_) => self.state.update(|life| life.wants_stop = true),
            None => self.stop(Reason::Application),
        }
    }

    /// Stops a worker that is the whole server.
    pub(crate) fn stop(&self, reason: Reason) {
        let settings = &self.state.settings;
        let delay = reason.delay(settings);
        self.state.update(|life| life.stop(reason, Instant::now(), delay, settings.stop_timeout));
    }

    /// Changes a setting for requests that start from now on, in every worker of the server and in
    /// their successors. The value is read as its environment variable would be.
    ///
    /// # Errors
    /// If the value cannot be read, or `name` is not one of `service_timeout`, `term_on_timeout`,
    /// `timeout_window`, `slow_after`, `wait_timeout`, `wait_overtime` and `service_past_wait`.
    pub fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        let mut changes = self.parts.changes.lock();
        self.state.live.change(name, value)?;
        changes.insert(name.to_owned(), value.to_owned());
        drop(changes);
        self.state.update(|_| {});
        Ok(())
    }

    /// Adds an exit hook. Hooks run after the drain and before the flush, last added first, each with
    /// a share of `hook_timeout`. One that hangs or panics is logged and left behind.
    ///
    /// A hook has a thread and a runtime of its own, so it runs even if the application's is blocked.
    pub fn on_exit<F>(&self, name: impl Into<String>, hook: impl FnOnce(Reason) -> F + Send + 'static)
    where
        F: Future<Output = ()>,
    {
        self.parts.hooks.add(name.into(), hook);
    }

    /// Like [`on_exit`](Self::on_exit), for a hook that blocks.
    pub fn on_exit_blocking(&self, name: impl Into<String>, hook: impl FnOnce(Reason) + Send + 'static) {
        self.parts.hooks.add_blocking(name.into(), Box::new(hook));
    }

    /// Resolves when the drain begins: the future for `with_graceful_shutdown`.
    pub fn draining(&self) -> impl Future<Output = ()> + Send + use<> {
        let reached = self.state.reached(Phase::Draining);
        async { _ = reached.await }
    }

    /// Says that the server has drained, and waits for the hooks and the flush. If this is not called,
    /// they run at `drain_timeout` all the same.
    ///
    /// The status is a failure if the worker quit by itself, so that whatever started it starts another.
    pub async fn finish(&self) -> ExitCode {
        if self.phase() < Phase::Retiring {
            self.stop(Reason::Application);
        }
        self.state.update(|life| life.drained = true);
        self.state.reached(Phase::Exited).await;
        self.state.read(exit::status).into()
    }

    /// Lets the worker handle TERM, QUIT and INT, and end the process after its flush if the
    /// application cannot: because its server never finished draining, or a thread is blocked.
    ///
    /// # Errors
    /// If the signal handlers cannot be installed.
    #[cfg(unix)]
    pub fn own_process(&self) -> Result<(), Error> {
        signals::stop_on_signals(self, &[])
    }

    /// For tests: keeps this worker's deadlines on tokio's clock, so that they pass without waiting
    /// under `#[tokio::test(start_paused = true)]`. Call it inside the runtime, before any request.
    /// A handler that blocks its thread is then not detected.
    pub fn follow_tokio_clock(&self) {
        self.state.simulated.get_or_init(tokio::time::Instant::now);
    }
}

/// Warns of what would quietly not work.
pub(crate) fn check(settings: &Settings) {
    static BUILD: Once = Once::new();
    settings.conflicts().for_each(|conflict| log::warn(conflict.to_owned()));
    BUILD.call_once(|| {
        // A worker's supervisor has said it already.
        if std::env::var_os(crate::config::ROLE).is_none() && !Symbols::has_line_tables() {
            log::warn(
                "this build has no line tables, so notes cannot name a file and a line; set debug = \"limited\" \
                 under [profile.release] in Cargo.toml, and do not strip the binary"
                    .to_owned(),
            );
        }
    });
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("index", &self.index())
            .field("phase", &self.phase())
            .finish_non_exhaustive()
    }
}
