//! What Linux tells of this process's threads. Elsewhere, nothing is known of any.

use std::{fs, process, time::Duration};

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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Activity {
    /// It waits in the kernel, as opposed to running or being ready to.
    pub(crate) asleep: bool,
    /// The processor time that it has had, in steps of 10 ms.
    pub(crate) cpu_time: Duration,
}

pub(crate) fn activity(thread: ThreadId) -> Option<Activity> {
    let stat = fs::read(format!("/proc/self/task/{}/stat", thread.as_u32())).ok()?;
    // The state follows the name, which is in parentheses and may hold any byte.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_whitespace();
    let asleep = matches!(fields.next()?, "S" | "D");
    // `utime` and `stime`, the 14th and 15th fields in proc_pid_stat(5).
    let ticks: Option<u64> = fields.skip(10).take(2).map(|field| field.parse::<u64>().ok()).sum();
    Some(Activity { asleep, cpu_time: Duration::from_millis(10 * ticks?) })
}

pub(crate) fn is_asleep(thread: ThreadId) -> bool {
    activity(thread).is_some_and(|activity| activity.asleep)
}

/// The address of the futex that the thread waits on, which for a `std` lock lies inside the lock.
#[cfg(target_os = "linux")]
pub(crate) fn futex_of(thread: ThreadId) -> Option<usize> {
    // The call's number, then its arguments in hex.
    let line = fs::read_to_string(format!("/proc/self/task/{}/syscall", thread.as_u32())).ok()?;
    let arguments = line.strip_prefix(&format!("{} 0x", libc::SYS_futex))?;
    usize::from_str_radix(arguments.split(' ').next()?, 16).ok()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn futex_of(_: ThreadId) -> Option<usize> {
    None
}
