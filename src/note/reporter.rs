//! The thread on which notes are symbolized and handed to their sinks, in the order of their writing.

use std::{
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use super::stack::{Position, Symbols};
use crate::util::{
    clock::{self, MILLISECOND, Nanos},
    sync,
};

const REST: Duration = Duration::from_millis(2);
/// The longest that notes wait for a crowd of requests to be answered first.
const GIVE_WAY: Nanos = 200 * MILLISECOND;
const WARMING_GAP: Nanos = 500 * MILLISECOND;

/// Relaxed: a hint.
static CROWDED_UNTIL: AtomicU64 = AtomicU64::new(0);

pub(crate) type Job = Box<dyn FnOnce(&mut Symbols) + Send>;

/// Unbounded, because a note is never dropped; each holds a slot, as its request did.
static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    let mut symbols = Symbols::default();
    sync::spawn("reporter", move || {
        while let Ok(first) = jobs.recv() {
            let latest = clock::now() + GIVE_WAY;
            for job in iter::once(first).chain(jobs.try_iter()) {
                while clock::now() < CROWDED_UNTIL.load(Ordering::Relaxed).min(latest) {
                    thread::sleep(REST);
                }
                // The application's code may panic, and the next note must still go out.
                let _ = catch_unwind(AssertUnwindSafe(|| job(&mut symbols)));
            }
            // In a storm, waking this thread for each note would hold up the threads that answer.
            thread::sleep(REST);
        }
    });
    sender
});

#[cfg(all(test, lastwords_loom))]
thread_local! {
    /// Stands for the queue in the model check, which runs all of its threads on the calling one.
    pub(crate) static MODEL_JOBS: std::cell::RefCell<Vec<Job>> = const { std::cell::RefCell::new(Vec::new()) };
}

pub(crate) fn start() {
    LazyLock::force(&JOBS);
}

/// Runs `job` after everything that was handed to the reporter before it.
pub(crate) fn run(job: impl FnOnce(&mut Symbols) + Send + 'static) {
    cfg_select! {
        all(test, lastwords_loom) => { MODEL_JOBS.with_borrow_mut(|jobs| jobs.push(Box::new(job))); }
        _ => { let _ = JOBS.send(Box::new(job)); }
    }
}

/// Leaves the processors to the threads that answer, for a while. If the process is killed meanwhile,
/// the notes can still be written from the recorder.
pub(crate) fn give_way(until: Nanos) {
    CROWDED_UNTIL.store(until, Ordering::Relaxed);
}

/// Symbolizes where a request is, ahead of the note that it is likely to get. A worker that is never slow
/// never reads its debug information.
pub(crate) fn warm(position: Option<&Arc<Position>>) {
    /// Relaxed: a hint.
    static NEXT_AT: AtomicU64 = AtomicU64::new(0);
    let now = clock::now();
    if now >= NEXT_AT.load(Ordering::Relaxed) {
        NEXT_AT.store(now + WARMING_GAP, Ordering::Relaxed);
        let likely = position.map(|position| position.stacks().to_vec()).unwrap_or_default();
        run(|symbols| symbols.warm(likely));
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
