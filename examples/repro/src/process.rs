//! Starting and stopping the server processes.

use std::{env, net::SocketAddr, process::Stdio, thread, time::Duration};

use lastwords::BoxError;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

/// A variable and not an argument, because lastwords starts its workers with the supervisor's own.
pub const ROLE: &str = "REPRO_ROLE";
pub const LASTWORDS: &str = "lastwords";
pub const ORDINARY_SUPERVISOR: &str = "ordinary-supervisor";
pub const ORDINARY_WORKER: &str = "ordinary-worker";

const PARENT: &str = "REPRO_PARENT";
/// Settings from the user's shell would change the experiment.
const NOT_INHERITED: [&str; 5] = ["LASTWORDS_", "OTEL_", "KUBERNETES_", "LISTEN_", "NOTIFY_SOCKET"];
const START_OR_STOP: Duration = Duration::from_secs(30);

/// A supervisor, and through it its workers.
pub struct Server {
    supervisor: Child,
    pub address: SocketAddr,
}

impl Server {
    pub async fn start(settings: Vec<(&str, String)>) -> Result<Self, BoxError> {
        let mut command = Command::new(env::current_exe()?);
        for (name, _) in env::vars_os() {
            if NOT_INHERITED.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        let mut supervisor = command
            .envs(settings)
            .envs([("NO_PROXY", "127.0.0.1"), (PARENT, &std::process::id().to_string())])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;

        let mut log = BufReader::new(supervisor.stderr.take().ok_or("the server has no pipe")?).lines();
        let mut last = String::new();
        while let Ok(Ok(Some(line))) = timeout(START_OR_STOP, log.next_line()).await {
            if let Some((_, rest)) = line.split_once("listening on ") {
                let end = rest.find(|c: char| !c.is_ascii_digit() && c != '.' && c != ':');
                let address = rest[..end.unwrap_or(rest.len())].trim_end_matches(['.', ':']).parse()?;
                // A pipe that nobody reads would fill up.
                tokio::spawn(
                    async move { tokio::io::copy(&mut log.into_inner(), &mut tokio::io::sink()).await },
                );
                return Ok(Self { supervisor, address });
            }
            last = line;
        }
        Err(format!("the server did not start: {last}").into())
    }

    pub async fn stop(mut self) -> Result<(), BoxError> {
        if let Some(pid) = self.supervisor.id() {
            signal(pid, Signal::TERM)?;
        }
        if timeout(START_OR_STOP, self.supervisor.wait()).await.is_err() {
            self.supervisor.kill().await?;
        }
        Ok(())
    }
}

pub fn signal(pid: u32, signal: Signal) -> Result<(), BoxError> {
    Ok(kill_process(Pid::from_raw(pid.try_into()?).ok_or("0 is not a process id")?, signal)?)
}

/// Leaves no server behind, even if the reproduction itself is killed.
pub fn exit_with_parent() -> Result<(), BoxError> {
    let parent = number(PARENT).and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let parent = parent.ok_or_else(|| format!("{ROLE} is set by the reproduction itself; unset it"))?;
    thread::spawn(move || {
        while test_kill_process(parent).is_ok() {
            thread::sleep(Duration::from_millis(100));
        }
        std::process::exit(1);
    });
    Ok(())
}

/// A setting that the reproduction passed down.
pub fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok()?.parse().ok()
}
