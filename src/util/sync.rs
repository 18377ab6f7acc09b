//! Locks and threads as the whole crate uses them.

use std::{
    sync::{self, Condvar, MutexGuard, PoisonError},
    thread,
    time::Instant,
};

/// A mutex without poisoning: one panic must not silence every later note.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// For what each request locks several times and another thread rarely wants too. Its holder must not
/// block or run the application's code. It is released by a plain store, which halves the atomic operations.
pub(crate) type SpinLock<T> = spin::mutex::SpinMutex<T, spin::Yield>;

/// What the table of requests is made of. The model check puts loom's types in their place.
#[cfg(not(all(test, lastwords_loom)))]
pub(crate) mod checked {
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64};

    pub(crate) type Mutex<T> = super::SpinLock<T>;
    pub(crate) type MutexGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, spin::Yield>;
}

#[cfg(all(test, lastwords_loom))]
pub(crate) mod checked {
    pub(crate) use loom::sync::{
        MutexGuard,
        atomic::{AtomicBool, AtomicU64},
    };

    #[derive(Debug)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

/// Waits for a notification, or until `deadline` if there is one.
pub(crate) fn wait<'a, T>(
    on: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
) -> MutexGuard<'a, T> {
    match deadline {
        Some(deadline) => {
            let left = deadline.saturating_duration_since(Instant::now());
            on.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0
        }
        None => on.wait(guard).unwrap_or_else(PoisonError::into_inner),
    }
}

/// Starts a thread named `lw-<job>`; the kernel keeps 15 bytes of a name.
///
/// # Panics
/// If the system has no thread to give, as `std::thread::spawn` does.
pub(crate) fn spawn(job: &str, work: impl FnOnce() + Send + 'static) -> thread::Thread {
    let started = thread::Builder::new().name(format!("lw-{job}")).spawn(work);
    started
        .unwrap_or_else(|error| panic!("lastwords cannot start its {job} thread: {error}"))
        .thread()
        .clone()
}

/// A thread that runs closures in the order in which they are given.
#[derive(Debug)]
pub(crate) struct JobThread(sync::mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl JobThread {
    pub(crate) fn start(job: &str) -> Self {
        let (sender, jobs) = sync::mpsc::channel::<Box<dyn FnOnce() + Send>>();
        spawn(job, move || jobs.into_iter().for_each(|job| job()));
        Self(sender)
    }

    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }
}

/// A waker that counts.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct Wakes(pub(crate) sync::atomic::AtomicUsize);

#[cfg(test)]
impl std::task::Wake for Wakes {
    fn wake(self: sync::Arc<Self>) {
        self.0.fetch_add(1, sync::atomic::Ordering::Relaxed);
    }
}
