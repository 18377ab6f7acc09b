//! A worker's end of the socket to its supervisor.

use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, BufRead, BufReader, IoSliceMut, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use rustix::{
    io::FdFlags,
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags},
    process::{self, Pid},
};
use tokio::sync::watch;

use super::protocol::{self, Directives, MOST_DESCRIPTORS, Report, VERSION};
use crate::{
    Error, Phase, Reason, Worker,
    config::ROLE,
    lifecycle::Event,
    recorder, sys,
    util::{
        log,
        socket::{Bound, Listeners},
        sync,
        sync::Mutex,
    },
    worker::probes::{Page, stacks::Stacks, status::NoteStatus},
};

#[derive(Debug)]
pub(crate) struct Link {
    socket: BufReader<UnixStream>,
    first: Directives,
    records: bool,
}

impl Link {
    /// The link and the listeners, if this process was started as a worker.
    pub(crate) fn inherited() -> Result<Option<(Self, Listeners)>, Error> {
        let Some(version) = role() else { return Ok(None) };
        if version != VERSION.to_string() {
            return Err(Error::Setup(format!(
                "the supervisor speaks control version {version} and this program {VERSION}; restart the supervisor to deploy it"
            )));
        }
        Self::open().map(Some).map_err(Error::io("hear from the supervisor"))
    }

    fn open() -> io::Result<(Self, Listeners)> {
        // The copy is closed on exec, and with stdin gone the application's children have no role.
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        let program = env::args_os().next().unwrap_or_default();
        sys::process::set_name(Path::new(&program).file_name().unwrap_or_default());

        let mut descriptors = receive(&socket)?.into_iter();
        let main = Bound::from_fd(descriptors.next().ok_or(io::ErrorKind::UnexpectedEof)?)?;
        let mut socket = BufReader::new(socket);
        let first = read(&mut socket).ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut named = BTreeMap::new();
        for name in first.listeners.iter().rev() {
            let socket = descriptors.next_back().ok_or(io::ErrorKind::UnexpectedEof)?;
            named.insert(name.clone(), Bound::from_fd(socket)?);
        }
        let memory = descriptors.next().filter(|_| {
            let (theirs, ours) = (first.layout, recorder::LAYOUT);
            if theirs != ours {
                log::warn(format!(
                    "the supervisor reads recorder layout {theirs} and this worker writes {ours}, so if it is \
                     killed it leaves no notes; restart the supervisor to mend that"
                ));
            }
            theirs == ours
        });
        let installed = memory.map(|memory| recorder::install(memory.into(), first.index));
        if let Some(Err(error)) = &installed {
            log::warn(format!("this worker has no recorder, so if it is killed it leaves no notes: {error}"));
        }
        let records = matches!(installed, Some(Ok(())));
        Ok((Self { socket, first, records }, Listeners { main, named }))
    }

    pub(crate) fn index(&self) -> usize {
        self.first.index
    }

    /// Follows directives and reports from now on, on threads of its own.
    pub(crate) fn start(mut self, worker: &Worker) -> Result<Arc<Reporting>, Error> {
        let socket = self.socket.get_ref().try_clone().map_err(Error::io("report to the supervisor"))?;
        let sent = Mutex::new(Sent {
            socket,
            noted: 0,
            poll: 0,
            in_flight: 0,
            status_wanted: 0,
            stacks: worker.own_stacks(),
        });
        let reporting =
            Arc::new(Reporting { worker: worker.clone(), poll: AtomicU64::new(self.first.poll), sent });
        worker.mailbox().set_supervisor_recovers(self.records && self.first.recovers_spans);
        worker.mailbox().set_supervisor_has_pages(self.first.has_pages);
        apply(
            worker,
            &self.first,
            &Directives { stacks_poll: self.first.stacks_poll, ..Directives::default() },
        );

        let (directed, polled) = (worker.clone(), reporting.clone());
        sync::spawn("control", move || {
            let mut last = self.first;
            while let Some(directives) = read(&mut self.socket) {
                apply(&directed, &directives, &last);
                polled.poll.store(directives.poll, Ordering::Relaxed);
                directed.lifecycle().notify();
                last = directives;
            }
            directed.mailbox().set_supervisor_recovers(false);
            directed.stop(Reason::SupervisorGone);
        });
        let sending = reporting.clone();
        sync::spawn("reports", move || {
            loop {
                let revision = sending.send();
                sending.worker.lifecycle().wait_for_change(revision, None);
            }
        });
        Ok(reporting)
    }
}

