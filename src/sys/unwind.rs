//! The return addresses on the calling thread's stack, without allocating.

/// Calls `visit` with an address inside each frame's current instruction, innermost first, until it
/// returns false. Its second argument is true for a frame that a signal interrupted.
#[cfg(all(unix, not(target_arch = "arm")))]
pub(crate) fn walk(mut visit: &mut dyn FnMut(usize, bool) -> bool) {
    use std::ffi::{c_int, c_void};

    // The Itanium unwinder that `std` links. It is called directly because no wrapper passes on
    // `_Unwind_GetIPInfo`'s flag, without which a spinning loop is blamed on the line above it.
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            step: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            data: *mut c_void,
        ) -> c_int;
        fn _Unwind_GetIPInfo(frame: *mut c_void, before_instruction: *mut c_int) -> usize;
    }
    const GO_ON: c_int = 0;
    const STOP: c_int = 5;

    extern "C" fn step(frame: *mut c_void, data: *mut c_void) -> c_int {
        let mut interrupted = 0;
        // SAFETY: the unwinder passes a frame that is valid during this call.
        let address = unsafe { _Unwind_GetIPInfo(frame, &raw mut interrupted) };
        // SAFETY: `data` is the `visit` of the `walk` below us, which is not otherwise in use.
        let visit = unsafe { &mut *data.cast::<&mut dyn FnMut(usize, bool) -> bool>() };
        // A return address belongs to the instruction after the call, which may be on another line.
        let inside = address.saturating_sub(usize::from(interrupted == 0));
        if address != 0 && visit(inside, interrupted != 0) { GO_ON } else { STOP }
    }

    // SAFETY: `step` has the signature the unwinder expects, and `visit` outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut visit).cast()) };
}

#[cfg(not(all(unix, not(target_arch = "arm"))))]
pub(crate) fn walk(_visit: &mut dyn FnMut(usize, bool) -> bool) {}

/// The most frames kept of one stack.
pub(crate) const DEPTH: usize = 256;

/// The calling thread's stack.
pub(crate) fn here() -> Vec<usize> {
    let mut addresses = Vec::with_capacity(64);
    walk(&mut |address, _| {
        addresses.push(address);
        addresses.len() < DEPTH
    });
    addresses
}
