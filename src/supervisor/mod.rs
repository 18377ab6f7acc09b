//! The parent process: it owns the listeners, keeps workers running, and delivers the notes of those that die.

mod child;
mod cluster;
pub(crate) mod link;
mod policy;
mod program;
mod protocol;
mod recovery;
mod status;

use std::{
    process::{self, ExitCode},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::{mpsc, watch};

use self::{
    cluster::{Cluster, Ending},
    recovery::Recorders,
    status::StatusSource,
};
use crate::{
    Error, Reason, Settings, Signal,
    config::Control,
    request::{sink, sink::Sink},
    util::{
        log,
        socket::{Bound, Listeners},
        systemd,
    },
    worker::{
        self,
        hooks::Hooks,
        probes::{self, status::NoteStatus},
        recovery::Recovery,
        signals, termination,
    },
};

/// The least time for the last flush. A worker's own has usually just shown what the collector can do.
const LAST_FLUSH: Duration = Duration::from_millis(250);
/// Kept back from `stop_timeout` for the last log line.
const CLOSING: Duration = Duration::from_millis(100);

pub(crate) struct Setup {
    pub(crate) settings: Settings,
    pub(crate) listeners: Listeners,
    pub(crate) probes: Option<Bound>,
    pub(crate) left_signals: Vec<Signal>,
    pub(crate) control: watch::Sender<Control>,
    pub(crate) hooks: Hooks,
    pub(crate) sink: Option<Arc<dyn Sink>>,
}

pub(crate) fn run(setup: Setup) -> Result<ExitCode, Error> {
    let (settings, hooks, sink) = (setup.settings.clone(), setup.hooks.clone(), setup.sink.clone());
    let folder = worker::recovery::open_folder(&settings);
    let (logged, notes) = mpsc::unbounded_channel();
    let status = StatusSource::new();
    let (exporting, history) = (sink.clone(), status.history.clone());
    let recovery = Arc::new(Recovery::start(
        &settings,
        folder.clone(),
        move || exporting.clone(),
        move |notes| {
            for (note, is_logged) in notes.iter().rev() {
                history.lock().add(note, *is_logged, SystemTime::now());
                if *is_logged {
                    let _ = logged.send(NoteStatus::of(note));
                }
            }
        },
    ));
    let recorders = Recorders::new(settings.clone(), folder, recovery.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let ending = runtime
        .map_err(Error::io("start the supervisor's runtime"))?
        .block_on(supervise(setup, recorders, status, notes))?;

    let flush_time = ending.flush_by.map_or(settings.flush_timeout, |by| {
        by.saturating_duration_since(Instant::now()).max(LAST_FLUSH).min(settings.flush_timeout)
    });
    let before_end = |time: Duration| ending.end_by.checked_sub(time).unwrap_or(ending.end_by);
    recovery.finish(
        (Instant::now() + settings.flush_timeout)
            .min(before_end(LAST_FLUSH + CLOSING))
            .max(Instant::now() + CLOSING),
    );
    let hooks_by = (Instant::now() + settings.hook_timeout).min(before_end(LAST_FLUSH + CLOSING));
    hooks.run(ending.reason, || if ending.hurried { Instant::now() } else { hooks_by });
    let delivery = sink::flush(sink, (Instant::now() + flush_time).min(before_end(CLOSING)), false);
    if ending.boot_error.is_none() {
        recovery.remove_files();
    }
    termination::report(&settings, ending.reason, None);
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
async fn supervise(
    mut setup: Setup,
    recorders: Recorders,
    status: StatusSource,
    mut notes: mpsc::UnboundedReceiver<NoteStatus>,
) -> Result<Ending, Error> {
    let (signalled, mut signals) = mpsc::unbounded_channel();
    let exited = signalled.clone();
    signals::listen(&Signal::ALL, &setup.left_signals, move |signal| _ = signalled.send(Some(signal)))?;
    signals::listen_for_children(move || _ = exited.send(None))?;
    log::info(format!("supervisor (pid {}) listening on {}", process::id(), setup.listeners.main));

    let (sender, mut messages) = mpsc::channel(64);
    let mut control = setup.control.subscribe();
    control.mark_changed();
    let mut polls = status.polls.subscribe();
    tokio::spawn(probes::serve(setup.probes.take(), probes::routes(status.clone(), &setup.settings)));
    // It shares this thread with the loop below, so a loop that hangs stops it.
    tokio::spawn(systemd::ping_watchdog(|| true));
    let mut cluster = Cluster::new(setup, sender, recorders, status)?;
    loop {
        let next = cluster.step();
        if let Some(ending) = cluster.ending() {
            return Ok(ending);
        }
        // Signals first: when the whole group gets one, the workers' reports follow from it.
        tokio::select! {
            biased;
            Some(signal) = signals.recv() => match signal {
                Some(signal) => cluster.on_signal(signal),
                None => cluster.reap(),
            },
            Some(note) = notes.recv() => cluster.remember([note].into_iter()),
            input = async {
                tokio::select! {
                    Some(message) = messages.recv() => Some(message),
                    _ = control.changed() => None,
                    _ = polls.changed() => None,
                    () = tokio::time::sleep_until(next.into()) => None,
                }
            } => if let Some((id, report)) = input {
                cluster.on_report(id, report);
            },
        }
    }
}
