//! What the kernel says about the machine and about a process.

use std::{fs, path::PathBuf, process::Command, thread, time::Duration};

use anyhow::{Context, Result};
use nix::{time::clock_getcpuclockid, unistd::Pid};

use crate::process::output;

/// The value on the line `name: value` of a file.
fn field(path: impl Into<PathBuf>, name: &str) -> Result<String> {
    let path = path.into();
    let text = fs::read_to_string(&path)?;
    let value = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(value.with_context(|| format!("{} has no {name}", path.display()))?.1.trim().to_owned())
}

fn number(path: impl Into<PathBuf>, name: &str) -> Result<f64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse()?)
}

fn threads(pid: Pid) -> Result<impl Iterator<Item = PathBuf>> {
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|entry| entry.path()))
}

pub fn hardware() -> Result<String> {
    Ok(format!(
        "{}, {} cores, {:.0} GiB, Linux {}, {}. Load average at the start: {}.",
        field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.to_owned()),
        thread::available_parallelism()?,
        number("/proc/meminfo", "MemTotal")? / 1024.0 / 1024.0,
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        output(Command::new("rustc").arg("-V"))?.trim(),
        fs::read_to_string("/proc/loadavg")?.split(' ').next().unwrap_or_default(),
    ))
}

pub fn children(pid: Pid) -> Result<Vec<Pid>> {
    let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parent = pid.to_string();
    let is_child = |pid: &Pid| field(format!("/proc/{pid}/status"), "PPid").is_ok_and(|id| id == parent);
    Ok(pids.map(Pid::from_raw).filter(is_child).collect())
}

/// User and system time of all threads, those that have ended included.
pub fn cpu(pids: &[Pid]) -> Result<Duration> {
    pids.iter().map(|pid| Ok(Duration::from(clock_getcpuclockid(*pid)?.now()?))).sum()
}

/// In bytes. `kind` is a line of `smaps_rollup`: `Rss`, `Pss` or `Anonymous`.
pub fn memory(pids: &[Pid], kind: &str) -> Result<f64> {
    pids.iter().map(|pid| Ok(number(format!("/proc/{pid}/smaps_rollup"), kind)? * 1024.0)).sum()
}

pub fn context_switches(pid: Pid) -> Result<f64> {
    let of = |thread: PathBuf| {
        let status = thread.join("status");
        Ok(number(&status, "voluntary_ctxt_switches")? + number(&status, "nonvoluntary_ctxt_switches")?)
    };
    threads(pid)?.map(of).sum()
}

pub fn descriptors(pid: Pid) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count())
}
