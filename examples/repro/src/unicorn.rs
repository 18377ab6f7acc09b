//! A supervisor in the manner of unicorn: it owns the listener, restarts its one worker, and kills a
//! worker that has been busy with a request for too long.

use std::{
    env,
    net::TcpListener,
    os::fd::OwnedFd,
    process::{ExitCode, Stdio},
    time::Duration,
};

use lastwords::BoxError;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{ChildStdout, Command},
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use crate::process::{ORDINARY_WORKER, ROLE, number};

pub const KILL_AFTER_MS: &str = "REPRO_KILL_AFTER_MS";
/// What a worker prints before and after each request.
pub const BUSY: &str = "busy";
pub const IDLE: &str = "idle";

/// Keeps a worker that cannot boot from being restarted in a tight loop.
const RESTART_PAUSE: Duration = Duration::from_millis(50);

#[tokio::main(flavor = "current_thread")]
pub async fn supervise() -> Result<ExitCode, BoxError> {
    let mut term = signal(SignalKind::terminate())?;
    let limit = number(KILL_AFTER_MS).map_or(Duration::MAX, Duration::from_millis);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on {}", listener.local_addr()?);
    loop {
        let mut worker = Command::new(env::current_exe()?)
            .env(ROLE, ORDINARY_WORKER)
            .stdin(OwnedFd::from(listener.try_clone()?))
            .stdout(Stdio::piped())
            .spawn()?;
        let reports = worker.stdout.take().ok_or("the worker has no pipe")?;
        let stop = tokio::select! {
            () = gone_or_overdue(reports, limit) => false,
            _ = term.recv() => true,
        };
        worker.kill().await?;
        if stop {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}

async fn gone_or_overdue(reports: ChildStdout, limit: Duration) {
    let mut lines = BufReader::new(reports).lines();
    let mut patience = Duration::MAX;
    while let Ok(Ok(Some(line))) = timeout(patience, lines.next_line()).await {
        patience = if line == BUSY { limit } else { Duration::MAX };
    }
}
