//! The thread that symbolizes notes and hands them to their sinks: the trace, the log, the observers.

use std::{
    iter,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, LazyLock, Once,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use crate::{
    lifecycle::phase::Reason,
    note::{Note, stack::Symbols},
    request::{cap::Caps, events::RequestEvent, group::RequestGroup, report::PendingNote},
    util::{
        clock,
        clock::{MILLISECOND, Nanos},
        sync,
    },
};

const REST: Duration = Duration::from_millis(2);
/// The longest that notes wait for a crowd of requests to be answered first.
const GIVE_WAY: Nanos = 200 * MILLISECOND;

/// Relaxed: a hint.
static CROWDED_UNTIL: AtomicU64 = AtomicU64::new(0);

pub(crate) type Job = Box<dyn FnOnce(&mut Symbols) + Send>;

/// Unbounded, because a note is never dropped; each holds a slot, as its request did.
static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    sync::spawn("reporter", move || {
        let mut symbols = Symbols::default();
        while let Ok(first) = jobs.recv() {
            let latest = clock::now() + GIVE_WAY;
            for job in iter::once(first).chain(jobs.try_iter()) {
                while clock::now() < CROWDED_UNTIL.load(Ordering::Relaxed).min(latest) {
                    thread::sleep(REST);
                }
                // The application's code may panic, and the next note must still go out.
                let _ = panic::catch_unwind(AssertUnwindSafe(|| job(&mut symbols)));
            }
            // In a storm, waking this thread for each note would hold up the threads that answer.
            thread::sleep(REST);
        }
    });
    sender
});

/// Runs `job` after everything that was handed to the reporter before it.
pub(crate) fn run(job: impl FnOnce(&mut Symbols) + Send + 'static) {
    #[cfg(all(test, lastwords_loom))]
    let Some(job) = crate::request::table::model::keep_job(Box::new(job)) else { return };
    let _ = JOBS.send(Box::new(job));
}

/// Leaves the processors to the threads that answer, for a while. If the process is killed meanwhile,
/// only a supervisor can still write the notes, from the requests' cards.
pub(crate) fn give_way(until: Nanos) {
    CROWDED_UNTIL.store(until, Ordering::Relaxed);
}

/// Reads the program's debug information ahead of the first note. A worker that is never slow never does.
pub(crate) fn warm() {
    static WARMED: Once = Once::new();
    WARMED.call_once(|| run(|symbols| symbols.warm()));
}

pub(crate) fn submit(case: PendingNote) {
    let retiring = case.retires.then(|| case.worker.clone());
    run(move |symbols| {
        let PendingNote { mut note, capture, trace, worker, grave, retires, claim, .. } = case;
        note.request = claim.request();
        capture.write(&mut note, symbols, || is_pressed(&worker));
        // The log gets the note even if a span processor of the application's panics over it.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| match trace {
            Some(trace) => trace.note(&mut note, true),
            None => worker.sink().into_iter().for_each(|sink| sink.note(&note)),
        }));
        publish(&worker, note, grave, retires);
    });
    // A job of its own: after the span has ended, and whatever became of that.
    if let Some(worker) = retiring {
        run(move |_| worker.lifecycle().handle(crate::lifecycle::Event::Retire(Reason::Threshold)));
    }
}

/// Whether a note must go now, symbols or not. The flush waits half its time for notes, and they
/// need the rest of that half to be written.
pub(crate) fn is_pressed(worker: &RequestGroup) -> bool {
    let flushing_for = worker.lifecycle().state().flush_started().map(|since| since.elapsed());
    flushing_for.is_some_and(|time| time >= worker.settings().flush_timeout / 3)
}

/// For a client that left early: no news, so only a sampled span and the observers hear of it.
pub(crate) fn submit_quietly(mut case: PendingNote) {
    let follows = case.follows;
    let deliver = move || {
        case.note.request = case.claim.request();
        case.trace.iter().for_each(|trace| trace.note(&mut case.note, false));
        observe(&case.worker, &Arc::new(case.note));
        drop(case.claim);
    };
    if follows { run(|_| deliver()) } else { deliver() }
}

/// Hands a finished note to the log, `/status` and the observers. One that is `exempt` passes the cap.
pub(crate) fn publish(worker: &Arc<RequestGroup>, note: Note, grave: bool, exempt: bool) {
    let note = Arc::new(note);
    if log_note(&note, (!exempt).then_some(worker.caps()), grave) {
        worker.remember(note.clone());
    }
    observe(worker, &note);
}

/// Logs the note unless `caps` forbid it, and says whether it did.
pub(crate) fn log_note(note: &Note, caps: Option<&Caps>, grave: bool) -> bool {
    let allowed = caps.is_none_or(|caps| caps.allows_record(grave));
    if allowed {
        note.log();
    }
    allowed
}

fn observe(worker: &RequestGroup, note: &Arc<Note>) {
    if let Some(event) = RequestEvent::of_note(note) {
        worker.announce(event);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crowd_that_never_ends_does_not_keep_a_job_from_running() {
        let (done, ran) = mpsc::channel();
        give_way(clock::NEVER);
        run(move |_| done.send(()).unwrap());
        let outcome = ran.recv_timeout(Duration::from_secs(40));
        give_way(0);
        assert_eq!(outcome, Ok(()));
    }
}
