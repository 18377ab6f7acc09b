//! The workers' recorders, and what the supervisor says of a worker that is gone.

use std::sync::Arc;

use super::{
    child::{self, Child},
    policy::Offence,
    protocol,
};
use crate::{
    Settings,
    recorder::{self, folder::Folder, recovery::Death},
    request::sink::Sink,
    sys,
    util::log,
    worker::recovery::{self, Recovery, Source},
};

const BOOT_FAILED: &str = "boot_failed";

/// Makes a recorder for each worker: a file in `recorder_dir`, or failing that memory.
pub(super) struct Recorders {
    settings: Settings,
    folder: Option<Arc<Folder>>,
    recovery: Arc<Recovery>,
    /// Whether the last try for a file and for memory failed. A failure that lasts gets one warning.
    folder_fails: bool,
    memory_fails: bool,
}

impl Recorders {
    pub(super) fn new(settings: Settings, folder: Option<Arc<Folder>>, recovery: Arc<Recovery>) -> Self {
        Self { settings, folder, recovery, folder_fails: false, memory_fails: false }
    }

    pub(super) fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    pub(super) fn create(&mut self) -> Option<Source> {
        let size = Some(self.settings.recorder_size).filter(|size| *size > 0)?;
        if let Some((folder, path)) = self.folder.as_ref().zip(self.settings.recorder_dir.as_ref()) {
            let created = folder.create(size);
            let failed_before = std::mem::replace(&mut self.folder_fails, created.is_err());
            match created {
                Ok(entry) => return Some(Source::Stored(entry)),
                Err(error) if !failed_before => recovery::warn_of_folder(path, &error),
                Err(_) => {}
            }
        }
        let created =
            sys::memory::anonymous_file().and_then(|file| recorder::prepare(&file, size).map(|()| file));
        let failed_before = std::mem::replace(&mut self.memory_fails, created.is_err());
        if !failed_before && let Err(error) = &created {
            log::warn(format!("workers have no recorder, so one that is killed leaves no notes: {error}"));
        }
        created.ok().map(Source::Memory)
    }
}

/// Why the worker is gone, in a word for the metric and in words for the log. True if it went by plan.
fn cause(child: &Child) -> (&'static str, String, bool) {
    let reason = child.report.reason.as_deref().map(protocol::reason);
    match (child.killed_for, &child.report.boot_error, reason) {
        (Some(offence), ..) => {
            let label = match offence {
                Offence::SlowBoot => BOOT_FAILED,
                Offence::Frozen => "frozen",
                Offence::Overstayed | Offence::Crowding => "overstayed",
            };
            (label, offence.describe().to_owned(), false)
        }
        (None, Some(error), _) => (BOOT_FAILED, error.clone(), false),
        (None, None, Some(reason)) if child.exit.is_some_and(|(status, _)| status.exited()) => {
            (reason.as_str(), reason.to_string(), true)
        }
        _ if !child.report.booted => (BOOT_FAILED, "it ended before it was ready".to_owned(), false),
        _ => ("died", "it died".to_owned(), false),
    }
}

pub(super) fn failed_to_boot(child: &Child) -> bool {
    cause(child).0 == BOOT_FAILED
}

/// Logs and counts the exit, hands the worker's recorder over, and returns why the worker is gone.
pub(super) fn report_exit(child: Child, sink: Option<&dyn Sink>, recovery: &Recovery) -> String {
    let (label, why, planned) = cause(&child);
    let Some((status, at)) = child.exit else { return why };
    let exit = child::describe(status);
    let record = format!("{} is gone ({exit}): {why}", child.name());
    if planned {
        log::info(record);
    } else {
        log::error(record);
    }
    if let Some(sink) = sink {
        sink.count_exit(label);
    }
    let why = if child.report.boot_error.is_some() { why } else { format!("{why} ({exit})") };
    if let Some(source) = child.recorder {
        let death = Death { exit: Some((exit, at)), threads: child.stacks, oom_kills: None };
        recovery.submit(source, death, child.program);
    }
    why
}
