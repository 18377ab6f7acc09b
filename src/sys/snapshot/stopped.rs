//! The stacks of a child process that has been sent SIGSTOP.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs, thread,
    time::{Duration, Instant},
};

use super::{
    ThreadId,
    copy::{self, Observed},
    unwinder::Unwinder,
};
use crate::sys::{images::Image, unwind::DEPTH};

/// How long its threads have to come to a halt.
const HALT_WAIT: Duration = Duration::from_millis(250);
/// The sizes of the tables are the child's word.
const LARGEST_TABLE: usize = 256 << 20;

/// By thread id, without lastwords' own threads.
pub(crate) fn stacks_of(process: u32, images: &[Image]) -> BTreeMap<u32, Vec<usize>> {
    let mut unwinder = Unwinder::new(images, |table| {
        let mut bytes = vec![0; table.len().min(LARGEST_TABLE)];
        copy::read_memory(process, table.start, &mut bytes);
        Cow::Owned(bytes)
    });
    let deadline = Instant::now() + HALT_WAIT;
    let stack = |task: fs::DirEntry| {
        let thread = ThreadId(task.file_name().to_str()?.parse().ok()?);
        fs::read(task.path().join("comm")).ok().filter(|name| !name.starts_with(b"lw-"))?;
        loop {
            match copy::observe(process, thread, false).ok()? {
                Observed::Copied(copy) => {
                    let mut addresses = [0; DEPTH];
                    let len = unwinder.unwind(&copy, &mut addresses);
                    return Some((thread.0, addresses[..len].to_vec()));
                }
                _ if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
                _ => return None,
            }
        }
    };
    fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten().filter_map(stack).collect()
}
