//! The recorder of a worker with no supervisor: a file in `recorder_dir`, for the next start to deliver.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::recovery::{self, Recovery};
use crate::{
    lifecycle::phase::Phase,
    recorder::{self, folder::Entry},
    request::{group::RequestGroup, sink::Sink},
};

/// How long the application has to attach its telemetry to a worker that gets no request.
const SINK_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct OwnRecorder {
    /// `None` if the folder can be read but has no room.
    entry: Option<Entry>,
    recovery: Recovery,
}

impl OwnRecorder {
    /// `None` without `recorder_dir`, and for any worker of a process but the first that has one.
    pub(super) fn start(group: &Arc<RequestGroup>) -> Option<Self> {
        static STARTED: AtomicBool = AtomicBool::new(false);
        let settings = group.settings();
        let path = settings.recorder_dir.as_ref()?;
        // Relaxed: the flag guards no other memory.
        if group.is_supervised() || STARTED.swap(true, Ordering::Relaxed) {
            return None;
        }
        let folder = recovery::open_folder(settings)?;
        let (weak, deadline) = (Arc::downgrade(group), Instant::now() + SINK_WAIT);
        let counting = weak.clone();
        let sink = move || wait_for_sink(&weak, deadline);
        let recovery = Recovery::start(settings, Some(folder.clone()), sink, move |notes| {
            if let Some(group) = counting.upgrade() {
                for (note, logged) in notes {
                    group.count_note(&note, logged);
                }
            }
        });
        let entry = folder.create(settings.recorder_size).and_then(|entry| {
            entry
                .file
                .try_clone()
                .and_then(|file| recorder::install(file, 0))
                .inspect_err(|_| entry.remove())?;
            Ok(entry)
        });
        Some(Self { entry: entry.inspect_err(|error| recovery::warn_of_folder(path, error)).ok(), recovery })
    }

    /// Queues what earlier starts left, runs the last `flush`, and removes the files. After an exit that is
    /// not `clean`, those of earlier starts stay until they are delivered.
    pub(super) fn close<T>(&self, deadline: Instant, clean: bool, flush: impl FnOnce() -> T) -> T {
        let now = Instant::now();
        self.recovery.finish(now + deadline.saturating_duration_since(now) / 2);
        let flushed = flush();
        if clean {
            self.recovery.remove_files();
        }
        if let Some(entry) = &self.entry {
            entry.remove();
        }
        flushed
    }
}

/// Telemetry is attached after the worker is made, and before it serves on a runtime.
fn wait_for_sink(group: &Weak<RequestGroup>, deadline: Instant) -> Option<Arc<dyn Sink>> {
    loop {
        let group = group.upgrade()?;
        let is_set_up = group.runtime().is_some() || group.lifecycle().phase() >= Phase::Retiring;
        if is_set_up || group.sink().is_some() || Instant::now() >= deadline {
            return group.sink().cloned();
        }
        thread::sleep(Duration::from_millis(10));
    }
}
