use std::{
    fs,
    net::TcpListener,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use super::{Signal, eventually, signal};

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

/// A PostgreSQL cluster on loopback, in a temporary folder. It is stopped when this is dropped.
pub struct Postgres {
    server: Child,
    port: u16,
    _folder: TempDir,
}

/// One of the programs of Debian's `postgresql` package, to be run in `folder`.
fn command(name: &str, folder: &Path) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is not installed");
    let programs = versions.map(|version| version.unwrap().path().join("bin").join(name));
    let program: PathBuf = programs.filter(|path| path.exists()).max().expect("PostgreSQL has no server");
    let mut command = Command::new(program);
    command.env_clear().env("PGDATA", folder.join("data")).current_dir(folder).stdin(Stdio::null());
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

impl Postgres {
    /// Returns once it accepts connections.
    pub fn start() -> Self {
        let folder =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir().unwrap();
        if rustix::process::geteuid().is_root() {
            chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let made = command("initdb", folder.path())
            .args(["-U", "test", "-A", "trust", "--no-sync"])
            .output()
            .unwrap();
        assert!(made.status.success(), "initdb: {}", String::from_utf8_lossy(&made.stderr));

        // PostgreSQL cannot let the kernel choose its port, and another process may take the one chosen here.
        for _ in 0..5 {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let mut server = command("postgres", folder.path())
                .args(["-F", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()])
                .stderr(fs::File::create(folder.path().join("log")).unwrap())
                .spawn()
                .unwrap();
            let is_ready = eventually("PostgreSQL to start", || {
                let state = fs::read_to_string(folder.path().join("data/postmaster.pid")).unwrap_or_default();
                if state.lines().any(|line| line.trim() == "ready") {
                    return Some(true);
                }
                server.try_wait().unwrap().map(|_| false)
            });
            if is_ready {
                return Self { server, port, _folder: folder };
            }
        }
        panic!("PostgreSQL did not start: {}", fs::read_to_string(folder.path().join("log")).unwrap());
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, which also ends the backends.
        signal(self.server.id(), Signal::QUIT);
        let _ = self.server.wait();
    }
}
