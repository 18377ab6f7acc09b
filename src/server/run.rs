//! `run`: the same program as a supervisor, as one of its workers, or alone.

use std::{
    num::NonZero,
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use super::Server;
use crate::{
    App, BoxError, Error, Reason, Signal, Worker,
    lifecycle::Event,
    request::blocking::MOST_HANDED_OVER,
    supervisor,
    supervisor::link::Link,
    sys,
    util::{log, socket::Listeners},
    worker::{signals, termination},
};

/// tokio's default for `max_blocking_threads`.
const BLOCKING_POOL: usize = 512;
/// The time that the runtime has to drop its tasks, once the worker has exited.
const SHUTDOWN_WAIT: Duration = Duration::from_millis(500);

impl Server {
    /// Adds an exit hook of the supervisor's. It runs once, after the last worker is gone, and is told
    /// why the server stops. With `workers = 0` it runs after the worker's own hooks.
    pub fn on_supervisor_exit<F>(
        self,
        name: impl Into<String>,
        hook: impl FnOnce(Reason) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = ()>,
    {
        self.hooks.add(name.into(), hook);
        self
    }

    /// Runs the server until it is stopped. Call it as the body of a plain `main`, outside any runtime.
    ///
    /// This process becomes the supervisor. It starts each worker by executing the program again, so
    /// everything before this call runs in every process, and `boot` runs in every worker: on a new
    /// runtime, while the worker that it replaces still serves.
    ///
    /// ```no_run
    /// use axum::{Router, routing::get};
    ///
    /// fn main() -> Result<std::process::ExitCode, lastwords::Error> {
    ///     lastwords::Server::new().term_on_timeout(1).with_env()?.run(async |worker| {
    ///         worker.on_exit("goodbye", async |reason| println!("quitting: {reason}"));
    ///         Ok(Router::new().route("/", get(async || "hello")))
    ///     })
    /// }
    /// ```
    ///
    /// # Errors
    /// If an address cannot be used, or no worker ever boots.
    pub fn run<A, F>(self, boot: impl FnOnce(Worker) -> F) -> Result<ExitCode, Error>
    where
        A: App,
        F: Future<Output = Result<A, BoxError>>,
    {
        if tokio::runtime::Handle::try_current().is_ok() {
            return Err(Error::Setup(
                "Server::run makes its own runtime; take #[tokio::main] off main, or use Server::serve"
                    .to_owned(),
            ));
        }
        let result = match Link::inherited() {
            Ok(Some(inherited)) => self.run_supervised(inherited, boot),
            Ok(None) => {
                let settings = self.settings.clone();
                self.run_first(boot).inspect_err(|error| termination::write(&settings, &error.to_string()))
            }
            Err(error) => Err(error),
        };
        log::flush();
        result
    }

    /// In the process that the user started.
    fn run_first<A, F>(self, boot: impl FnOnce(Worker) -> F) -> Result<ExitCode, Error>
    where
        A: App,
        F: Future<Output = Result<A, BoxError>>,
    {
        let passed = sys::process::activated_sockets().map_err(Error::io("use the sockets from systemd"))?;
        let (listeners, probes) = self.bind(None, passed)?;
        if self.settings.workers > 0 {
            self.check();
            return supervisor::run(supervisor::Setup {
                #[cfg(feature = "otel")]
                sink: self.telemetry.as_ref().and_then(|telemetry| telemetry.sink()),
                #[cfg(not(feature = "otel"))]
                sink: None,
                control: self.handle.control(),
                settings: self.settings,
                left_signals: self.left_signals,
                hooks: self.hooks,
                listeners,
                probes,
            });
        }
        let worker = self.lone_worker(&listeners, probes)?;
        worker.hooks().take_from(&self.hooks);
        signals::listen(&[Signal::Hup, Signal::Ttin, Signal::Ttou], &self.left_signals, |signal| {
            log::warn(format!(
                "{} is ignored, because with workers = 0 there is no supervisor",
                signal.as_str()
            ));
        })?;
        self.block_on(worker, listeners, boot)
    }

    fn run_supervised<A, F>(
        self,
        (link, listeners): (Link, Listeners),
        boot: impl FnOnce(Worker) -> F,
    ) -> Result<ExitCode, Error>
    where
        A: App,
        F: Future<Output = Result<A, BoxError>>,
    {
        self.handle.set_addresses(&listeners, None);
        let worker = self.worker(Some(link.index()));
        let lifecycle = worker.lifecycle().clone();
        // A terminal sends the others to the whole group, and they are the supervisor's to act on.
        signals::listen(&Signal::ALL, &self.left_signals, move |signal| {
            if matches!(signal, Signal::Term | Signal::Quit) {
                lifecycle.handle(Event::Retire(Reason::Signal(signal)));
            }
        })?;
        let reporting = link.start(&worker)?;
        let result = self.block_on(worker, listeners, boot);
        reporting.send();
        // The supervisor reports the error.
        Ok(result.unwrap_or(ExitCode::FAILURE))
    }

    fn block_on<A, F>(
        self,
        worker: Worker,
        listeners: Listeners,
        boot: impl FnOnce(Worker) -> F,
    ) -> Result<ExitCode, Error>
    where
        A: App,
        F: Future<Output = Result<A, BoxError>>,
    {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = self.settings.threads.unwrap_or((cores / self.settings.workers.max(1)).max(2));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        // One more for the reserve, and room for blocked handlers beside tokio's usual blocking pool.
        runtime.worker_threads(threads + 1).max_blocking_threads(BLOCKING_POOL + MOST_HANDED_OVER);
        let runtime = runtime.enable_all().build().map_err(Error::io("start the runtime"))?;
        worker.group().blocking().keep_reserve(runtime.handle());
        let result = runtime.block_on(self.run_worker(worker.clone(), listeners, boot));

        // The tasks' destructors end what they own, such as a child with `kill_on_drop`.
        worker.group().blocking().close_reserve();
        let began = Instant::now();
        runtime.shutdown_timeout(SHUTDOWN_WAIT);
        if began.elapsed() >= SHUTDOWN_WAIT {
            sys::children::kill(process::id());
        }
        result
    }
}
