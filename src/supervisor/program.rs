//! The program that workers are started from, and where a deployment puts the next one.

use std::{
    env,
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use crate::sys;

/// The paths that this program was started by, with their links unresolved, because deployments switch links.
#[derive(Debug)]
pub(super) struct Install {
    program: PathBuf,
    folder: Option<PathBuf>,
}

impl Install {
    pub(super) fn find() -> io::Result<Self> {
        let running = env::current_exe()?;
        let named = PathBuf::from(env::args_os().next().unwrap_or_default());
        let real_folder = env::current_dir().ok();
        let is_folder = |path: &Path| path.is_absolute() && path.canonicalize().ok() == real_folder;

        // The kernel keeps only the folder that a link led to. A shell keeps the link, in `PWD`.
        let by_shell = env::var_os("PWD").map(PathBuf::from).filter(|path| is_folder(path));
        let base = by_shell.clone().or(real_folder.clone()).unwrap_or_default();
        let candidates: Vec<_> = match named.components().count() {
            1 => env::split_paths(&env::var_os("PATH").unwrap_or_default())
                .map(|folder| base.join(folder).join(&named))
                .collect(),
            _ => vec![base.join(named)],
        };
        let found = candidates.into_iter().find(|path| path.canonicalize().is_ok_and(|real| real == running));
        let program: PathBuf = found.unwrap_or(running).components().collect();

        // systemd sets no `PWD`, but its `WorkingDirectory` is commonly on the way to the program.
        let folder = by_shell.or_else(|| program.ancestors().find(|path| is_folder(path)).map(PathBuf::from));
        Ok(Self { program, folder })
    }

    pub(super) fn path(&self) -> &Path {
        &self.program
    }

    /// What the links lead to now.
    pub(super) fn open(&self) -> io::Result<Program> {
        // A folder that cannot be opened leaves workers in the supervisor's.
        let folder = self.folder.as_deref().and_then(|folder| Pinned::open(folder).ok());
        Ok(Program { binary: Pinned::open(&self.program)?, folder })
    }
}

/// A program and its folder, which stay the same whatever happens to their paths.
#[derive(Debug)]
pub(super) struct Program {
    binary: Pinned,
    /// `None` for the supervisor's own.
    folder: Option<Pinned>,
}

impl Program {
    pub(super) fn running() -> io::Result<Self> {
        Ok(Self { binary: Pinned::open(&sys::running_image()?)?, folder: None })
    }

    pub(super) fn file(&self) -> &Arc<File> {
        &self.binary.file
    }

    pub(super) fn is_same_file(&self, other: &Self) -> bool {
        let id = |program: &Self| program.file().metadata().map(|file| (file.dev(), file.ino())).ok();
        id(self) == id(other)
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.binary.path);
        if let Some(folder) = &self.folder {
            command.current_dir(&folder.path);
        }
        command
    }
}

/// An open file, and a path that leads to it while it is open.
#[derive(Debug)]
struct Pinned {
    file: Arc<File>,
    path: PathBuf,
}

impl Pinned {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let path =
            if cfg!(target_os = "linux") { sys::process::path_of(&file) } else { path.canonicalize()? };
        Ok(Self { file: file.into(), path })
    }
}
