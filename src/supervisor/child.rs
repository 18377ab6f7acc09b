//! A worker process, as its supervisor holds it.

use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, IoSlice},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::{
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
    process::{Pid, Signal, WaitStatus},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, watch},
};

use super::{
    policy::{Id, Offence},
    program::Program,
    protocol::{self, Directives, MOST_DESCRIPTORS, Report, VERSION},
};
use crate::{
    config::ROLE,
    recorder, sys,
    util::{socket::Listeners, systemd},
    worker::{probes::Page, recovery::Source},
};

/// Reading a process can block, as when one of its threads waits for a dead disk.
const INSPECTION_WAIT: Duration = Duration::from_secs(1);

type Stacks = BTreeMap<u32, Vec<usize>>;

/// A report, or `None` when the worker has closed its socket.
pub(super) type Message = (Id, Option<Box<Report>>);

#[derive(Debug)]
pub(super) struct Child {
    pub(super) pid: Pid,
    pub(super) index: usize,
    pub(super) born: Instant,
    pub(super) recorder: Option<Source>,
    pub(super) program: Arc<File>,
    pub(super) directives: watch::Sender<Directives>,
    /// For [`Directives::page`].
    pub(super) pages: mpsc::Sender<(String, String)>,
    pub(super) report: Report,
    pub(super) killed_for: Option<Offence>,
    pub(super) dumps_core: bool,
    /// The stacks of its threads, if it was frozen.
    pub(super) stacks: Stacks,
    /// While those are being read, with the time at which it is killed all the same.
    inspection: Option<(JoinHandle<Stacks>, Instant)>,
    /// Once it has been reaped.
    pub(super) exit: Option<(WaitStatus, std::time::SystemTime)>,
    /// Once everything it said has been read.
    pub(super) silent: bool,
    socket: UnixStream,
}

impl Child {
    pub(super) fn start(
        id: Id,
        program: &Program,
        listeners: &Listeners,
        recorder: Option<Source>,
        directives: Directives,
        messages: mpsc::Sender<Message>,
    ) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut descriptors = vec![listeners.main.as_fd()];
        descriptors.extend(recorder.as_ref().map(|recorder| recorder.file().as_fd()));
        descriptors.extend(listeners.named.values().map(AsFd::as_fd));
        send(&socket, &descriptors)?;
        socket.set_nonblocking(true)?;
        let talk = tokio::net::UnixStream::from_std(socket.try_clone()?)?;

        let mut arguments = env::args_os();
        let mut command = program.command();
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        command.env(ROLE, format!("{VERSION}:{}:{}", std::process::id(), rustix::fs::fstat(&theirs)?.st_ino));
        for variable in systemd::VARIABLES {
            command.env_remove(variable);
        }
        #[allow(clippy::zombie_processes, reason = "the supervisor reaps on SIGCHLD")]
        let pid = Pid::from_child(&command.stdin(OwnedFd::from(theirs)).spawn()?);

        let (index, directives) = (directives.index, watch::Sender::new(directives));
        let (reports, commands) = talk.into_split();
        let (pages, unsent_pages) = mpsc::channel(Page::ALL.len());
        tokio::spawn(send_directives(commands, directives.subscribe(), unsent_pages));
        tokio::spawn(read_reports(id, reports, messages));
        let (born, report) = (Instant::now(), Report::default());
        Ok(Self {
            pid,
            index,
            born,
            recorder,
            program: program.file().clone(),
            dumps_core: false,
            stacks: Stacks::new(),
            inspection: None,
            directives,
            pages,
            report,
            killed_for: None,
            exit: None,
            silent: false,
            socket,
        })
    }

    pub(super) fn id(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    pub(super) fn name(&self) -> String {
        format!("worker {} (pid {})", self.index, self.id())
    }

    /// Why it needs a successor. One that has no reason of its own is being reloaded.
    pub(super) fn reason(&self) -> &str {
        match self.killed_for {
            Some(offence) => offence.describe(),
            None if self.dumps_core || self.exit.is_some() && self.report.reason.is_none() => "it died",
            None => self.report.reason.as_deref().unwrap_or("SIGHUP"),
        }
    }

    pub(super) fn direct(&self, change: impl FnOnce(&mut Directives)) {
        self.directives.send_modify(change);
    }

    /// A frozen worker is only stopped, until [`finish_kill`](Self::finish_kill) has its stacks.
    pub(super) fn kill(&mut self, offence: Offence) {
        if self.exit.is_some() {
            return;
        }
        self.killed_for = Some(offence);
        match self.recorder.as_ref().filter(|_| offence == Offence::Frozen) {
            Some(source) => {
                self.signal(Signal::STOP);
                let (id, images) = (self.id(), recorder::recovery::images(source.file()));
                match thread::Builder::new().spawn(move || sys::snapshot::stacks_of(id, &images)) {
                    Ok(reading) => self.inspection = Some((reading, Instant::now() + INSPECTION_WAIT)),
                    Err(_) => self.signal(Signal::KILL),
                }
            }
            None => self.signal(Signal::KILL),
        }
    }

    /// False while its stacks are still being read.
    pub(super) fn finish_kill(&mut self, now: Instant) -> bool {
        if let Some((reading, _)) =
            self.inspection.take_if(|(reading, deadline)| reading.is_finished() || now >= *deadline)
        {
            if reading.is_finished() {
                self.stacks = reading.join().unwrap_or_default();
            }
            self.signal(Signal::KILL);
        }
        self.inspection.is_none()
    }

    fn signal(&self, signal: Signal) {
        // Once it is reaped, the id may be another process's.
        if self.exit.is_none() {
            if signal == Signal::KILL {
                sys::children::kill(self.id());
            }
            let _ = rustix::process::kill_process(self.pid, signal);
        }
    }

    pub(super) fn reaped(&mut self, status: WaitStatus) {
        self.exit = Some((status, std::time::SystemTime::now()));
        // A child of its own may hold the other end open. What it has sent can still be read.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// How a process ended: `SIGKILL`, or `exit status 3`.
pub(super) fn describe(status: WaitStatus) -> String {
    match (status.terminating_signal(), status.exit_status()) {
        (Some(signal), _) => sys::process::signal_name(signal),
        (_, status) => format!("exit status {}", status.unwrap_or_default()),
    }
}

/// Sent and not inherited, so that a process which the worker starts before `run` gets none of them.
fn send(socket: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

async fn send_directives(
    mut socket: tokio::net::unix::OwnedWriteHalf,
    mut directives: watch::Receiver<Directives>,
    mut pages: mpsc::Receiver<(String, String)>,
) {
    let mut page = None;
    loop {
        let line = protocol::line(&Directives { page, ..directives.borrow_and_update().clone() });
        if socket.write_all(&line).await.is_err() {
            return;
        }
        page = tokio::select! {
            Ok(()) = directives.changed() => None,
            Some(page) = pages.recv() => Some(page),
            else => return,
        };
    }
}

async fn read_reports(id: Id, socket: tokio::net::unix::OwnedReadHalf, messages: mpsc::Sender<Message>) {
    let mut lines = BufReader::new(socket).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        // The last line of a worker that was killed may be half a one.
        if let Ok(report) = serde_json::from_str(&line) {
            let _ = messages.send((id, Some(report))).await;
        }
    }
    let _ = messages.send((id, None)).await;
}
