//! The child processes of a worker that ends without running its destructors.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// Kills the children of `parent`, in place of their `kill_on_drop`. One that leads a session is a
/// daemon, and is spared. Only Linux tells who they are.
pub(crate) fn kill(parent: u32) {
    // In a PID namespace that has not mounted its own, `/proc` gives other ids than `kill` takes.
    if !fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*std::process::id().to_string()) {
        return;
    }
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(id) = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok())
            && let Ok(stat) = fs::read(process.path().join("stat"))
            && let Some((its_parent, session)) = parent_and_session(&String::from_utf8_lossy(&stat))
            && its_parent == parent
            && session != id
            && let Some(pid) = Pid::from_raw(id.cast_signed())
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

/// The name is in parentheses and may hold any byte. The state, parent, group and session follow it.
fn parent_and_session(stat: &str) -> Option<(u32, u32)> {
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.nth(1)?.parse().ok()?, fields.nth(1)?.parse().ok()?))
}
