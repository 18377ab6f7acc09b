//! The return addresses on the calling thread's stack.

/// Calls `visit` with an address inside each frame's current instruction and with its stack pointer,
/// innermost first, until it returns false.
#[cfg(all(unix, not(target_arch = "arm")))]
fn walk(mut visit: &mut dyn FnMut(usize, usize) -> bool) {
    use std::ffi::{c_int, c_void};

    // The Itanium unwinder that `std` links. Unlike `std::backtrace`, it gives raw addresses and takes no lock.
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            step: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            data: *mut c_void,
        ) -> c_int;
        fn _Unwind_GetIPInfo(frame: *mut c_void, before_instruction: *mut c_int) -> usize;
        fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
    }
    const GO_ON: c_int = 0;
    const STOP: c_int = 5;

    extern "C" fn step(frame: *mut c_void, data: *mut c_void) -> c_int {
        let mut interrupted = 0;
        // SAFETY: the unwinder passes a frame that is valid during this call.
        let (address, pointer) =
            unsafe { (_Unwind_GetIPInfo(frame, &raw mut interrupted), _Unwind_GetCFA(frame)) };
        // SAFETY: `data` is the `visit` of the `walk` below us, which is not otherwise in use.
        let visit = unsafe { &mut *data.cast::<&mut dyn FnMut(usize, usize) -> bool>() };
        // A return address belongs to the instruction after the call, which may be on another line.
        let inside = address.saturating_sub(usize::from(interrupted == 0));
        if address != 0 && visit(inside, pointer) { GO_ON } else { STOP }
    }

    // SAFETY: `step` has the signature the unwinder expects, and `visit` outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut visit).cast()) };
}

#[cfg(not(all(unix, not(target_arch = "arm"))))]
fn walk(_visit: &mut dyn FnMut(usize, usize) -> bool) {}

/// The most frames kept of one stack.
pub(crate) const DEPTH: usize = 256;

/// The calling thread's stack.
pub(crate) fn here() -> Vec<usize> {
    collect(|_| false)
}

/// The same, out to the caller of the function that has `local` on its stack. The frames beyond are most of
/// the work, above all on musl, where LLVM's unwinder searches every table for the thread's first one.
pub(crate) fn out_to<T>(local: &T) -> Vec<usize> {
    /// A pointer that is further away is on another stack.
    const LARGEST_FRAME: usize = 64 << 10;
    let limit = std::ptr::from_ref(local).addr();
    collect(|pointer| pointer > limit && pointer - limit < LARGEST_FRAME)
}

fn collect(is_last: impl Fn(usize) -> bool) -> Vec<usize> {
    let mut addresses = Vec::with_capacity(64);
    walk(&mut |address, pointer| {
        addresses.push(address);
        addresses.len() < DEPTH && !is_last(pointer)
    });
    addresses
}
