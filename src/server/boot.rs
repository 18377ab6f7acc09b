//! A worker's life under `serve` and `run`, from its boot to its exit status.

use std::{future::pending, process::ExitCode};

use super::Server;
use crate::{
    App, BoxError, Error, Worker, config,
    lifecycle::{Event, phase::Phase},
    server::http,
    util::{
        log,
        socket::{Bound, Listeners},
        sync,
        systemd::{self, NotifyState},
    },
    worker,
    worker::{probes, signals},
};

impl Server {
    /// Warns of what would quietly not work.
    pub(super) fn check(&self) {
        worker::check(&self.settings);
        if !self.settings.has_read_env
            && let Some(variable) = config::any_variable()
        {
            log::warn(format!("{variable} is set and ignored, because the program does not call with_env"));
        }
    }

    /// A worker with no supervisor, which handles the signals and serves the probes itself.
    pub(super) fn lone_worker(&self, listeners: &Listeners, probes: Option<Bound>) -> Result<Worker, Error> {
        self.check();
        let worker = self.worker(None);
        signals::stop_on_signals(&worker, &self.left_signals)?;
        log::info(format!("listening on {}", listeners.main));

        // The probes and systemd are served away from the request runtime, which may be blocked.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(Error::io("start the probes' runtime"))?;
        let routes = probes::routes(worker.clone(), &self.settings);
        let lifecycle = worker.lifecycle().clone();
        sync::spawn("health", move || {
            runtime.block_on(async {
                tokio::spawn(probes::serve(probes, routes));
                let watched = lifecycle.clone();
                tokio::spawn(systemd::ping_watchdog(move || !watched.state().is_wedged()));
                lifecycle.reaches(Phase::Serving).await;
                if lifecycle.state().has_booted() {
                    systemd::notify(&[NotifyState::Ready]);
                }
                lifecycle.reached(Phase::Retiring).await;
                systemd::notify(&[NotifyState::Stopping]);
                lifecycle.reached(Phase::Exited).await;
            });
        });
        Ok(worker)
    }

    pub(super) fn worker(&self, index: Option<usize>) -> Worker {
        let worker = Worker::booting(self.settings.clone(), index);
        #[cfg(feature = "otel")]
        if let Some(telemetry) = &self.telemetry {
            telemetry.attach(&worker);
        }
        self.handle.attach(&worker);
        worker
    }

    pub(super) async fn run_worker<A, F>(
        self,
        worker: Worker,
        listeners: Listeners,
        boot: impl FnOnce(Worker) -> F,
    ) -> Result<ExitCode, Error>
    where
        A: App,
        F: Future<Output = Result<A, BoxError>>,
    {
        let lifecycle = worker.lifecycle();
        worker.group().adopt_runtime();
        worker.group().blocking().enable();
        // A supervisor keeps this time itself, also for a boot that blocks.
        let too_long = async {
            match self.settings.boot_timeout.filter(|_| !worker.group().is_supervised()) {
                Some(limit) => tokio::time::sleep(limit).await,
                None => pending().await,
            }
        };
        let booted = tokio::select! {
            biased;
            _ = lifecycle.reached(Phase::Retiring) => Ok(None),
            app = boot(worker.clone()) => app.map(|app| Some(app.into_router())).map_err(|error| describe(&*error)),
            () = too_long => Err("it was not ready within boot_timeout".to_owned()),
        };
        let named_routers = worker.named_routers().lock().take().unwrap_or_default();
        let endpoints = booted.and_then(|app| {
            app.map(|app| self.endpoints(&worker, listeners, app, named_routers)).transpose()
        });
        match endpoints {
            Ok(Some(endpoints)) => {
                http::task::spawn(http::serve(endpoints, worker.clone(), self.rules));
            }
            // It was told to stop while it booted.
            Ok(None) => lifecycle.handle(Event::Drained),
            Err(error) => lifecycle.handle(Event::BootFailed(error)),
        }
        lifecycle.reached(Phase::Exited).await;
        let state = lifecycle.state();
        match state.boot_error() {
            Some(error) => Err(Error::Boot(error.to_owned())),
            None => Ok(state.exit_status().into()),
        }
    }
}

/// An error and its causes, on one line.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
