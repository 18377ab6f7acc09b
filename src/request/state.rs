//! A request's state machine. No I/O, no locks, and the time is an argument. The future, the watchdog and
//! a test's clock all drive it; docs/architecture.md has the table of its transitions.

#[cfg(test)]
mod tests;
mod timer;

pub(crate) use self::timer::{Observed, TICK};
use super::{
    budget::{Budget, Fault},
    reply::{Protocol, Verdict},
};
use crate::{
    note::Cause,
    util::clock::{MILLISECOND, NEVER, Nanos, SECOND},
};

/// A client that leaves a request older than this has probably given up on a hang.
const WORTH_A_NOTE: Nanos = SECOND;
/// A gRPC client's own timer starts before ours, so its reset can come this long before the deadline.
const GRPC_HEAD_START: Nanos = 100 * MILLISECOND;

/// What is being tracked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// A request, until its response head.
    #[default]
    Request,
    /// A request, after its response head.
    Body,
    Job,
    /// A followed future or closure.
    Task,
    /// A task that a request or a job has spawned, which the drain waits for.
    Spawned,
}

impl Kind {
    pub(crate) fn is_task(self) -> bool {
        matches!(self, Self::Task | Self::Spawned)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    Running,
    /// Its time is up, and its task has been woken for a last poll.
    Due,
    /// That poll is under way.
    LastPoll,
    #[default]
    Completed,
    Failed {
        verdict: Verdict,
        answer: Answer,
    },
    /// It has its verdict, and nobody waits for its thread any longer.
    Abandoned(Verdict),
}

/// Who tells the client of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    /// The future, once it has dropped the application's.
    ByFuture,
    /// The watchdog, because the future's thread cannot.
    Owed,
    Sent,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// The time that [`State::due`] gave has come.
    Timer(Observed),
    /// The watchdog has found its thread in a long poll.
    LongPoll,
    /// Its stack is wanted.
    SampleWanted,
    /// The drain has ended.
    Cut,
    /// The future is about to poll, and has been alerted.
    Poll,
    /// A poll was pending.
    Pending,
    /// The poll that [`Action::Probe`] asked for was pending.
    Probed(Probe),
    /// The response head is ready, and a body follows.
    BeginBody,
    /// The body has produced a frame.
    Progress,
    /// It panicked, expired, was refused, or its body gave an error.
    Fail(Cause),
    /// The future is being dropped; `by_drain` if the drain has closed its connection.
    Dropped {
        by_drain: bool,
    },
    /// An inner layer sets the budget; [`NEVER`] exempts the request.
    Grant(Nanos),
    Extend(Nanos),
    StallTimeout(Nanos),
    /// Reading the request's body has begun or ceased to wait for the client.
    Uploading(bool),
}

/// Why a poll is to take a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    Sample,
    /// For a note with this cause, if the poll is pending.
    Note(Cause),
}

/// What the driver of the machine is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    None,
    /// Have the future polled.
    Wake,
    Probe(Probe),
    /// Do not poll: it has its verdict.
    Reply,
    /// Write a note. Every cause but slowness has ended the request.
    Report(Cause),
    /// The client left early. That is no news, so only a sampled span and the observers hear of it.
    ReportQuietly,
    /// It is time for a sample, if the cap allows. `late` is true past half of the budget.
    SampleDue {
        late: bool,
    },
    /// Take the wanted sample from its thread, which is blocked.
    SampleThread,
    /// Send the verdict, because the future's thread cannot.
    Answer,
    /// Close the connection, if no thread has been free to send that answer.
    CloseIfUnanswered,
    /// Stop waiting for the future. `stuck` if it still holds a thread.
    Abandon {
        stuck: bool,
    },
}

/// What a request starts with. Times are [`NEVER`] where a setting is off.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) kind: Kind,
    pub(crate) protocol: Protocol,
    pub(crate) budget: Budget,
    /// Its route has no deadline, as opposed to `service_timeout` being off for all.
    pub(crate) exempt: bool,
    pub(crate) service_timeout: Nanos,
    pub(crate) slow_after: Nanos,
    pub(crate) stall_timeout: Nanos,
}

