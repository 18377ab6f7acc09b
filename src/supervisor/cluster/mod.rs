//! The shell around the [`Policy`]: it turns what happens into events, and actions into processes.

mod reload;
mod reports;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::process::{self, WaitOptions};
use tokio::sync::{mpsc, watch};

use super::{
    Setup,
    child::{Child, Message},
    policy::{Action, Event, Id, Image, Policy},
    program::{Install, Program},
    protocol::{self, Directives},
    recovery::{self, Recorders},
    status::StatusSource,
};
use crate::{
    Error, Reason, Settings, Signal,
    config::Control,
    recorder,
    request::sink::Sink,
    sys,
    util::{
        log,
        socket::Listeners,
        systemd::{self, NotifyState},
    },
    worker::probes::status::NoteStatus,
};

/// How often a frozen worker's stacks are looked for while they are being read.
const INSPECTION_POLL: Duration = Duration::from_millis(5);

/// Why and by when the server stops.
#[derive(Clone, Debug)]
pub(super) struct Ending {
    pub(super) reason: Reason,
    pub(super) end_by: Instant,
    pub(super) hurried: bool,
    /// When the workers' own flush time ran out; `None` if one of them never got to it.
    pub(super) flush_by: Option<Instant>,
    pub(super) boot_error: Option<String>,
    drain_at: Instant,
    workers_by: Instant,
}

pub(super) struct Cluster {
    status: StatusSource,
    settings: Settings,
    policy: Policy,
    children: BTreeMap<Id, Child>,
    /// `None` once the server drains, so that new connections are refused and not left waiting.
    listeners: Option<Listeners>,
    programs: BTreeMap<Image, Program>,
    reloads: Image,
    /// Whether the latest reload has neither failed nor reached every worker.
    is_reloading: bool,
    install: Install,
    control: watch::Sender<Control>,
    messages: mpsc::Sender<Message>,
    sink: Option<Arc<dyn Sink>>,
    recorders: Recorders,
    /// When the workers were last checked for a core dump.
    dumps_checked: Instant,
    /// The part of `stop_timeout` that is the supervisor's own.
    reserve: Duration,
    ending: Option<Ending>,
    interrupted: bool,
    last_failure: Option<String>,
    /// How many workers have failed to boot since one last did, and why the latest failed.
    failed_boots: Option<(u64, String)>,
    notes: VecDeque<NoteStatus>,
    /// When a worker last served, and whether it was ready.
    served: Option<(Instant, bool)>,
}

impl Cluster {
    pub(super) fn new(
        setup: Setup,
        messages: mpsc::Sender<Message>,
        recorders: Recorders,
        status: StatusSource,
    ) -> Result<Self, Error> {
        let Setup { settings, listeners, control, hooks, sink, .. } = setup;
        let for_hooks = if hooks.is_empty() { Duration::ZERO } else { settings.hook_timeout };
        Ok(Self {
            status,
            policy: Policy::new(settings.clone(), fastrand::u64(..)),
            children: BTreeMap::new(),
            listeners: Some(listeners),
            programs: [(
                0,
                Program::running().map_err(Error::io("open this program, to start workers from"))?,
            )]
            .into(),
            reloads: 0,
            is_reloading: false,
            install: Install::find().map_err(Error::io("find this program's file"))?,
            reserve: (for_hooks + Duration::from_secs(1)).min(settings.stop_timeout / 4),
            settings,
            control,
            messages,
            sink,
            recorders,
            dumps_checked: Instant::now(),
            ending: None,
            interrupted: false,
            last_failure: None,
            failed_boots: None,
            notes: VecDeque::new(),
            served: None,
        })
    }

    /// `Some` once the server has stopped and the last worker is gone.
    pub(super) fn ending(&mut self) -> Option<Ending> {
        let ending = self.ending.take_if(|_| self.policy.is_done() && self.children.is_empty())?;
        Some(Ending { boot_error: self.last_failure.take(), ..ending })
    }

    /// Does what is due, and returns when to do so again at the latest.
    pub(super) fn step(&mut self) -> Instant {
        if self.control.borrow().stop && self.ending.is_none() {
            self.stop(Reason::Application);
        }
        let gone: Vec<_> =
            self.children.extract_if(.., |_, child| child.exit.is_some() && child.silent).collect();
        for (id, _) in &gone {
            self.policy.on(Event::Exited(*id), Instant::now());
        }
        self.check_for_dumps();
        let mut next = loop {
            let (actions, next) = self.policy.step(Instant::now());
            if actions.is_empty() {
                break next;
            }
            for action in actions {
                self.act(action);
            }
        };
        for (_, child) in gone {
            self.on_exit(child);
        }
        for child in self.children.values_mut() {
            if !child.finish_kill(Instant::now()) {
                next = next.min(Instant::now() + INSPECTION_POLL);
            }
        }

        let drain_at = self.ending.as_ref().map(|ending| ending.drain_at);
        self.listeners.take_if(|_| drain_at.is_some_and(|at| at <= Instant::now()));
        next = drain_at.filter(|_| self.listeners.is_some()).map_or(next, |at| at.min(next));
        self.programs.retain(|image, _| self.policy.needs(*image));
        self.publish();
        next
    }

