//! The stack of a live thread of this process.

use std::{
    ffi::{c_int, c_void},
    mem, process, ptr,
    sync::{
        Once,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use spin::mutex::SpinMutex;

use super::{
    ThreadId,
    copy::{self, Observed, StackCopy},
    handler, registers, unwinder,
};

/// A handler has no cheaper way to wake its asker, and is done in under a millisecond.
const POLL: Duration = Duration::from_micros(200);
/// How long `peek` waits for a thread that is ready to run but has no processor.
const PEEK_WAIT: Duration = Duration::from_millis(100);

// A slot's state is one of these, or the id of the thread that is asked to fill it.
const FREE: u32 = 0;
const RESERVED: u32 = u32::MAX;
const FILLED: u32 = u32::MAX - 1;

/// Where a handler finds its buffer. The lock orders the accesses to the copy, so the state is Relaxed
/// except where it says that the lock is free for the handler.
#[derive(Debug)]
struct Slot {
    state: AtomicU32,
    copy: SpinMutex<Option<Box<StackCopy>>, spin::Yield>,
}

static SLOTS: [Slot; 1024] =
    [const { Slot { state: AtomicU32::new(FREE), copy: SpinMutex::new(None) } }; 1024];

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let fill = |registers| {
        let me = ThreadId::current().0;
        // Acquire: see `Request::new`.
        for slot in SLOTS.iter().filter(|slot| slot.state.load(Ordering::Acquire) == me) {
            // An asker that holds the lock is leaving.
            if let Some(mut copy) = slot.copy.try_lock()
                && let Some(copy) = copy.as_mut()
                && slot.state.compare_exchange(me, FILLED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
            {
                copy.fill(process::id(), registers);
            }
        }
    };
    // SAFETY: the arguments are the kernel's.
    unsafe {
        handler::with_registers(context, fill);
        handler::call_previous(signal, info, context);
    }
}

/// A slot that a thread fills when it next handles SIGURG.
#[derive(Debug)]
struct Request(&'static Slot);

impl Request {
    fn new(thread: ThreadId) -> Option<Self> {
        // At first need, so that it goes in front of a handler that the application installs at start-up.
        static INSTALLED: Once = Once::new();
        // SAFETY: `on_signal` neither allocates nor waits, and makes only plain system calls.
        INSTALLED.call_once(|| unsafe { handler::install(libc::SIGURG, on_signal) });

        let reserve = |slot: &&Slot| {
            slot.state.compare_exchange(FREE, RESERVED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        let slot = SLOTS.iter().find(reserve)?;
        *slot.copy.lock() = Some(Box::new(StackCopy::new()));
        // Release: a handler that sees its id finds the lock free.
        slot.state.store(thread.0, Ordering::Release);
        Some(Self(slot))
    }

    /// `None` if the thread has ended.
    fn signalled(thread: ThreadId) -> Option<Self> {
        let request = Self::new(thread)?;
        // SAFETY: `tgkill` takes plain integers and reaches only threads of this process.
        let sent = unsafe { libc::syscall(libc::SYS_tgkill, process::id(), thread.0, libc::SIGURG) };
        (sent == 0).then_some(request)
    }

    fn wait(&self, deadline: Instant) -> Option<Vec<usize>> {
        while self.0.state.load(Ordering::Relaxed) != FILLED {
            if Instant::now() >= deadline {
                return None;
            }
            thread::sleep(POLL);
        }
        let copy = self.0.copy.lock().take()?;
        unwinder::unwind_own(&copy)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let mut copy = self.0.copy.lock();
        *copy = None;
        self.0.state.store(FREE, Ordering::Relaxed);
    }
}

/// Sends a thread SIGURG once it has used any processor time. The kernel raises such a signal on the
/// thread's way back to its own code, so it cannot interrupt a system call that the thread is just entering.
struct CpuTimer(c_int);

impl CpuTimer {
    fn start(thread: ThreadId) -> Option<Self> {
        // The id of a thread's clock, as `pthread_getcpuclockid` makes it.
        let clock = !(thread.0 as c_int) << 3 | 6;
        let mut id: c_int = 0;
        // SAFETY: all zeros is valid for both structures, and the calls get pointers to live values.
        unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = libc::SIGURG;
            event.sigev_notify_thread_id = thread.0 as c_int;
            if libc::syscall(libc::SYS_timer_create, clock, &raw const event, &raw mut id) != 0 {
                return None;
            }
            let mut time: libc::itimerspec = mem::zeroed();
            time.it_value.tv_nsec = 1;
            libc::syscall(libc::SYS_timer_settime, id, 0, &raw const time, ptr::null_mut::<c_void>());
        }
        Some(Self(id))
    }
}

impl Drop for CpuTimer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

/// A stack that has been asked for.
#[derive(Debug)]
pub(crate) struct Snapshot(Source);

#[derive(Debug)]
enum Source {
    Copied(StackCopy),
    Signalled(Request),
}

impl Snapshot {
    /// Copies or signals `thread`, and returns at once. `None` if it has ended or too many are being asked.
    pub(crate) fn ask(thread: ThreadId) -> Option<Self> {
        match copy::observe(process::id(), thread, true) {
            Ok(Observed::Copied(copy)) if registers::EXACT_FROM_OUTSIDE => Some(Self(Source::Copied(copy))),
            _ => Some(Self(Source::Signalled(Request::signalled(thread)?))),
        }
    }

    /// The addresses, innermost first, or `None` if the thread has not handled the signal by `deadline`.
    pub(crate) fn wait(self, deadline: Instant) -> Option<Vec<usize>> {
        match self.0 {
            Source::Copied(copy) => unwinder::unwind_own(&copy),
            Source::Signalled(request) => request.wait(deadline),
        }
    }

    pub(super) fn peek(thread: ThreadId) -> Option<Vec<usize>> {
        let deadline = Instant::now() + PEEK_WAIT;
        let mut timed = None;
        while Instant::now() < deadline {
            match copy::observe(process::id(), thread, true).ok()? {
                Observed::Copied(copy) => return unwinder::unwind_own(&copy),
                Observed::Parked => return Request::signalled(thread)?.wait(deadline),
                Observed::Running => {}
            }
            let (request, _) = match &timed {
                Some(timed) => timed,
                None => timed.insert((Request::new(thread)?, CpuTimer::start(thread)?)),
            };
            if let Some(stack) = request.wait(Instant::now() + 5 * POLL) {
                return Some(stack);
            }
        }
        None
    }
}
