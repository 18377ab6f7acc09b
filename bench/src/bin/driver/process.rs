//! Starting, watching and ending the processes under test.

use std::{
    env,
    ffi::OsStr,
    io::{self, BufRead, BufReader},
    net::SocketAddr,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lastwords_bench::stack;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::procfs;

/// How long anything is waited for.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A command that the caller's settings, collectors and proxies do not reach.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).stdin(Stdio::null());
    command
}

/// Another program of this package.
pub fn sibling(name: &str) -> PathBuf {
    env::current_exe().expect("a program has a path").with_file_name(name)
}

pub fn server(stack: &str) -> Command {
    let mut command = command(sibling("server"));
    command.env(stack::STACK, stack);
    command
}

pub fn installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Asks every half millisecond until the answer is yes.
pub fn until(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !done()? {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(500));
    }
    Ok(())
}

/// Waits until the process has ended and its parent has noticed.
pub fn gone(pid: Pid) -> Result<()> {
    until("the old worker is gone", || Ok(kill(pid, None).is_err()))
}

/// A process that ends, with its children, when this is dropped.
pub struct Process {
    child: Child,
    log: mpsc::Receiver<String>,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let spawned = command.stderr(Stdio::piped()).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let lines = BufReader::new(child.stderr.take().expect("stderr is piped")).lines();
        let (sender, log) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Self { child, log })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// This process, and then its children.
    pub fn family(&self) -> Result<Vec<Pid>> {
        Ok([vec![self.pid()], procfs::children(self.pid())?].concat())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// Reads the log as far as the next line that has `text`.
    pub fn logged(&self, text: &str) -> Result<String> {
        let (deadline, mut last) = (Instant::now() + PATIENCE, String::new());
        while !last.contains(text) {
            let line = self.log.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            last = line.with_context(|| format!("no log line has {text:?}; the last was {last:?}"))?;
        }
        Ok(last)
    }

    /// What it has logged and nobody has read.
    pub fn log(&self) -> String {
        self.log.try_iter().collect::<Vec<_>>().join("\n")
    }

    /// The loopback address in the next log line that has `text`.
    pub fn logged_address(&self, text: &str) -> Result<SocketAddr> {
        let line = self.logged(text)?;
        let (_, rest) = line.split_once("127.0.0.1:").with_context(|| format!("no address in {line:?}"))?;
        let port = rest.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default();
        Ok(([127, 0, 0, 1], port.parse()?).into())
    }

    /// Waits for the end, and gives what was printed if stdout is piped.
    pub fn wait(&mut self) -> Result<String> {
        until("a process has ended", || Ok(self.child.try_wait()?.is_some()))?;
        Ok(self.child.stdout.take().map(io::read_to_string).transpose()?.unwrap_or_default())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.family().into_iter().flatten().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
            _ = self.child.kill();
            _ = self.child.wait();
        }
    }
}

/// A process that has answered a request.
pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
}

impl Server {
    pub fn start(command: &mut Command) -> Result<Self> {
        let process = Process::start(command)?;
        if command.get_envs().any(|(name, _)| name == stack::TLS) {
            // Our client speaks no TLS, so this server's own word is taken.
            let address = process.logged_address("listening ")?;
            process.logged("is ready")?;
            return Ok(Self { process, address });
        }
        Self::of(process)
    }

    pub fn of(process: Process) -> Result<Self> {
        // gunicorn writes the word with a capital.
        let address = process.logged_address("istening ")?;
        crate::client::get(address, "/hello")?;
        Ok(Self { process, address })
    }

    /// The one worker of a supervisor.
    pub fn worker(&self) -> Result<Pid> {
        let children = procfs::children(self.process.pid())?;
        ensure!(children.len() == 1, "expected one worker, and found {children:?}");
        Ok(children[0])
    }
}
