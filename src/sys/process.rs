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

/// The sockets that systemd passed to this process, with their names. Only the first call returns them.
#[cfg(feature = "supervisor")]
pub(crate) fn activated_sockets() -> io::Result<Vec<(String, std::os::fd::OwnedFd)>> {
    use std::{
        os::fd::{FromRawFd, OwnedFd},
        sync::atomic::{AtomicBool, Ordering},
    };

    static TAKEN: AtomicBool = AtomicBool::new(false);
    // Relaxed: the flag guards no other memory.
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Ok(Vec::new());
    }
    // `listen_fds_with_names` fails on names that were meant for a parent process.
    let names = std::env::var("LISTEN_FDNAMES").unwrap_or_default();
    let names = names.split(':').chain(std::iter::repeat("")).map(str::to_owned);
    // SAFETY: `listen_fds` has checked that the descriptors are open and meant for this process, and
    // `TAKEN` makes this their only owner.
    let sockets = sd_notify::listen_fds()?.map(|socket| unsafe { OwnedFd::from_raw_fd(socket) });
    Ok(names.zip(sockets).collect())
}

/// A path that opens `file` on Linux, in this process or in a child that has not yet executed anything.
#[cfg(unix)]
pub(crate) fn path_of(file: &std::fs::File) -> std::path::PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into()
}

/// Whether the kernel is writing the core dump of that process.
#[cfg(feature = "supervisor")]
pub(crate) fn is_dumping_core(process: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    super::cgroup::field(&status, "CoreDumping:") == Some(1)
}

/// Gives the process the name that `ps` shows; one started from [`path_of`] is named by a number.
#[cfg(feature = "supervisor")]
pub(crate) fn set_name(_name: &std::ffi::OsStr) {
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/comm", _name.as_encoded_bytes());
}

/// Hands freed heap memory back to the kernel, which glibc does not do by itself below its high mark.
pub(crate) fn trim_heap() {
    // SAFETY: `malloc_trim` has no preconditions.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// How many of the bytes written to `socket` its peer has not taken. Zero where that cannot be asked.
#[cfg(feature = "serve")]
pub(crate) fn unsent_bytes(_socket: BorrowedFd<'_>) -> u64 {
    cfg_select! {
        target_os = "linux" => {
            let mut count: libc::c_int = 0;
            // SAFETY: the descriptor is open, and `SIOCOUTQ`, which is `TIOCOUTQ`, writes one `int`.
            unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&_socket), libc::TIOCOUTQ, &raw mut count) };
            count.try_into().unwrap_or(0)
        }
        _ => { 0 }
    }
}
