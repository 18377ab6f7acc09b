//! `recorder_dir`: recorders as files, which outlive the container. A file is locked for as long as a
//! process records in it or delivers it, so one that can be locked belongs to the dead.

use std::{
    cmp::Reverse,
    ffi::OsString,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use rustix::{
    fs::{AtFlags, Mode, OFlags},
    process::geteuid,
};

use super::recovery::{self, Death};
use crate::util::log;

const EXTENSION: &str = "recorder";
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// Held open, so that a link put in its place later leads nowhere.
#[derive(Debug)]
pub(crate) struct Folder {
    handle: File,
    path: PathBuf,
}

/// A locked file in a [`Folder`]. Dropped, it stays there for another process to deliver.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) file: File,
    name: OsString,
    folder: Arc<Folder>,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> io::Result<Arc<Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        // A slash at the end would make the kernel follow a link after all.
        let path: PathBuf = path.components().collect();
        if path.is_symlink() {
            return Err(io::Error::other("it is a symbolic link"));
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
        // A volume belongs to root.
        if ![0, geteuid().as_raw()].contains(&handle.metadata()?.uid()) {
            return Err(io::Error::other("it belongs to another user"));
        }
        Ok(Arc::new(Self { handle, path }))
    }

    /// A new, unused recorder of `size` bytes.
    pub(crate) fn create(self: &Arc<Self>, size: u64) -> io::Result<Entry> {
        loop {
            let name = format!("{:016x}.{EXTENSION}", fastrand::u64(..) ^ u64::from(std::process::id()));
            // Another process that starts may take the new file before it is locked, and removes it.
            let Some(entry) = self.lock(name.into(), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)? else {
                continue;
            };
            return match super::prepare(&entry.file, size) {
                Ok(()) => Ok(entry),
                Err(error) => {
                    entry.remove();
                    Err(error)
                }
            };
        }
    }

    /// `None` if another process has the file, or has just removed it.
    fn lock(self: &Arc<Self>, name: OsString, flags: OFlags) -> io::Result<Option<Entry>> {
        // Without NONBLOCK, a named pipe would never open.
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = match rustix::fs::openat(&self.handle, &name, flags, PRIVATE) {
            Err(rustix::io::Errno::LOOP) => return Err(io::Error::other("it is a symbolic link")),
            opened => File::from(opened?),
        };
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.nlink() > 1 || metadata.uid() != geteuid().as_raw() {
            return Err(io::Error::other("it is not a plain file of this user's"));
        }
        Ok((metadata.nlink() == 1).then(|| Entry { file, name, folder: self.clone() }))
    }

    /// Locks and returns the recorders of dead workers. What is no recorder stays, with a warning if `warn`.
    pub(crate) fn claim(self: &Arc<Self>, warn: bool) -> Vec<Entry> {
        let (mut claimed, mut foreign) = (Vec::new(), Vec::new());
        for name in fs::read_dir(&self.path).into_iter().flatten().flatten().map(|entry| entry.file_name()) {
            let locked = if Path::new(&name).extension().is_some_and(|extension| extension == EXTENSION) {
                self.lock(name.clone(), OFlags::RDONLY)
            } else {
                Err(io::Error::other("it is not a recorder"))
            };
            match locked {
                Ok(Some(entry)) if entry.file.metadata().is_ok_and(|it| it.len() == 0) => entry.remove(),
                Ok(entry) => claimed.extend(entry),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => foreign.push(format!("{name:?}, because {error}")),
            }
        }
        if warn && let [first, others @ ..] = &foreign[..] {
            let others =
                if others.is_empty() { String::new() } else { format!(", and {} more", others.len()) };
            log::warn(format!(
                "recorder_dir {} has a file that is ignored: {first}{others}",
                self.path.display()
            ));
        }
        claimed
    }
}

impl Entry {
    pub(crate) fn path(&self) -> PathBuf {
        self.folder.path.join(&self.name)
    }

    fn worth(&self) -> Option<(bool, bool, SystemTime)> {
        let left = recovery::read_file(&self.file, &Death::default()).ok()?;
        let has_notes = !left.notes.is_empty() || left.finished.iter().any(|(_, notes)| *notes);
        Some((has_notes, !left.finished.is_empty(), left.at))
    }

    pub(crate) fn remove(&self) {
        let _ = rustix::fs::unlinkat(&self.folder.handle, &self.name, AtFlags::empty());
    }
}

/// Removes all but `most`. Those with notes stay before those with spans, and then the newer ones.
pub(crate) fn keep_at_most<T>(entries: &mut Vec<T>, most: usize, entry: impl Fn(&T) -> &Entry) {
    if entries.len() > most {
        entries.sort_by_cached_key(|it| Reverse(entry(it).worth()));
        log::warn(format!(
            "recorder_dir keeps {most} undelivered recorders, so {} more are removed",
            entries.len() - most
        ));
        for surplus in entries.drain(most..) {
            entry(&surplus).remove();
        }
    }
}
