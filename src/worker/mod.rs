//! A worker, as the application sees it.

mod exit;
pub(crate) mod hooks;
mod job;
mod mailbox;
mod memory;
pub(crate) mod notice;
mod observe;
#[cfg(unix)]
mod own_recorder;
#[cfg(feature = "serve")]
pub(crate) mod probes;
#[cfg(unix)]
pub(crate) mod recovery;
mod schedule;
#[cfg(unix)]
pub(crate) mod signals;
pub(crate) mod termination;

use std::{
    fmt,
    process::ExitCode,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering},
    },
};

pub use job::JobError;
pub use observe::{Observation, Observer, Phases};

use self::{hooks::Hooks, mailbox::Mailbox};
use crate::{
    config::Settings,
    lifecycle::{
        Event, Lifecycle,
        phase::{Phase, Reason},
    },
    note::stack::Symbols,
    request::{group::RequestGroup, table, tasks, watchdog},
    util::{error::Error, log, sync},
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
pub struct Worker(Arc<Handle>);

/// Closes the lifecycle when the application has dropped its last clone of the worker.
#[derive(Debug)]
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.group.lifecycle().close();
        table::wake_watchdog();
    }
}

/// What `serve_on` has been given. `None` once the boot is over.
#[cfg(feature = "serve")]
type NamedRouters = sync::Mutex<Option<Vec<(String, axum::Router)>>>;

/// What the application's handles share with the exit thread.
#[derive(Debug)]
struct Shared {
    group: Arc<RequestGroup>,
    hooks: Hooks,
    mailbox: Mailbox,
    #[cfg(unix)]
    recorder: std::sync::OnceLock<Option<own_recorder::OwnRecorder>>,
    #[cfg(feature = "serve")]
    probes: probes::Probes,
    #[cfg(feature = "serve")]
    named_routers: NamedRouters,
    /// Our own server runs this worker, and accounts for each connection.
    own_server: bool,
    /// Lastwords may end the process. Relaxed: the flag guards no other memory.
    owns_process: AtomicBool,
}

impl Shared {
    fn owns_process(&self) -> bool {
        self.owns_process.load(Ordering::Relaxed)
    }
}

impl Worker {
    /// A worker that is serving. It handles no signals and ends no process, unless
    /// [`own_process`](Self::own_process) says so.
    #[must_use]
    pub fn new(settings: Settings) -> Self {
        check(&settings);
        let worker = Self::assemble(settings, None, false).with_exit_thread();
        worker.lifecycle().handle(Event::Booted);
        worker
    }

    /// A worker for `serve` or `run`. `index` is `Some` under a supervisor.
    #[cfg(feature = "serve")]
    pub(crate) fn booting(settings: Settings, index: Option<usize>) -> Self {
        Self::assemble(settings, index, true).with_exit_thread()
    }

    /// A worker for a layer that was given none. Nothing can retire it, so it needs no exit thread.
    pub(crate) fn for_lone_layer() -> Self {
        let settings = Settings::new();
        check(&settings);
        let worker = Self::assemble(settings, None, false);
        worker.lifecycle().handle(Event::Booted);
        worker
    }

    fn assemble(settings: Settings, index: Option<usize>, own_server: bool) -> Self {
        let group = Arc::new(RequestGroup::new(settings, index));
        watchdog::watch(&group);
        Self(Arc::new(Handle(Arc::new(Shared {
            mailbox: Mailbox::new(group.clone()),
            group,
            hooks: Hooks::default(),
            #[cfg(unix)]
            recorder: std::sync::OnceLock::new(),
            #[cfg(feature = "serve")]
            probes: probes::Probes::new(),
            #[cfg(feature = "serve")]
            named_routers: sync::Mutex::new(own_server.then(Vec::new)),
            own_server,
            owns_process: AtomicBool::new(index.is_some()),
        }))))
    }

    fn with_exit_thread(self) -> Self {
        tasks::set_default_group(self.group());
        let shared = self.0.0.clone();
        #[cfg(unix)]
        shared.recorder.get_or_init(|| own_recorder::OwnRecorder::start(&shared.group));
        memory::watch(&shared.group);
        sync::spawn("exit", move || exit::run(&shared));
        self
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }

