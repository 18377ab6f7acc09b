//! The return addresses on the calling thread's stack.

/// Calls `visit` with an address inside each frame's current instruction, innermost first, until it
/// returns false.
#[cfg(all(unix, not(target_arch = "arm")))]
fn walk(mut visit: &mut dyn FnMut(usize) -> bool) {
    use std::ffi::{c_int, c_void};

    // The Itanium unwinder that `std` links. Unlike `std::backtrace`, it gives raw addresses and takes no lock.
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
        let visit = unsafe { &mut *data.cast::<&mut dyn FnMut(usize) -> bool>() };
        // A return address belongs to the instruction after the call, which may be on another line.
        let inside = address.saturating_sub(usize::from(interrupted == 0));
        if address != 0 && visit(inside) { GO_ON } else { STOP }
    }

    // SAFETY: `step` has the signature the unwinder expects, and `visit` outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut visit).cast()) };
}

#[cfg(not(all(unix, not(target_arch = "arm"))))]
fn walk(_visit: &mut dyn FnMut(usize) -> bool) {}

/// The most frames kept of one stack.
pub(crate) const DEPTH: usize = 256;

/// The calling thread's stack.
pub(crate) fn here() -> Vec<usize> {
    let mut addresses = Vec::with_capacity(64);
    walk(&mut |address| {
        addresses.push(address);
        addresses.len() < DEPTH
    });
    addresses
}
