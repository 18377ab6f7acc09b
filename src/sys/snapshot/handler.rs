//! Signal handlers that go in front of the application's.

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::OnceLock,
};

use super::registers::Registers;

pub(super) type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// What each of the standard signals did before.
static PREVIOUS: [OnceLock<libc::sigaction>; 32] = [const { OnceLock::new() }; 32];

pub(super) fn current(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        action
    }
}

/// Installs `handler` in front of the one that the signal had when this was first called.
///
/// # Safety
/// `handler` must be async-signal-safe.
pub(super) unsafe fn install(signal: c_int, handler: Handler) {
    let mut action = *PREVIOUS[signal as usize].get_or_init(|| current(signal));
    action.sa_sigaction = handler as usize;
    action.sa_flags =
        action.sa_flags & libc::SA_NODEFER | libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
    // SAFETY: the action is valid, and the caller vouches for the handler.
    unsafe {
        // A signal stack has room for one handler.
        libc::sigaddset(&raw mut action.sa_mask, libc::SIGURG);
        libc::sigaction(signal, &raw const action, ptr::null_mut());
    }
}

/// Puts the previous action back, if `handler` is still in front. Says whether it did.
pub(super) fn uninstall(signal: c_int, handler: Handler) -> bool {
    let previous =
        PREVIOUS[signal as usize].get().filter(|_| current(signal).sa_sigaction == handler as usize);
    // SAFETY: the action is one that the kernel gave.
    previous.is_some_and(|previous| unsafe { libc::sigaction(signal, previous, ptr::null_mut()) } == 0)
}

/// Calls `work` with the registers of the code that was interrupted, and keeps that code's `errno`.
///
/// # Safety
/// `context` must be the third argument of a running handler.
pub(super) unsafe fn with_registers(context: *mut c_void, work: impl FnOnce(Registers)) {
    // SAFETY: the context is valid while the handler runs, and `errno` is this thread's own.
    unsafe {
        let errno = *libc::__errno_location();
        if let Some(context) = context.cast::<libc::ucontext_t>().as_ref() {
            work(Registers::interrupted(context));
        }
        *libc::__errno_location() = errno;
    }
}

/// Calls the handler that was there before ours. False if there was none.
///
/// # Safety
/// The arguments must be those of a running handler.
pub(super) unsafe fn call_previous(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) -> bool {
    let Some(previous) = PREVIOUS[signal as usize].get() else { return false };
    if matches!(previous.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
        return false;
    }
    // SAFETY: this does what the kernel would have done, and the flags say which signature the handler has.
    unsafe {
        if previous.sa_flags & libc::SA_RESETHAND != 0 {
            libc::signal(signal, libc::SIG_DFL);
        }
        if previous.sa_flags & libc::SA_SIGINFO != 0 {
            mem::transmute::<usize, Handler>(previous.sa_sigaction)(signal, info, context);
        } else {
            mem::transmute::<usize, extern "C" fn(c_int)>(previous.sa_sigaction)(signal);
        }
    }
    true
}