    #[inline]
    pub(crate) fn group(&self) -> &Arc<RequestGroup> {
        &self.shared().group
    }

    pub(crate) fn lifecycle(&self) -> &Arc<Lifecycle> {
        self.group().lifecycle()
    }

    pub(crate) fn hooks(&self) -> &Hooks {
        &self.shared().hooks
    }

    #[cfg(feature = "serve")]
    pub(crate) fn named_routers(&self) -> &NamedRouters {
        &self.shared().named_routers
    }

    pub(crate) fn mailbox(&self) -> &Mailbox {
        &self.shared().mailbox
    }

    /// The worker's place among the supervisor's, from 0. Its successor has the same.
    #[must_use]
    pub fn index(&self) -> usize {
        self.group().index()
    }

    /// Where it is in its life.
    #[must_use]
    pub fn phase(&self) -> Phase {
        self.lifecycle().phase()
    }

    /// Why it quits, once it does.
    #[must_use]
    pub fn reason(&self) -> Option<Reason> {
        self.lifecycle().state().reason()
    }

    /// How many timeouts it has counted.
    #[must_use]
    pub fn timeouts(&self) -> u64 {
        self.group().timeouts()
    }

    /// How many of its requests and jobs have not ended. A request ends with its response body.
    #[must_use]
    pub fn in_flight(&self) -> usize {
        self.group().count(|entry| entry.state().is_open() && !entry.state().kind().is_task())
    }

    /// Asks this worker to quit gracefully. Under a supervisor it serves until its successor is ready.
    pub fn retire(&self) {
        self.lifecycle().handle(Event::Retire(Reason::Application));
    }

    /// Stops the whole server as TERM would, the supervisor and its other workers included.
    pub fn stop_server(&self) {
        if self.group().is_supervised() {
            self.mailbox().ask_to_stop();
        } else {
            self.stop(Reason::Application);
        }
    }

    /// Stops a worker that is the whole server.
    pub(crate) fn stop(&self, reason: Reason) {
        let settings = self.group().settings();
        self.lifecycle().handle(Event::Stop {
            reason,
            delay: reason.delay(settings),
            within: settings.stop_timeout,
        });
    }

    /// Changes a setting for requests that start from now on, in every worker of the server and in
    /// their successors. The value is read as its environment variable would be.
    ///
    /// # Errors
    /// If the value cannot be read, or `name` is not one of `service_timeout`, `term_on_timeout`,
    /// `timeout_window`, `slow_after`, `wait_timeout`, `wait_overtime` and `service_past_wait`.
    pub fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        self.mailbox().change_setting(name, value)
    }

    /// Adds an exit hook. Hooks run after the drain and before the flush, last added first, each with
    /// a share of `hook_timeout`. One that hangs or panics is logged and left behind.
    ///
    /// A hook has a thread and a runtime of its own, so it runs even if the application's is blocked.
    pub fn on_exit<F>(&self, name: impl Into<String>, hook: impl FnOnce(Reason) -> F + Send + 'static)
    where
        F: Future<Output = ()>,
    {
        self.hooks().add(name.into(), hook);
    }

    /// Like [`on_exit`](Self::on_exit), for a hook that blocks.
    pub fn on_exit_blocking(&self, name: impl Into<String>, hook: impl FnOnce(Reason) + Send + 'static) {
        self.hooks().add_blocking(name.into(), hook);
    }

    /// Resolves when the drain begins: the future for `with_graceful_shutdown`.
    pub fn draining(&self) -> impl Future<Output = ()> + Send + use<> {
        let reached = self.lifecycle().reached(Phase::Draining);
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
        self.lifecycle().handle(Event::Drained);
        self.lifecycle().reached(Phase::Exited).await;
        self.lifecycle().state().exit_status().into()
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
        self.group().follow_tokio_clock();
    }
}

/// Warns of what would quietly not work.
pub(crate) fn check(settings: &Settings) {
    static BUILD: Once = Once::new();
    for conflict in settings.conflicts() {
        log::warn(conflict.to_owned());
    }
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
