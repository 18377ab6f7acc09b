//! Every `unsafe` block and every Linux-only call, behind safe functions.
#![allow(unsafe_code)]

pub(crate) mod cgroup;
#[cfg(unix)]
pub(crate) mod children;
pub(crate) mod images;
#[cfg(feature = "otel")]
pub(crate) mod layer;
pub(crate) mod memory;
pub(crate) mod probe;
pub(crate) mod process;
pub(crate) mod snapshot;
pub(crate) mod threads;
pub(crate) mod unwind;

use std::{io, path::PathBuf};

/// A path that opens the running program, on Linux even after the file was replaced or removed.
pub(crate) fn running_image() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
