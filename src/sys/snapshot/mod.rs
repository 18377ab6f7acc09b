//! The stack of another thread: its registers and stack are copied, and the copy is unwound elsewhere.
//!
//! A thread that waits in a system call is copied from outside, because a signal could make the call
//! fail with `EINTR`. Any other thread copies itself in a signal handler.

cfg_select! {
    all(target_os = "linux", target_pointer_width = "64", any(target_arch = "x86_64", target_arch = "aarch64")) => {
        mod copy;
        mod crash;
        mod handler;
        mod registers;
        #[cfg(feature = "supervisor")]
        mod stopped;
        #[cfg(test)]
        mod tests;
        mod thread;
        mod unwinder;

        #[cfg(feature = "supervisor")]
        pub(crate) use stopped::stacks_of;
        pub(crate) use {crash::Crashes, thread::Snapshot};
    }
    _ => {
        mod unsupported;

        pub(crate) use unsupported::*;
    }
}

/// The kernel's id of a thread. Unlike a `pthread_t`, it is safe to signal after the thread ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ThreadId(u32);

impl ThreadId {
    /// Never zero, and safe in a signal handler. All threads have the same id where there are no snapshots.
    pub(crate) fn current() -> Self {
        cfg_select! {
            target_os = "linux" => { Self(rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs()) }
            _ => { Self(1) }
        }
    }

    pub(crate) fn as_u32(self) -> u32 {
        self.0
    }

    pub(crate) fn from_u32(id: u32) -> Self {
        Self(id)
    }

    /// The stack of a thread that may be healthy, and so must not see a system call fail. May block for
    /// a moment.
    pub(crate) fn peek(self) -> Option<Vec<usize>> {
        Snapshot::peek(self)
    }
}
