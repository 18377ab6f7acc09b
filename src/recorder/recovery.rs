//! Reads what a worker left in its recorder. Nothing in there is trusted.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Seek},
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Holds, PAGE, WORD,
    header::{Crash, MemoryUse, StoredHeader},
    read_block,
    requests::{self, StoredRequest},
    stacks,
};
use crate::{
    note::{Cause, Frame, Note},
    sys::{images::Image, process::signal_name},
    util::clock::{Nanos, SECOND},
};

/// A worker that lives says so at least this often.
const HEARTBEAT: Nanos = SECOND;
const OOM: &str = "SIGKILL, OOM";

/// What a worker had not finished or delivered.
#[derive(Debug)]
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
pub(crate) struct Recovered {
    /// When it died.
    pub(crate) at: SystemTime,
    /// A note for each request in flight, and one for a crash outside any. The one that crashed is
    /// first, and then those that were running on a thread.
    pub(crate) notes: Vec<Note>,
    pub(crate) resource: Resource,
    /// The record of each span that was open, or finished and not yet queued.
    pub(crate) cells: Vec<Vec<u8>>,
    /// Runs of records of finished spans, and whether they belong to notes.
    pub(crate) finished: Vec<(Vec<u8>, bool)>,
    /// For each note, the addresses of its stacks, which mean something only with `images`.
    pub(crate) stacks: Vec<Vec<Vec<usize>>>,
    pub(crate) images: Vec<Image>,
    pub(crate) pid: u64,
    pub(crate) index: usize,
    /// How it died, as the notes have it.
    pub(crate) exit: String,
    pub(crate) is_oom: bool,
}

/// A dead worker's encoded resource. Each of its spans holds a reference while it is queued for export.
#[derive(Debug)]
pub(crate) struct Resource(Arc<[u8]>);

impl Resource {
    /// For each span that is queued.
    #[cfg_attr(not(feature = "otel"), allow(dead_code))]
    pub(crate) fn share(&self) -> Arc<[u8]> {
        self.0.clone()
    }

