//! Delivers what dead workers left: in a supervisor those of its own, and at any start those in
//! `recorder_dir`. It has a thread, because symbolizing and delivering can each take seconds.

use std::{
    collections::HashMap,
    fs::File,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use crate::{
    config::Settings,
    note::{
        Frame, Note,
        stack::{Capture, Symbols},
    },
    recorder::{
        folder::{self, Entry, Folder},
        recovery::{self, Death, Recovered, Resource},
    },
    request::{cap::Caps, report, sink::Sink},
    sys::{self, cgroup::Cgroup},
    util::{log, sync, sync::Mutex},
};

/// The most that a death's notes wait for their symbols.
const SYMBOLS_WAIT: Duration = Duration::from_secs(10);
/// How often the export queue is checked while it has spans from a file.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(20);
/// The folder is looked at again after this long, doubling, because the last processes of the start
/// before may still be on their way out.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The undelivered files that are kept, in addition to two for each worker.
const SPARE_FILES: usize = 8;

/// A worker's recorder.
#[derive(Debug)]
pub(crate) enum Source {
    #[cfg_attr(not(feature = "supervisor"), allow(dead_code))]
    Memory(File),
    Stored(Entry),
}

impl Source {
    pub(crate) fn file(&self) -> &File {
        match self {
            Self::Memory(file) | Self::Stored(Entry { file, .. }) => file,
        }
    }
}

/// A death's notes, each with whether it went to the log.
pub(crate) type Delivered = Vec<(Note, bool)>;

enum Job {
    /// With the program that the worker ran.
    Deliver(Source, Death, Arc<File>),
    /// Answered once everything before it is queued for export.
    Finish(mpsc::Sender<()>),
}

#[derive(Debug)]
pub(crate) struct Recovery {
    jobs: mpsc::Sender<Job>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    /// The process is about to end, so notes go without symbols. Relaxed: it guards no other memory.
    pressed: AtomicBool,
    /// Files that stay until their spans have arrived, in case this process is killed too.
    unconfirmed: Mutex<Vec<(Entry, Resource)>>,
}

/// Warns if `recorder_dir` is set and cannot be used.
pub(crate) fn open_folder(settings: &Settings) -> Option<Arc<Folder>> {
    let path = settings.recorder_dir.as_ref().filter(|_| settings.recorder_size > 0)?;
    Folder::open(path).inspect_err(|error| warn_of_folder(path, error)).ok()
}

pub(crate) fn warn_of_folder(path: &Path, error: &std::io::Error) {
    log::warn(format!(
        "recorder_dir {} cannot be used, so a kill of every process leaves no notes: {error}",
        path.display()
    ));
}

impl Recovery {
    /// `sink` may wait until there is one. `delivered` gets each death's notes.
    pub(crate) fn start(
        settings: &Settings,
        folder: Option<Arc<Folder>>,
        sink: impl Fn() -> Option<Arc<dyn Sink>> + Send + 'static,
        delivered: impl Fn(Delivered) + Send + 'static,
    ) -> Self {
        let (jobs, inbox) = mpsc::channel();
        let (shared, most_files) = (Arc::<Shared>::default(), SPARE_FILES + 2 * settings.workers);
        // Not on the thread, which a process in a crash loop may not live to run.
        let mut found = folder.as_ref().map(|folder| folder.claim(true)).unwrap_or_default();
        folder::keep_at_most(&mut found, most_files, |entry| entry);
        let recovery = Self { jobs, shared: shared.clone() };
        sync::spawn("recovery", move || {
            let deliver = |source, death, program| {
                delivered(shared.deliver(source, death, program, sink()));
                sys::process::trim_heap();
            };
            let (mut pause, mut scan_at) = (FIRST_PAUSE, Instant::now() + FIRST_PAUSE);
            loop {
                if let Some(folder) = folder.as_ref().filter(|_| Instant::now() >= scan_at) {
                    found.extend(folder.claim(false));
                    pause = (2 * pause).min(LONGEST_PAUSE);
                    scan_at = Instant::now() + pause;
                }
                for entry in found.drain(..) {
                    deliver(Source::Stored(entry), Death::default(), None);
                }
                let wait = match (shared.remove_delivered(most_files), &folder) {
                    (false, _) => CONFIRM_INTERVAL,
                    (true, Some(_)) => scan_at.saturating_duration_since(Instant::now()),
                    (true, None) => Duration::MAX,
                };
                match inbox.recv_timeout(wait) {
                    Ok(Job::Deliver(source, death, program)) => deliver(source, death, Some(program)),
                    // Dropping the sender is the answer.
                    Ok(Job::Finish(_done)) => return,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
        });
        recovery
    }

    #[cfg_attr(not(feature = "supervisor"), allow(dead_code))]
    pub(crate) fn submit(&self, source: Source, death: Death, program: Arc<File>) {
        let _ = self.jobs.send(Job::Deliver(source, death, program));
    }

    /// Waits until all that was submitted is logged and queued for export. Symbols get half of the time.
    pub(crate) fn finish(&self, deadline: Instant) {
        let (done, finished) = mpsc::channel();
        let _ = self.jobs.send(Job::Finish(done));
        let half = deadline.saturating_duration_since(Instant::now()) / 2;
        if finished.recv_timeout(half) == Err(RecvTimeoutError::Timeout) {
            self.shared.pressed.store(true, Ordering::Relaxed);
            let _ = finished.recv_timeout(half);
        }
    }

    /// For after the last flush of a clean stop, which leaves no files.
    pub(crate) fn remove_files(&self) {
        for (entry, _) in self.shared.unconfirmed.lock().drain(..) {
            entry.remove();
        }
    }
}

impl Shared {
    fn deliver(
        &self,
        source: Source,
        mut death: Death,
        program: Option<Arc<File>>,
        sink: Option<Arc<dyn Sink>>,
    ) -> Delivered {
        death.oom_kills = Cgroup::own().and_then(|cgroup| cgroup.oom_kills());
        let mut recovered = match (recovery::read_file(source.file(), &death), &source) {
            (Ok(recovered), _) => recovered,
            (Err(problem), Source::Stored(entry)) => {
                log::warn(format!("{} is removed undelivered: {problem}", entry.path().display()));
                entry.remove();
                return Vec::new();
            }
            (Err(problem), Source::Memory(_)) => {
                log::error(format!("a worker's recorder cannot be read: {problem}"));
                return Vec::new();
            }
        };
        let has_content =
            !(recovered.notes.is_empty() && recovered.cells.is_empty() && recovered.finished.is_empty());
        let name = format!("worker {} (pid {})", recovered.index, recovered.pid);
        if death.exit.is_none() && has_content {
            log::error(format!(
                "{name} of an earlier start is gone ({}); delivering what it left",
                recovered.exit
            ));
        } else if recovered.is_oom {
            log::error(format!("{name} was killed by the kernel for lack of memory (OOM)"));
        }

        self.symbolize(&mut recovered, program.as_deref());
        if let Some(sink) = &sink {
            sink.inherit(&mut recovered);
        }
        let caps = Caps::default();
        let mut notes = Delivered::new();
        for note in recovered.notes {
            let logged = report::log_note(&note, Some(&caps), note.blocked);
            notes.push((note, logged));
        }
        caps.log_left_out();
        log::flush();

        match source {
            Source::Stored(entry) => self.unconfirmed.lock().push((entry, recovered.resource)),
            Source::Memory(_) => {}
        }
        notes
    }

    fn symbolize(&self, recovered: &mut Recovered, program: Option<&File>) {
        if recovered.stacks.iter().all(Vec::is_empty) {
            return;
        }
        let path: Option<PathBuf> = program.map(sys::process::path_of);
        let mut symbols = Symbols::of_dead(recovered.images.clone(), path);
        let deadline = Instant::now() + SYMBOLS_WAIT;
        let pressed = || self.pressed.load(Ordering::Relaxed) || Instant::now() > deadline;
        // Thousands of requests may hang at a handful of places.
        let mut known = HashMap::new();
        for (note, stacks) in
            recovered.notes.iter_mut().zip(&recovered.stacks).filter(|(_, it)| !it.is_empty())
        {
            let panic_place = note.stacks.pop();
            let frames = known.entry(stacks).or_insert_with(|| {
                Capture::Taken(stacks.clone()).write(note, &mut symbols, pressed);
                note.stacks.clone()
            });
            note.stacks.clone_from(frames);
            if let Some(place) = panic_place {
                start_at_panic(note, place);
            }
        }
    }

    /// Removes the files whose spans have all had the collector's answer, and says whether none is left.
    fn remove_delivered(&self, most_files: usize) -> bool {
        let mut unconfirmed = self.unconfirmed.lock();
        for (entry, _) in unconfirmed.extract_if(.., |(_, resource)| !resource.is_queued()) {
            entry.remove();
        }
        folder::keep_at_most(&mut unconfirmed, most_files, |(entry, _)| entry);
        unconfirmed.is_empty()
    }
}

/// The stack of a panic that aborted goes on into the panic hook, which is not where the fault is.
fn start_at_panic(note: &mut Note, place: Vec<Frame>) {
    let is_place = |frame: &Frame| {
        let same_file =
            frame.file.as_ref().zip(place[0].file.as_ref()).is_some_and(|(ours, its)| ours.ends_with(its));
        same_file && frame.line == place[0].line
    };
    match note.stacks.first_mut().and_then(|stack| Some((stack.iter().position(is_place)?, stack))) {
        Some((inner, stack)) => drop(stack.drain(..inner)),
        None => note.stacks.insert(0, place),
    }
    note.no_stack = None;
}
