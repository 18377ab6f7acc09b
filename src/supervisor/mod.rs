//! The parent process: it owns the listener, keeps workers running, and speaks for those that die.

mod board;
mod child;
mod cluster;
pub(crate) mod link;
mod policy;
mod protocol;
mod recovery;

use std::{
    process::{self, ExitCode},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, watch};

use self::cluster::{Cluster, Ending};
use crate::{
    Error, Reason, Settings, Signal,
    config::Wishes,
    request::{sink, sink::Sink},
    util::{log, socket::Bound},
    worker::{hooks::Hooks, probes, signals},
};

/// The least time for the last flush. A worker's own has usually just shown what the collector can do.
const LAST_FLUSH: Duration = Duration::from_millis(250);
/// Kept back from `stop_timeout` for the last log line.
const CLOSING: Duration = Duration::from_millis(100);

pub(crate) struct Setup {
    pub(crate) settings: Settings,
    pub(crate) listener: Bound,
    pub(crate) left_signals: Vec<Signal>,
    pub(crate) wishes: watch::Sender<Wishes>,
    pub(crate) hooks: Hooks,
    pub(crate) sink: Option<Arc<dyn Sink>>,
}

pub(crate) fn run(setup: Setup) -> Result<ExitCode, Error> {
    let (settings, hooks, sink) = (setup.settings.clone(), setup.hooks.clone(), setup.sink.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let ending = runtime.map_err(Error::io("start the supervisor's runtime"))?.block_on(supervise(setup))?;

    let flush_time = ending.flush_by.map_or(settings.flush_timeout, |by| {
        by.saturating_duration_since(Instant::now()).max(LAST_FLUSH).min(settings.flush_timeout)
    });
    let before_end = |time: Duration| ending.end_by.checked_sub(time).unwrap_or(ending.end_by);
    let hooks_by = (Instant::now() + settings.hook_timeout).min(before_end(LAST_FLUSH + CLOSING));
    hooks.run(ending.reason, || if ending.hurried { Instant::now() } else { hooks_by });
    let delivery = sink::flush(sink, (Instant::now() + flush_time).min(before_end(CLOSING)), false);
    log::info(format!(
        "supervisor (pid {}) exits: {}; left by workers: {delivery}",
        process::id(),
        ending.reason
    ));
    match ending.boot_error {
        Some(error) if ending.reason == Reason::BootFailed => Err(Error::Boot(error)),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Waits for something to happen, lets the cluster decide and act, and so on until it has stopped.
async fn supervise(setup: Setup) -> Result<Ending, Error> {
    let probes = probes::bind(&setup.settings)?;
    let (signalled, mut signals) = mpsc::unbounded_channel();
    let exited = signalled.clone();
    signals::listen(&Signal::ALL, &setup.left_signals, move |signal| _ = signalled.send(Some(signal)))?;
    signals::listen_for_children(move || _ = exited.send(None))?;
    log::info(format!("supervisor (pid {}) listening on {}", process::id(), setup.listener));

    let (told, mut news) = mpsc::channel(64);
    let (mut wishes, public) = (setup.wishes.subscribe(), setup.settings.status_public);
    wishes.mark_changed();
    let mut cluster = Cluster::new(setup, told)?;
    let mut polls = cluster.board.polls.subscribe();
    tokio::spawn(probes::serve(probes, probes::routes(cluster.board.clone(), public)));
    loop {
        let next = cluster.step();
        if let Some(ending) = cluster.ending() {
            return Ok(ending);
        }
        // Signals first: when the whole group gets one, the workers' news follows from it.
        tokio::select! {
            biased;
            Some(signal) = signals.recv() => match signal {
                Some(signal) => cluster.on_signal(signal),
                None => cluster.reap(),
            },
            input = async {
                tokio::select! {
                    Some(news) = news.recv() => Some(news),
                    _ = wishes.changed() => None,
                    _ = polls.changed() => None,
                    () = tokio::time::sleep_until(next.into()) => None,
                }
            } => input.into_iter().for_each(|(id, report)| cluster.on_news(id, report)),
        }
    }
}
