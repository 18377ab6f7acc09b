//! The stack of another thread, written by that thread itself in a SIGURG handler.

#[cfg(target_os = "linux")]
pub(crate) use linux::{Snapshot, ThreadId};
#[cfg(not(target_os = "linux"))]
pub(crate) use other::{Snapshot, ThreadId};

#[cfg(all(test, target_os = "linux"))]
mod tests;

#[cfg(target_os = "linux")]
mod linux {
    use std::{
        fs,
        sync::{
            OnceLock,
            atomic::{AtomicI32, AtomicUsize, Ordering},
        },
        thread,
        time::{Duration, Instant},
    };

    use crate::sys::{unwind, unwind::DEPTH};

    /// The kernel's id of a thread. Unlike a `pthread_t`, it is safe to signal after the thread ended.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct ThreadId(i32);

    impl ThreadId {
        pub(crate) fn current() -> Self {
            // SAFETY: `gettid` takes no arguments, cannot fail, and is async-signal-safe.
            Self(unsafe { libc::syscall(libc::SYS_gettid) } as i32)
        }

        /// The main thread, and the threads that carry tokio's default name.
        pub(crate) fn of_runtimes() -> Vec<Self> {
            let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            tasks
                .filter_map(|task| {
                    let id: u32 = task.file_name().to_str()?.parse().ok()?;
                    let name = fs::read(task.path().join("comm")).ok()?;
                    (name.starts_with(b"tokio-") || id == std::process::id()).then_some(Self(id as i32))
                })
                .collect()
        }
    }

    // A buffer's state is one of these, or the id of the thread that is asked to fill it.
    const FREE: i32 = 0;
    const WRITING: i32 = -1;
    const WRITTEN: i32 = -2;
    /// The asker left during the write, so the writer frees the buffer.
    const UNWANTED: i32 = -3;

    #[derive(Debug)]
    struct Buffer {
        state: AtomicI32,
        len: AtomicUsize,
        addresses: [AtomicUsize; DEPTH],
    }

    static BUFFERS: [Buffer; 64] = [const {
        Buffer {
            state: AtomicI32::new(FREE),
            len: AtomicUsize::new(0),
            addresses: [const { AtomicUsize::new(0) }; DEPTH],
        }
    }; 64];

    impl Buffer {
        /// AcqRel: each change of state hands the addresses from one side to the other, which is why
        /// they themselves can be Relaxed.
        fn pass(&self, from: i32, to: i32) -> bool {
            self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
        }

        fn fill(&self) {
            let (mut len, mut past_handler) = (0, false);
            unwind::walk(&mut |address, interrupted| {
                past_handler |= interrupted;
                if past_handler {
                    self.addresses[len].store(address, Ordering::Relaxed);
                    len += 1;
                }
                len < DEPTH
            });
            self.len.store(len, Ordering::Relaxed);
        }
    }

    fn on_signal() {
        let me = ThreadId::current().0;
        for buffer in BUFFERS.iter().filter(|buffer| buffer.pass(me, WRITING)) {
            buffer.fill();
            if !buffer.pass(WRITING, WRITTEN) {
                buffer.pass(UNWANTED, FREE);
            }
        }
    }

    /// Installs the handler. Done at first need, so that it calls one the application installed at start-up.
    fn prepare() -> bool {
        static INSTALLED: OnceLock<bool> = OnceLock::new();
        *INSTALLED.get_or_init(|| {
            // The unwinder binds its symbols and builds its tables on first use, which a handler may not.
            unwind::walk(&mut |_, _| true);
            // SAFETY: `on_signal` does not allocate or panic, and uses atomics, `gettid` and the
            // unwinder. That takes no lock on glibc 2.35 and later, and a recursive one before.
            unsafe { signal_hook::low_level::register(libc::SIGURG, on_signal) }.is_ok()
        })
    }

    /// A stack that has been asked for.
    #[derive(Debug)]
    pub(crate) struct Snapshot {
        buffer: &'static Buffer,
        thread: ThreadId,
    }

    impl Snapshot {
        /// Signals `thread` and returns at once. `None` if it has ended or every buffer is in use.
        pub(crate) fn ask(thread: ThreadId) -> Option<Self> {
            prepare().then_some(())?;
            let snapshot =
                Self { buffer: BUFFERS.iter().find(|buffer| buffer.pass(FREE, thread.0))?, thread };
            // SAFETY: `tgkill` takes plain integers and reaches only threads of this process.
            let sent = unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread.0, libc::SIGURG) };
            (sent == 0).then_some(snapshot)
        }

        /// The addresses, or `None` if the thread has not handled the signal by `deadline`.
        pub(crate) fn wait(self, deadline: Instant) -> Option<Vec<usize>> {
            // A handler has no safe way to wake us that is cheaper than this, and is done in under 1 ms.
            while !self.buffer.pass(WRITTEN, WRITTEN) {
                if Instant::now() >= deadline {
                    return None;
                }
                thread::sleep(Duration::from_micros(200));
            }
            let written = &self.buffer.addresses[..self.buffer.len.load(Ordering::Relaxed)];
            Some(written.iter().map(|address| address.load(Ordering::Relaxed)).collect())
        }
    }

    impl Drop for Snapshot {
        fn drop(&mut self) {
            // In the order in which the handler moves through the states, so one of them holds.
            let _ = self.buffer.pass(self.thread.0, FREE)
                || self.buffer.pass(WRITING, UNWANTED)
                || self.buffer.pass(WRITTEN, FREE);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct ThreadId;

    impl ThreadId {
        pub(crate) fn current() -> Self {
            Self
        }

        pub(crate) fn of_runtimes() -> Vec<Self> {
            Vec::new()
        }
    }

    fn prepare() -> bool {
        false
    }

    #[derive(Debug)]
    pub(crate) struct Snapshot;

    impl Snapshot {
        pub(crate) fn ask(_thread: ThreadId) -> Option<Self> {
            prepare().then_some(Self)
        }

        pub(crate) fn wait(self, _deadline: std::time::Instant) -> Option<Vec<usize>> {
            None
        }
    }
}