    /// Whether any of the worker's spans still waits for the collector's answer.
    pub(crate) fn is_queued(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl std::ops::Deref for Resource {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// What is known of a death from outside the worker.
#[derive(Clone, Debug, Default)]
pub(crate) struct Death {
    /// How and when the process ended, if a supervisor saw it.
    pub(crate) exit: Option<(String, SystemTime)>,
    /// The stacks of a frozen worker, by thread id.
    pub(crate) threads: BTreeMap<u32, Vec<usize>>,
    /// The inode of the reader's memory cgroup, and how many of its processes the kernel has killed.
    pub(crate) oom_kills: Option<(u64, u64)>,
}

/// What a worker has loaded, from the start of its recorder.
#[cfg(feature = "supervisor")]
pub(crate) fn images(memory: &File) -> Vec<Image> {
    let mut page = vec![0; PAGE];
    let _ = std::os::unix::fs::FileExt::read_exact_at(memory, &mut page, 0);
    StoredHeader::read(&page).unwrap_or_default().images
}

pub(crate) fn read_file(mut file: &File, death: &Death) -> Result<Recovered, String> {
    file.rewind().map_err(|error| error.to_string())?;
    read(file, death)
}

/// Reads `memory` up to its first unused page. The error says why it cannot be read at all.
pub(crate) fn read(mut memory: impl Read, death: &Death) -> Result<Recovered, String> {
    let mut page = vec![0; PAGE];
    memory.read_exact(&mut page).map_err(|_| "it is cut short, or not a recorder".to_owned())?;
    let mut header = StoredHeader::read(&page)?;
    let (exit, at) = ending(&mut header, death);
    let mut recovered = Recovered {
        at,
        is_oom: exit == OOM,
        exit,
        pid: header.pid,
        index: header.index,
        resource: Resource(header.resource.as_slice().into()),
        images: header.images.clone(),
        notes: Vec::new(),
        stacks: Vec::new(),
        cells: Vec::new(),
        finished: Vec::new(),
    };

    let (mut requests, mut samples) = (Vec::new(), Vec::new());
    while memory.read_exact(&mut page).is_ok() {
        match read_block(&page) {
            (0, _) => break,
            (holds, records) if holds == Holds::Requests as u64 => {
                requests
                    .extend(records.rchunks_exact(requests::REQUEST_WORDS * WORD).filter_map(requests::read));
            }
            (holds, records) if holds == Holds::Stacks as u64 => {
                samples
                    .extend(stacks::read_page(records, header.images.first().map_or(0, |it| it.code.start)));
            }
            #[cfg(feature = "otel")]
            (holds, records) if holds == Holds::Cells as u64 => {
                let records = records.rchunks_exact(super::spans::CELL_WORDS * WORD).map(super::read_filled);
                recovered.cells.extend(records.filter(|record| !record.is_empty()).map(<[u8]>::to_vec));
            }
            #[cfg(feature = "otel")]
            (holds, spans) if holds == Holds::Spans as u64 => {
                let (head, body) = read_block(spans);
                let (start, end, notes) = super::spans::read_page_head(head);
                let records = body.get(start..end).filter(|records| !records.is_empty());
                recovered.finished.extend(records.map(|records| (records.to_vec(), notes)));
            }
            _ => {}
        }
    }

    let crash = header.crash.as_ref();
    let crashed = |request: &StoredRequest| crash.is_some_and(|crash| crash.thread == request.thread);
    requests.sort_by_key(|request| (!crashed(request), request.thread == 0));
    if let Some(crash) = crash.filter(|_| !requests.iter().any(crashed)) {
        let mut note = recovered.note(Note::new(Cause::WorkerDied, None, Duration::ZERO), &header);
        add_panic(&mut note, &header, crash.at.saturating_sub(HEARTBEAT));
        recovered.notes.push(note);
        recovered.stacks.push(vec![crash.stack.clone()]);
    } else if !death.threads.is_empty() && requests.iter().all(|request| request.thread == 0) {
        // No request's note would have any of a frozen worker's stacks.
        let silent_for = at.duration_since(header.wall_time(header.last_seen)).unwrap_or_default();
        recovered.notes.push(recovered.note(Note::new(Cause::Stuck, None, silent_for), &header));
        recovered.stacks.push(death.threads.values().cloned().collect());
    }
    for request in requests {
        let sample = request.stack.and_then(|place| samples.get(place));
        let exact = crash.filter(|_| crashed(&request)).map(|crash| &crash.stack);
        let stack = exact.or(death.threads.get(&request.thread)).or(sample);
        recovered.stacks.push(stack.cloned().into_iter().collect());

        let elapsed = at.duration_since(header.wall_time(request.started)).unwrap_or_default();
        let mut note = recovered.note(Note::new(request.cause, Some(request.info), elapsed), &header);
        note.blocked = request.thread != 0;
        if request.cause != Cause::WorkerDied && stack.is_none() {
            note.no_stack = Some("the worker died before it had written this note");
        }
        if exact.is_some() || (note.blocked && crash.is_none()) {
            add_panic(&mut note, &header, request.started);
        }
        recovered.notes.push(note);
    }
    Ok(recovered)
}

impl Recovered {
    /// Adds what all the notes of one death have in common.
    fn note(&self, mut note: Note, header: &StoredHeader) -> Note {
        note.at = self.at;
        note.worker_index = self.index;
        note.worker_exit = Some(self.exit.clone());
        note.worker_memory = Some(header.memory.resident).filter(|bytes| *bytes > 0);
        note
    }
}

/// How and when the worker died. Takes a crash or a panic that it survived out of the header.
fn ending(header: &mut StoredHeader, death: &Death) -> (String, SystemTime) {
    // A handler of the application's may recover from a fault, or take long to report it.
    let was_fatal = |crash: &Crash| {
        let recent = header.last_seen < crash.at.saturating_add(2 * HEARTBEAT);
        match &death.exit {
            Some((exit, _)) => *exit == signal_name(crash.signal) || (recent && exit != "exit status 0"),
            None => recent,
        }
    };
    header.crash = header.crash.take().filter(was_fatal);
    let (exit, at) = match (&death.exit, &header.crash) {
        // The process ends only when its core dump is written.
        (Some((exit, at)), Some(crash)) => {
            (exit.clone(), header.wall_time(crash.at.saturating_add(HEARTBEAT)).min(*at))
        }
        (Some(exit), None) => exit.clone(),
        (None, Some(crash)) => (signal_name(crash.signal), header.wall_time(crash.at)),
        (None, None) => {
            let latest = header.wall_time(header.last_seen.saturating_add(HEARTBEAT));
            ("killed".to_owned(), latest.min(SystemTime::now()))
        }
    };
    if exit != "SIGABRT" {
        header.panic = None;
    }
    let MemoryUse { cgroup, oom_kills, near_limit, .. } = header.memory;
    let exit = match (exit.as_str(), death.oom_kills) {
        ("SIGKILL" | "killed", Some((same, now))) if same == cgroup && now > oom_kills => OOM.to_owned(),
        // A container that restarts has a new cgroup, which does not remember the kill.
        ("killed", _) if near_limit => "killed near the memory limit".to_owned(),
        _ => exit,
    };
    (exit, at)
}

/// Gives the note the panic that the worker aborted over, if that happened at `since` or later.
fn add_panic(note: &mut Note, header: &StoredHeader, since: Nanos) {
    if let Some((_, text)) = header.panic.as_ref().filter(|(at, _)| *at >= since) {
        note.panic = Some(text.clone());
        note.stacks.extend(panic_location(text).map(|frame| vec![frame]));
    }
}

/// The place in a panic's text, which ends in `(at file:line:column)`.
fn panic_location(text: &str) -> Option<Frame> {
    let (_, place) = text.rsplit_once(" (at ")?;
    let (file, line) = place.rsplit_once(':')?.0.rsplit_once(':')?;
    Some(Frame {
        file: Some(file.to_owned()),
        line: line.parse().ok(),
        application: true,
        ..Frame::default()
    })
}
