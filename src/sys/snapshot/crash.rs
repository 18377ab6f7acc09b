//! The stack of a thread that crashes. It copies itself in the signal handler, and waits there while
//! another thread unwinds the copy. The crash then goes on as it would have.

use std::{
    ffi::{c_int, c_void},
    process,
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use rustix::thread::futex::{self, Flags, Timespec};
use spin::mutex::SpinMutex;

use super::{ThreadId, copy::StackCopy, handler, registers::Registers, unwinder::Unwinder};
use crate::sys::unwind::DEPTH;

const SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGABRT];
/// The longest that a crash is held up.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// A signal this soon after another follows from it, as the abort does from a stack overflow. This also
/// bounds the cost to an application whose own handler recovers from faults.
const SAME_CRASH: Duration = Duration::from_secs(1);

const IDLE: u32 = 0;
const COPYING: u32 = 1;
const COPIED: u32 = 2;

/// Says whose turn it is to lock `LATEST`. SeqCst, so that the lock is seen free.
static STATE: AtomicU32 = AtomicU32::new(IDLE);
static LATEST: SpinMutex<Option<Crash>, spin::Yield> = SpinMutex::new(None);
/// A forked child has the handlers, and not the thread that they wait for. Relaxed: set before them.
static PROCESS: AtomicU32 = AtomicU32::new(0);

struct Crash {
    at: Option<Instant>,
    signal: c_int,
    thread: ThreadId,
    copy: StackCopy,
}

/// Returns whether this signal was the first of its crash.
fn hand_over(signal: c_int, registers: Registers) -> bool {
    let (now, mut is_first) = (Instant::now(), false);
    if PROCESS.load(Ordering::Relaxed) != process::id() {
        return false;
    }
    if STATE.compare_exchange(IDLE, COPYING, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
        if let Some(crash) =
            LATEST.lock().as_mut().filter(|crash| crash.at.is_none_or(|at| now > at + SAME_CRASH))
        {
            crash.at = Some(now);
            crash.signal = signal;
            crash.thread = ThreadId::current();
            crash.copy.fill(process::id(), registers);
            is_first = true;
        }
        set_state(if is_first { COPIED } else { IDLE });
    }
    // A second thread that crashes waits too, or it would end the process under the first.
    while let state @ (COPYING | COPIED) = STATE.load(Ordering::SeqCst)
        && now.elapsed() < LONGEST_WAIT
    {
        let _ =
            futex::wait(&STATE, Flags::PRIVATE, state, Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 }));
    }
    is_first
}

fn set_state(state: u32) {
    STATE.store(state, Ordering::SeqCst);
    let _ = futex::wake(&STATE, Flags::PRIVATE, i32::MAX as u32);
}

extern "C" fn on_crash(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let mut is_first = false;
    // SAFETY: the arguments are the kernel's, and all these calls are async-signal-safe.
    unsafe {
        handler::with_registers(context, |registers| is_first = hand_over(signal, registers));
        // Rust's handler aborts after a stack overflow, and its small signal stack has no room for ours again.
        let suspended = is_first && signal != libc::SIGABRT && handler::uninstall(libc::SIGABRT, on_crash);
        if !handler::call_previous(signal, info, context) {
            // A fault happens again on return, which leaves its address in the core dump.
            if signal != libc::SIGTRAP && info.as_ref().is_some_and(|info| info.si_code > 0) {
                libc::signal(signal, libc::SIG_DFL);
            } else if handler::uninstall(signal, on_crash) {
                libc::raise(signal);
            }
        }
        if suspended {
            handler::install(libc::SIGABRT, on_crash);
        }
    }
}

/// This process's crashes.
pub(crate) struct Crashes(Unwinder);

impl Crashes {
    /// Installs the handlers. Call it once, and then [`next`](Self::next) for ever on a thread of its own.
    pub(crate) fn watch() -> Option<Self> {
        PROCESS.store(process::id(), Ordering::Relaxed);
        *LATEST.lock() = Some(Crash { at: None, signal: 0, thread: ThreadId(0), copy: StackCopy::new() });
        for signal in
            SIGNALS.into_iter().filter(|signal| handler::current(*signal).sa_sigaction != libc::SIG_IGN)
        {
            // SAFETY: `on_crash` neither allocates nor waits without a bound.
            unsafe { handler::install(signal, on_crash) };
        }
        // SAFETY: what a process has loaded when it starts to serve, it keeps.
        Some(Self(unsafe { Unwinder::of_this_process() }))
    }

    /// Waits for a crash, and holds it up while `record` gets its signal, its thread and its stack. That
    /// thread may hold any lock, the allocator's included.
    pub(crate) fn next(&mut self, record: impl FnOnce(i32, ThreadId, &[usize])) {
        while let state @ (IDLE | COPYING) = STATE.load(Ordering::SeqCst) {
            let _ = futex::wait(&STATE, Flags::PRIVATE, state, None);
        }
        if let Some(crash) = LATEST.lock().as_ref() {
            let mut addresses = [0; DEPTH];
            let len = self.0.unwind(&crash.copy, &mut addresses);
            record(crash.signal, crash.thread, &addresses[..len]);
        }
        set_state(IDLE);
    }
}