impl Terms {
    /// For a task, which has no times of its own.
    pub(crate) fn unlimited(kind: Kind, now: Nanos) -> Self {
        Self {
            kind,
            protocol: Protocol::Http,
            budget: Budget::new(now, NEVER, NEVER),
            exempt: true,
            service_timeout: NEVER,
            slow_after: NEVER,
            stall_timeout: NEVER,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct State {
    stage: Stage,
    /// When it became due, began its last poll, or failed.
    since: Nanos,
    due: Nanos,
    kind: Kind,
    protocol: Protocol,
    budget: Budget,
    exempt: bool,
    cut: bool,
    slow_at: Nanos,
    /// `slow_after` has passed, and the note has not been written yet.
    slow_wanted: bool,
    sample_at: Nanos,
    samples_due: u8,
    sample_wanted: bool,
    stall_timeout: Nanos,
    /// Since when the body has produced nothing; [`NEVER`] while it waits for the client to read.
    stalled_since: Nanos,
}

impl State {
    #[inline]
    pub(crate) fn new(terms: Terms) -> Self {
        let Terms { kind, protocol, budget, exempt, service_timeout, slow_after, stall_timeout } = terms;
        let mut state = Self {
            stage: Stage::Running,
            since: 0,
            due: NEVER,
            kind,
            protocol,
            budget,
            exempt,
            cut: false,
            slow_at: budget.started().saturating_add(slow_after),
            slow_wanted: false,
            sample_at: if kind.is_task() { NEVER } else { timer::first_sample(&budget, service_timeout) },
            samples_due: 0,
            sample_wanted: false,
            stall_timeout,
            stalled_since: NEVER,
        };
        state.plan();
        state
    }

    /// The state of a slot that is not in use.
    pub(crate) fn idle() -> Self {
        Self { stage: Stage::Completed, ..Self::new(Terms::unlimited(Kind::Task, 0)) }
    }

    #[inline]
    pub(crate) fn handle(&mut self, event: Event, now: Nanos) -> Action {
        match event {
            Event::Timer(observed) => self.on_timer(observed, now),
            Event::LongPoll => {
                if !matches!(self.stage, Stage::Completed | Stage::Abandoned(_)) {
                    self.due = self.due.min(now);
                }
                Action::None
            }
            Event::Poll if self.verdict().is_some() => Action::Reply,
            Event::Pending if self.verdict().is_some() => Action::Wake,
            _ if !self.is_open() => Action::None,

            Event::SampleWanted => {
                self.sample_wanted = true;
                // Its thread may be blocked, in which case no poll will come.
                self.due = self.due.min(now + TICK);
                Action::Wake
            }
            Event::Cut if self.kind == Kind::Task => Action::None,
            Event::Cut => self.change(|state| state.cut = true),
            Event::Poll => self.on_poll(now),
            Event::Pending => self.on_pending(now),
            Event::Probed(Probe::Sample) => Action::None,
            Event::Probed(Probe::Note(Cause::Slow)) => Action::Report(Cause::Slow),
            // The handler has extended its budget in that very poll.
            Event::Probed(_) if self.stage == Stage::LastPoll && self.deadline() > now => self.resume(),
            Event::Probed(Probe::Note(cause)) => self.fail(cause, now),
            Event::BeginBody => {
                self.kind = Kind::Body;
                self.slow_at = NEVER;
                self.slow_wanted = false;
                self.resume()
            }
            Event::Progress if self.cut => self.fail(Cause::Shutdown, now),
            Event::Progress => {
                self.stalled_since = NEVER;
                self.resume()
            }
            Event::Fail(cause) => self.fail(cause, now),
            Event::Dropped { by_drain } => self.on_dropped(by_drain, now),
            Event::Grant(granted) => self.change(|state| {
                state.budget.grant(granted);
                state.exempt = granted == NEVER;
                if state.samples_due == 0 {
                    state.sample_at = state.sample_at.min(timer::first_sample(&state.budget, NEVER));
                }
            }),
            Event::Extend(more) => {
                self.change(|state| state.budget.grant(state.budget.granted().saturating_add(more)))
            }
            Event::StallTimeout(limit) => self.change(|state| state.stall_timeout = limit),
            Event::Uploading(waiting) => self.change(|state| state.budget.set_waiting(waiting, now)),
        }
    }

    /// The one transition that needs no clock. False if it has failed first.
    #[inline]
    pub(crate) fn complete(&mut self) -> bool {
        let open = self.is_open();
        if open {
            self.stage = Stage::Completed;
            self.due = NEVER;
        }
        open
    }

    /// The future is gone, so nothing is left to wait for.
    #[inline]
    pub(crate) fn release(&mut self) {
        self.complete();
        self.due = NEVER;
    }

    fn on_poll(&mut self, now: Nanos) -> Action {
        let probe = if self.stage != Stage::Running {
            self.stage = Stage::LastPoll;
            self.since = now;
            Probe::Note(self.cause_at_deadline())
        } else if self.slow_wanted {
            Probe::Note(Cause::Slow)
        } else if self.sample_wanted {
            Probe::Sample
        } else {
            return Action::None;
        };
        self.slow_wanted = false;
        self.sample_wanted = false;
        Action::Probe(probe)
    }

    #[inline]
    fn on_pending(&mut self, now: Nanos) -> Action {
        if self.kind == Kind::Body && self.stalled_since == NEVER {
            self.stalled_since = now;
            self.due = self.due.min(self.deadline());
        }
        // Not left to the watchdog: tonic's server keeps `grpc-timeout` too, and would answer CANCELLED.
        if self.stage == Stage::Running && now >= self.deadline() {
            self.stage = Stage::Due;
            self.since = now;
        }
        if self.is_alerted() { Action::Wake } else { Action::None }
    }

    fn on_dropped(&mut self, by_drain: bool, now: Nanos) -> Action {
        let elapsed = self.elapsed(now);
        let allowed = self.budget.allowed();
        let at_own_deadline = self.protocol != Protocol::Http
            && self.budget.is_shortened()
            && elapsed >= allowed - GRPC_HEAD_START.min(allowed / 4);
        let cause = match self.kind {
            Kind::Body if by_drain || self.cut => Cause::Shutdown,
            // A stream's client keeps the deadline after the head, and ends the call at about that time.
            Kind::Body if at_own_deadline && elapsed < allowed.saturating_add(SECOND) => Cause::Timeout,
            Kind::Body | Kind::Task | Kind::Spawned => return Action::None,
            Kind::Request if at_own_deadline => Cause::Timeout,
            Kind::Request | Kind::Job if !self.exempt && elapsed >= WORTH_A_NOTE => Cause::Cancelled,
            Kind::Request | Kind::Job => {
                self.fail(Cause::Cancelled, now);
                return Action::ReportQuietly;
            }
        };
        // So that the watchdog leaves the last poll alone, and no extension is looked for after it.
        self.resume();
        Action::Probe(Probe::Note(cause))
    }

    fn fail(&mut self, cause: Cause, now: Nanos) -> Action {
        let upload = cause == Cause::Timeout && self.budget.fault(now) == Fault::Upload;
        let verdict = Verdict { cause, upload, protocol: self.protocol };
        self.stage = Stage::Failed { verdict, answer: Answer::ByFuture };
        self.since = now;
        self.due = NEVER;
        Action::Report(cause)
    }

    fn resume(&mut self) -> Action {
        self.stage = Stage::Running;
        self.plan();
        Action::None
    }

    /// Applies a change that may move its times.
    fn change(&mut self, change: impl FnOnce(&mut Self)) -> Action {
        change(self);
        if self.stage == Stage::Running {
            self.due = self.due.min(self.next_time());
        }
        Action::None
    }

    #[inline]
    fn plan(&mut self) {
        self.due = self.next_time();
    }

    #[inline]
    fn next_time(&self) -> Nanos {
        self.deadline().min(self.slow_at).min(self.sample_at)
    }

    fn cause_at_deadline(&self) -> Cause {
        match self.kind {
            _ if self.cut => Cause::Shutdown,
            Kind::Body => Cause::Stalled,
            _ => Cause::Timeout,
        }
    }

    /// When it needs [`Event::Timer`] next.
    #[inline]
    pub(crate) fn due(&self) -> Nanos {
        self.due
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Nanos {
        match self.kind {
            _ if self.cut => 0,
            Kind::Body => self.stalled_since.saturating_add(self.stall_timeout),
            _ => self.budget.deadline(),
        }
    }

    /// Whether [`Event::Pending`] needs the time. Otherwise the watchdog's timer is soon enough, and any time up to
    /// now will do, which saves reading the clock.
    #[inline]
    pub(crate) fn times_pending_polls(&self) -> bool {
        self.kind == Kind::Body || self.protocol != Protocol::Http || self.cut
    }

    /// Whether the next poll must ask what to do.
    #[inline]
    pub(crate) fn is_alerted(&self) -> bool {
        match self.stage {
            Stage::Running => self.slow_wanted || self.sample_wanted,
            Stage::Completed => false,
            _ => true,
        }
    }

    /// Whether it has neither completed nor failed.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Due | Stage::LastPoll)
    }

    /// Whether its time is up and it has no verdict yet.
    pub(crate) fn is_overdue(&self) -> bool {
        matches!(self.stage, Stage::Due | Stage::LastPoll)
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        matches!(self.stage, Stage::Abandoned(_))
    }

    pub(crate) fn is_exempt(&self) -> bool {
        self.exempt
    }

    #[inline]
    pub(crate) fn verdict(&self) -> Option<Verdict> {
        match self.stage {
            Stage::Failed { verdict, .. } | Stage::Abandoned(verdict) => Some(verdict),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn stall_timeout(&self) -> Nanos {
        self.stall_timeout
    }

    pub(crate) fn elapsed(&self, now: Nanos) -> Nanos {
        now.saturating_sub(self.budget.started())
    }

    /// Whether an ending for `cause` is the server's own doing, and not something that a client can cause.
    pub(crate) fn is_server_fault(&self, cause: Cause, blocked: bool, now: Nanos) -> bool {
        match cause {
            Cause::Timeout => self.budget.fault(now) == Fault::Server,
            // A body may stand still because it relays an upload.
            Cause::Stalled => blocked,
            other => matches!(other, Cause::Panic | Cause::Shutdown | Cause::Refused),
        }
    }
}
