//! The body of `/status`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Worker, note::Note};

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Status {
    pub(crate) ready: bool,
    pub(crate) workers: Vec<WorkerStatus>,
    /// How many workers have failed to boot since one last did, and why the latest failed.
    pub(crate) failed_boots: u64,
    pub(crate) boot_error: Option<String>,
    /// The oldest first.
    pub(crate) notes: Vec<NoteStatus>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct WorkerStatus {
    pub(crate) index: usize,
    pub(crate) pid: u32,
    pub(crate) phase: String,
    pub(crate) age_seconds: f64,
    pub(crate) in_flight: usize,
    pub(crate) timeouts: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NoteStatus {
    time: String,
    worker: usize,
    cause: String,
    summary: String,
    method: Option<String>,
    route: Option<String>,
    path: Option<String>,
    trace_id: Option<String>,
    location: Option<String>,
}

pub(crate) fn seconds(age: Duration) -> f64 {
    age.as_millis() as f64 / 1000.0
}

impl NoteStatus {
    pub(crate) fn of(note: &Note) -> Self {
        let request = note.request.as_ref();
        Self {
            time: humantime::format_rfc3339_millis(note.at).to_string(),
            worker: note.worker_index,
            cause: note.cause.as_str().to_owned(),
            summary: note.summary(),
            method: request.map(|request| request.method.to_owned()),
            route: request.and_then(|request| request.route.clone()),
            path: request.map(|request| request.path.clone()),
            trace_id: request.and_then(|request| request.trace_id()),
            location: note
                .location()
                .and_then(|frame| Some(format!("{}:{}", frame.file.as_ref()?, frame.line?))),
        }
    }
}

impl Status {
    pub(super) fn of_worker(worker: &Worker, ready: bool, age: Duration) -> Self {
        let only = WorkerStatus {
            index: worker.index(),
            pid: std::process::id(),
            phase: worker.phase().as_str().to_owned(),
            age_seconds: seconds(age),
            in_flight: worker.in_flight(),
            timeouts: worker.timeouts(),
        };
        let (notes, _) = worker.group().notes_since(0);
        let notes = notes.iter().map(|note| NoteStatus::of(note)).collect();
        Self { ready, workers: vec![only], notes, ..Self::default() }
    }
}
