//! What the kernel says of this process's memory, and of its container's.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The number after `name` in a file of such lines.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?.strip_prefix([' ', '\t'])?.split_whitespace().next()?.parse().ok()
    })
}

/// This process's resident bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Resident {
    pub(crate) all: u64,
    /// Those that no file backs.
    pub(crate) anonymous: u64,
}

impl Resident {
    pub(crate) fn now() -> Option<Self> {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        Some(Self { all: field(&status, "VmRSS:")? * 1024, anonymous: field(&status, "RssAnon:")? * 1024 })
    }
}

/// The memory cgroup that this process is in, of version 1 or 2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cgroup {
    mount: PathBuf,
    folder: PathBuf,
}

/// A cgroup's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Usage {
    /// What the kernel cannot take back: anonymous and shared memory.
    pub(crate) used: u64,
    pub(crate) limit: u64,
}

impl Cgroup {
    pub(crate) fn own() -> Option<Self> {
        Self::find(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
    }

    fn find(memberships: &str, root: &Path) -> Option<Self> {
        let path_of = |controller: &str| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == controller).then(|| path.trim_start_matches('/'))
            })
        };
        let (mount, path) = match path_of("memory") {
            Some(path) => (root.join("memory"), path),
            None => (root.to_owned(), path_of("")?),
        };
        // A container with no cgroup namespace is told the host's path, and has its own cgroup mounted.
        let folder =
            [mount.join(path), mount.clone()].into_iter().find(|it| it.join("memory.stat").exists())?;
        Some(Self { mount, folder })
    }

    /// Of the cgroup whose limit is the lowest, which may be one further up. `None` if there is no limit.
    pub(crate) fn usage(&self) -> Option<Usage> {
        /// Version 1 has a number near 2^63 for no limit.
        const UNLIMITED: u64 = 1 << 62;

        let limit_of = |folder: &Path| {
            let text = fs::read_to_string(folder.join("memory.max"))
                .or_else(|_| fs::read_to_string(folder.join("memory.limit_in_bytes")));
            text.ok()?.trim().parse::<u64>().ok().filter(|limit| *limit < UNLIMITED)
        };
        let folders = self.folder.ancestors().take_while(|folder| folder.starts_with(&self.mount));
        let (limit, folder) = folders.filter_map(|folder| Some((limit_of(folder)?, folder))).min()?;
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let sum = |anonymous, shared| Some(field(&stat, anonymous)? + field(&stat, shared).unwrap_or(0));
        Some(Usage { used: sum("total_rss", "total_shmem").or_else(|| sum("anon", "shmem"))?, limit })
    }

    /// A number that tells this cgroup from its successors, and how many of its processes the OOM killer took.
    pub(crate) fn oom_kills(&self) -> Option<(u64, u64)> {
        let events = fs::read_to_string(self.folder.join("memory.events"))
            .or_else(|_| fs::read_to_string(self.folder.join("memory.oom_control")));
        let inode = cfg_select! {
            unix => { std::os::unix::fs::MetadataExt::ino(&fs::metadata(&self.folder).ok()?) }
            _ => { 0 }
        };
        Some((inode, field(&events.ok()?, "oom_kill")?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn version_2_has_the_limit_of_the_tightest_ancestor() {
        let root = tree(&[
            ("pod/memory.max", "1000\n"),
            ("pod/memory.stat", "anon_thp 9\nanon 300\nfile 600\nshmem 20\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/memory.stat", "anon 100\n"),
            ("pod/app/memory.events", "oom 7\noom_kill 2\noom_group_kill 1\n"),
        ]);
        let cgroup = Cgroup::find("0::/pod/app\n", root.path()).unwrap();
        assert_eq!(cgroup.usage(), Some(Usage { used: 320, limit: 1000 }));
        assert_eq!(cgroup.oom_kills().unwrap().1, 2);
    }

    #[test]
    fn version_1_in_a_container_is_found_at_its_mount_and_may_have_no_limit() {
        let root = tree(&[
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.stat", "total_rss 5\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
        ]);
        let cgroup = Cgroup::find("4:memory:/docker/abc\n0::/\n", root.path()).unwrap();
        assert_eq!((cgroup.usage(), cgroup.oom_kills().unwrap().1), (None, 3));
    }
}