    /// A worker that dumps core is silent, and a kill would cut its dump short.
    fn check_for_dumps(&mut self) {
        let now = Instant::now();
        if now < self.dumps_checked + self.policy.tick() / 2 {
            return;
        }
        self.dumps_checked = now;
        for (id, child) in
            self.children.iter_mut().filter(|(_, child)| child.exit.is_none() && !child.dumps_core)
        {
            if sys::process::is_dumping_core(child.id()) {
                log::error(format!("{} has crashed, and dumps core", child.name()));
                child.dumps_core = true;
                self.policy.on(Event::Dumping(*id), now);
            }
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Start { id, index, image } => self.start(id, index, image),
            Action::Relieve(id, reason) => {
                if let Some(child) = self.children.get(&id) {
                    child.direct(|directives| directives.relieved = Some(reason.to_string()));
                }
            }
            Action::Kill(id, offence) => {
                if let Some(child) = self.children.get_mut(&id) {
                    child.kill(offence);
                }
            }
            Action::Hold(id, time) => {
                if let Some(child) = self.children.get(&id) {
                    log::warn(format!(
                        "{} reached term_on_timeout, and replacing its predecessors did not help, so it serves on \
                         for {} s unless a thread blocks; look for the cause outside the worker",
                        child.name(),
                        time.as_secs()
                    ));
                }
            }
            Action::AbandonReload => self.fail_reload(format!(
                "{} does not boot, so the workers stay on the program before it",
                self.install.path().display()
            )),
            Action::GiveUp => self.stop(Reason::BootFailed),
        }
    }

    fn start(&mut self, id: Id, index: usize, image: Image) {
        let settings = self.control.borrow().settings.clone();
        let directives = Directives {
            index,
            layout: recorder::LAYOUT,
            recovers_spans: self.sink.is_some(),
            listeners: self.listeners.iter().flat_map(|listeners| listeners.named.keys().cloned()).collect(),
            has_pages: true,
            stacks_poll: self.status.polls.borrow().stacks,
            settings,
            ..Directives::default()
        };
        let started =
            match (self.programs.get(&image), self.listeners.as_ref().filter(|_| self.ending.is_none())) {
                (Some(program), Some(listeners)) => Child::start(
                    id,
                    program,
                    listeners,
                    self.recorders.create(),
                    directives,
                    self.messages.clone(),
                ),
                _ => return self.policy.on(Event::Exited(id), Instant::now()),
            };
        match started {
            Ok(child) => {
                let before = self.children.values().rev().find(|other| other.index == index);
                let why = before.map(|it| format!(", to replace pid {}: {}", it.id(), it.reason()));
                log::info(format!("{} started{}", child.name(), why.unwrap_or_default()));
                self.children.insert(id, child);
            }
            Err(error) => {
                log::error(format!("worker {index} cannot be started: {error}"));
                self.last_failure = Some(error.to_string());
                self.count_failed_boot(error.to_string());
                self.policy.on(Event::Exited(id), Instant::now());
            }
        }
    }

    fn on_exit(&mut self, child: Child) {
        if let Some(ending) = self.ending.as_mut().filter(|_| !child.report.flushing) {
            ending.flush_by = None;
        }
        let has_boot_error = child.report.boot_error.is_some();
        let failed_to_boot = recovery::failed_to_boot(&child);
        self.status.latest.send_modify(|latest| drop(latest.stacks.remove(&child.id())));
        let why = recovery::report_exit(child, self.sink.as_deref(), self.recorders.recovery());
        if failed_to_boot {
            self.count_failed_boot(why.clone());
        }
        if has_boot_error || self.last_failure.is_none() {
            self.last_failure = Some(why);
        }
    }

    fn count_failed_boot(&mut self, why: String) {
        let before = self.failed_boots.as_ref().map_or(0, |(count, _)| *count);
        self.failed_boots = Some((before + 1, why));
    }

    pub(super) fn on_signal(&mut self, signal: Signal) {
        log::info(format!("supervisor got {}", signal.as_str()));
        let event = match signal {
            Signal::Term | Signal::Quit | Signal::Int => {
                self.stop(Reason::Signal(signal));
                if signal == Signal::Int && std::mem::replace(&mut self.interrupted, true) {
                    if let Some(ending) = &mut self.ending {
                        ending.hurried = true;
                    }
                    for child in self.children.values() {
                        child.direct(|directives| directives.hurried = true);
                    }
                }
                return;
            }
            Signal::Hup => return self.begin_reload(),
            Signal::Ttin => Event::AddWorker,
            Signal::Ttou => Event::RemoveWorker,
        };
        self.policy.on(event, Instant::now());
    }

    fn stop(&mut self, reason: Reason) {
        let now = Instant::now();
        let drain_at = now + reason.delay(&self.settings);
        let end_by = now + self.settings.stop_timeout;
        let ending = self.ending.get_or_insert_with(|| {
            systemd::notify(&[NotifyState::Stopping]);
            let (workers_by, flush_by) =
                (end_by - self.reserve, Some(now).filter(|_| !self.children.is_empty()));
            Ending { reason, end_by, hurried: false, flush_by, boot_error: None, drain_at, workers_by }
        });
        ending.drain_at = ending.drain_at.min(drain_at);
        let millis = |until: Instant| until.saturating_duration_since(now).as_millis() as u64;
        let stop = protocol::Stop {
            reason: ending.reason.to_string(),
            delay: millis(ending.drain_at),
            within: millis(ending.workers_by),
        };
        for child in self.children.values() {
            child.direct(|directives| directives.stop = Some(stop.clone()));
        }
        self.policy.on(Event::Stop(ending.workers_by + self.reserve / 10), now);
    }

    /// Collects the workers that have ended; as PID 1, every orphan too.
    pub(super) fn reap(&mut self) {
        for child in self.children.values_mut().filter(|child| child.exit.is_none()) {
            if let Ok(Some((_, status))) = process::waitpid(Some(child.pid), WaitOptions::NOHANG) {
                child.reaped(status);
            }
        }
        while process::getpid().is_init()
            && let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG)
        {
            if let Some(child) = self.children.values_mut().find(|child| child.pid == pid) {
                child.reaped(status);
            }
        }
    }
}
