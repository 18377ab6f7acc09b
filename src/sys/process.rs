//! Descriptors and names that come from, or go to, other processes.

#[cfg(feature = "serve")]
use std::{io, os::fd::BorrowedFd};

/// `SIGKILL`, or `signal 40` for one that has no name.
pub(crate) fn signal_name(signal: i32) -> String {
    #[cfg(unix)]
    if let Some(name) = signal_hook::low_level::signal_name(signal) {
        return name.to_owned();
    }
    format!("signal {signal}")
}

/// Writes what the socket takes at once. Rust programs ignore SIGPIPE, and sockets here never block.
#[cfg(feature = "serve")]
pub(crate) fn write_now(socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::io::write(socket, bytes)?)
}

/// The first socket that systemd passed to this process. Only the first call returns it.
#[cfg(feature = "supervisor")]
pub(crate) fn activated_socket() -> io::Result<Option<std::os::fd::OwnedFd>> {
    use std::{
        os::fd::{FromRawFd, OwnedFd},
        sync::atomic::{AtomicBool, Ordering},
    };

    static TAKEN: AtomicBool = AtomicBool::new(false);
    // Relaxed: the flag guards no other memory.
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Ok(None);
    }
    // SAFETY: `listen_fds` has checked that the descriptors are open and meant for this process, and
    // `TAKEN` makes this their only owner.
    Ok(sd_notify::listen_fds()?.next().map(|socket| unsafe { OwnedFd::from_raw_fd(socket) }))
}

/// A path by which a child of this process can execute `image`, which was opened from `path`.
#[cfg(feature = "supervisor")]
pub(crate) fn executable(image: &std::fs::File, path: &std::path::Path) -> std::path::PathBuf {
    use std::os::fd::AsRawFd;

    if cfg!(target_os = "linux") {
        format!("/proc/self/fd/{}", image.as_raw_fd()).into()
    } else {
        path.into()
    }
}

/// Gives the process the name that `ps` shows; one started from [`executable`] is named by a number.
#[cfg(feature = "supervisor")]
pub(crate) fn set_name(_name: &std::ffi::OsStr) {
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/comm", _name.as_encoded_bytes());
}

/// Hands freed heap memory back to the kernel, which glibc does not do by itself below its high mark.
#[cfg(feature = "supervisor")]
pub(crate) fn trim_heap() {
    // SAFETY: `malloc_trim` has no preconditions.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