/// The supervisor's control version, if stdin is the socket that it made for this process.
fn role() -> Option<String> {
    let role = env::var(ROLE).ok()?;
    let [version, supervisor, inode] = *role.split(':').collect::<Vec<_>>().first_chunk()?;
    let supervisor = Pid::from_raw(supervisor.parse().ok()?)?;
    let ours = rustix::fs::fstat(io::stdin()).ok()?.st_ino.to_string() == inode;
    // A child that the worker starts before `run` has its stdin too, but not its parent. An orphan
    // must not take itself for the first process, and start a server of its own.
    let child = process::getppid() == Some(supervisor) || process::test_kill_process(supervisor).is_err();
    (ours && child).then(|| version.to_owned())
}

fn receive(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            descriptors.extend(received);
        }
    }
    descriptors.iter().try_for_each(|descriptor| rustix::io::fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
    Ok(descriptors)
}

/// `None` once the supervisor is gone.
fn read(socket: &mut BufReader<UnixStream>) -> Option<Directives> {
    socket.lines().map_while(Result::ok).find_map(|line| serde_json::from_str(&line).ok())
}

fn apply(worker: &Worker, directives: &Directives, last: &Directives) {
    worker.mailbox().receive_settings(&directives.settings);
    if directives.status.0 != last.status.0 {
        worker.mailbox().receive_page(Page::Status.name(), &directives.status.1);
    }
    if let Some((page, json)) = &directives.page {
        worker.mailbox().receive_page(page, json);
    }
    if directives.stacks_poll != last.stacks_poll {
        worker.take_stacks();
    }
    let lifecycle = worker.lifecycle();
    if directives.hurried {
        lifecycle.handle(Event::Hurry);
    }
    if let Some(stop) = &directives.stop {
        let (delay, within) = (Duration::from_millis(stop.delay), Duration::from_millis(stop.within));
        lifecycle.handle(Event::Stop { reason: protocol::reason(&stop.reason), delay, within });
    }
    if let Some(reason) = &directives.relieved {
        lifecycle.handle(Event::Relieve(protocol::reason(reason)));
    }
}

#[derive(Debug)]
pub(crate) struct Reporting {
    worker: Worker,
    /// The latest [`Directives::poll`]. Relaxed: the lifecycle's lock is taken after it is set.
    poll: AtomicU64,
    sent: Mutex<Sent>,
}

#[derive(Debug)]
struct Sent {
    socket: UnixStream,
    noted: u64,
    poll: u64,
    in_flight: usize,
    status_wanted: u64,
    stacks: watch::Receiver<Stacks>,
}

impl Reporting {
    /// Sends the worker's state, and returns its revision.
    pub(crate) fn send(&self) -> u64 {
        let mut sent = self.sent.lock();
        let (group, lifecycle) = (self.worker.group(), self.worker.lifecycle());
        let revision = lifecycle.revision();
        let poll = self.poll.load(Ordering::Relaxed);
        if poll != sent.poll {
            sent.poll = poll;
            sent.in_flight = self.worker.in_flight();
        }
        let (notes, noted) = group.notes_since(sent.noted);
        sent.noted = noted;
        let (phase, state, mailbox) = (lifecycle.phase(), lifecycle.state(), self.worker.mailbox());
        let mut outgoing = mailbox.take_outgoing();
        sent.status_wanted += u64::from(outgoing.pages.remove(Page::Status.name()));
        let has_stacks = sent.stacks.has_changed().unwrap_or(false);
        let stacks = has_stacks.then(|| sent.stacks.borrow_and_update().clone());
        let history = mailbox.supervisor_has_pages().then(|| std::mem::take(&mut *group.history()));
        let report = Report {
            booted: state.has_booted(),
            boot_error: state.boot_error().map(str::to_owned),
            phase: phase.as_str().to_owned(),
            reason: state.reason().map(|reason| reason.to_string()),
            draining: phase >= Phase::Draining,
            flushing: state.flush_started().is_some(),
            unready: !self.worker.is_healthy(),
            urgent: state.needs_successor_soon(),
            beats: group.heartbeats(),
            wants_stop: outgoing.stop,
            status_wanted: sent.status_wanted,
            poll,
            in_flight: sent.in_flight,
            timeouts: self.worker.timeouts(),
            changes: outgoing.changes,
            notes: notes.iter().map(|note| NoteStatus::of(note)).collect(),
            history: history.unwrap_or_default(),
            stacks,
            pages_wanted: outgoing.pages.into_iter().map(str::to_owned).collect(),
        };
        // A failure means that the supervisor is gone, which the other thread acts on.
        let _ = sent.socket.write_all(&protocol::line(&report));
        revision
    }
}
