//! What Linux tells of this process's threads. Elsewhere, nothing is known of any.

use std::{fs, process};

use super::snapshot::ThreadId;

#[derive(Debug)]
pub(crate) struct NamedThread {
    pub(crate) id: ThreadId,
    pub(crate) name: String,
}

impl NamedThread {
    /// Whether it carries tokio's default name.
    pub(crate) fn is_tokios(&self) -> bool {
        self.name.starts_with("tokio-")
    }
}

/// Every thread but those that lastwords and OpenTelemetry's SDK have started.
pub(crate) fn of_application() -> Vec<NamedThread> {
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let threads = tasks.filter_map(|task| {
        let id = ThreadId::from_u32(task.file_name().to_str()?.parse().ok()?);
        let name = String::from_utf8_lossy(&fs::read(task.path().join("comm")).ok()?).trim_end().to_owned();
        Some(NamedThread { id, name })
    });
    threads
        .filter(|thread| !["lw-", "OpenTelemetry"].iter().any(|ours| thread.name.starts_with(ours)))
        .collect()
}

/// The main thread, and tokio's.
pub(crate) fn of_runtimes() -> impl Iterator<Item = ThreadId> {
    let threads = of_application().into_iter();
    threads.filter(|thread| thread.is_tokios() || thread.id.as_u32() == process::id()).map(|thread| thread.id)
}

/// Whether the thread waits in the kernel, as opposed to running or being ready to.
pub(crate) fn is_asleep(thread: ThreadId) -> bool {
    let stat = fs::read(format!("/proc/self/task/{}/stat", thread.as_u32())).unwrap_or_default();
    // The state follows the name, which is in parentheses and may hold any byte.
    let state = stat.iter().rposition(|byte| *byte == b')').and_then(|end| stat.get(end + 2));
    matches!(state, Some(b'S' | b'D'))
}
