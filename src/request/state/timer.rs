//! The transitions that time causes.

use super::{Action, Answer, Kind, Stage, State};
use crate::{
    note::Cause,
    request::budget::Budget,
    util::clock::{MILLISECOND, NEVER, Nanos, SECOND},
};

/// How often the watchdog looks at the threads while there is traffic. A poll that outlasts a tick blocks.
pub(crate) const TICK: Nanos = 5 * MILLISECOND;
/// How often a request that is overdue is looked at while a thread has it.
const AGAIN: Nanos = 2 * MILLISECOND;
/// How long an answer that needs a free thread may wait for one, if handlers hold them all and if they do not.
const UNANSWERED: Nanos = SECOND / 2;
const UNANSWERED_WHILE_BUSY: Nanos = 5 * SECOND;
/// How long a busy machine or a CPU quota may keep a thread from running. Such a thread looks blocked.
const BUSY_MACHINE: Nanos = 250 * MILLISECOND;
/// How long a request that has failed may take to drop its handler before it is answered for.
const SLOW_DESTRUCTOR: Nanos = 50 * MILLISECOND;

const MOST_SAMPLES: u8 = 20;
/// Samples are due on a grid of about 4 ms, so that one round of the watchdog serves many.
const SAMPLE_GRID: Nanos = 1 << 22;

/// What the watchdog sees of the threads. A test's clock sees nothing, which is the default.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Observed {
    /// For how long a thread has been polling this request, if one is.
    pub(crate) polling_for: Option<Nanos>,
    /// That thread is in the panic hook.
    pub(crate) panicking: bool,
    /// For how long no thread has entered or left a request.
    pub(crate) still_for: Nanos,
    /// Some poll holds one of the runtime's threads.
    pub(crate) any_held: bool,
    /// Polls hold all of them.
    pub(crate) all_held: bool,
    /// When the latest pause of the process ended. Nothing is stuck for time that it could not use.
    pub(crate) awake_since: Nanos,
    pub(crate) stuck_timeout: Option<Nanos>,
}

impl Observed {
    pub(crate) fn is_blocked(&self) -> bool {
        self.polling_for.is_some_and(|time| time >= TICK)
    }

    /// Whether a task that was woken `waited` ago is no longer waited for, which costs the note its last stack.
    fn is_starved(&self, waited: Nanos) -> bool {
        let while_still = if self.all_held { 2 * TICK } else { BUSY_MACHINE };
        // While others run, the task may be trapped in a blocked thread's own queue (tokio#4941). With no
        // thread blocked it may be on another runtime, or nobody polls its future.
        let at_most = if self.any_held { SECOND } else { 5 * SECOND };
        waited.min(self.still_for) >= while_still || waited >= at_most
    }
}

/// At a tenth of the budget, or a second if that comes first. An exempt request may hold what the others
/// wait for, so it goes by their budget.
#[inline]
pub(super) fn first_sample(budget: &Budget, service_timeout: Nanos) -> Nanos {
    let allowed = if budget.allowed() == NEVER { service_timeout } else { budget.allowed() };
    (budget.started() + (allowed / 10).min(SECOND)).next_multiple_of(SAMPLE_GRID)
}

impl State {
    /// `now` is from the start of the watchdog's round, so it may be earlier than times that the future has given.
    pub(super) fn on_timer(&mut self, observed: Observed, now: Nanos) -> Action {
        match self.stage {
            Stage::Running => self.while_running(observed, now),
            Stage::Due | Stage::LastPoll => self.while_overdue(observed, now),
            Stage::Failed { answer: Answer::ByFuture, .. }
                if observed.polling_for < Some(SLOW_DESTRUCTOR) =>
            {
                self.due = if observed.polling_for.is_some() { now + AGAIN } else { NEVER };
                Action::None
            }
            Stage::Failed { verdict, answer: Answer::ByFuture | Answer::Owed } => {
                self.stage = Stage::Failed { verdict, answer: Answer::Sent };
                self.due = now + UNANSWERED.min(observed.stuck_timeout.unwrap_or(NEVER));
                Action::Answer
            }
            Stage::Failed { verdict, answer: Answer::Sent } => {
                // Whatever the client did, the handler first gets all that the server grants.
                let owed_until =
                    if self.kind == Kind::Body { 0 } else { self.budget.full_deadline(self.since) };
                let from = owed_until.max(self.since).max(observed.awake_since);
                self.due = from.saturating_add(observed.stuck_timeout.unwrap_or(NEVER));
                if now < self.due && !observed.all_held && now < self.since + UNANSWERED_WHILE_BUSY {
                    self.due = self.due.min(now + UNANSWERED / 4);
                    return Action::None;
                }
                if now < self.due {
                    return Action::CloseIfUnanswered;
                }
                self.stage = Stage::Abandoned(verdict);
                self.due = NEVER;
                Action::Abandon { stuck: observed.polling_for.is_some() }
            }
            Stage::Completed | Stage::Abandoned(_) => {
                self.due = NEVER;
                Action::None
            }
        }
    }

    fn while_running(&mut self, observed: Observed, now: Nanos) -> Action {
        let mut deadline = self.deadline();
        if self.kind == Kind::Body
            && let Some(polling_for) = observed.polling_for
        {
            // One poll of a body may take as long as its handler could.
            let limit = self.stall_timeout.min(self.budget.granted());
            deadline = deadline.min(now.saturating_sub(polling_for).saturating_add(limit));
        }
        if now >= deadline {
            self.stage = Stage::Due;
            self.since = now;
            return self.while_overdue(observed, now);
        }

        if now >= self.slow_at {
            // A route is exempt because it is slow by design.
            self.slow_wanted = !self.exempt;
            self.slow_at = NEVER;
        }
        let action = if observed.is_blocked() && std::mem::take(&mut self.slow_wanted) {
            Action::Report(Cause::Slow)
        } else if observed.is_blocked() && std::mem::take(&mut self.sample_wanted) {
            Action::SampleThread
        } else if now >= self.sample_at {
            self.plan_next_sample(now)
        } else if self.is_alerted() {
            Action::Wake
        } else {
            Action::None
        };
        self.due = self.next_time().min(deadline);
        if self.is_alerted() && (observed.polling_for.is_some() || action != Action::Wake) {
            // A poll that has just begun may turn out to block.
            self.due = self.due.min(now + AGAIN);
        }
        action
    }

    /// Spreads the samples evenly over a budget. Without one, they come ever further apart.
    fn plan_next_sample(&mut self, now: Nanos) -> Action {
        let (elapsed, allowed) = (self.elapsed(now), self.budget.allowed());
        let (interval, late) = match self.kind {
            Kind::Body => {
                let stalled_for = now.saturating_sub(self.stalled_since);
                (elapsed / 2, self.deadline() != NEVER && stalled_for >= self.stall_timeout / 2)
            }
            _ if allowed == NEVER => (elapsed / 2, false),
            _ => (allowed / (Nanos::from(MOST_SAMPLES) + 1), elapsed >= allowed / 2),
        };
        self.samples_due += 1;
        let next = (now + interval.max(1)).next_multiple_of(SAMPLE_GRID);
        self.sample_at = match self.samples_due {
            MOST_SAMPLES => NEVER,
            // A sampling poll that a busy machine stretches over the deadline would look blocked.
            _ if self.deadline().abs_diff(next) < interval / 2 => next + interval,
            _ => next,
        };
        Action::SampleDue { late }
    }

    fn while_overdue(&mut self, observed: Observed, now: Nanos) -> Action {
        let waited = now.saturating_sub(self.since);
        let give_up = match observed.polling_for {
            Some(_) if self.stage == Stage::LastPoll => waited >= BUSY_MACHINE && observed.is_blocked(),
            Some(_) => observed.is_blocked(),
            None if self.stage == Stage::LastPoll => false,
            // A body is not polled while its client does not read.
            None if self.kind == Kind::Body && self.stalled_since == NEVER => true,
            None => observed.is_starved(waited),
        };
        if !give_up {
            self.due = now + if observed.polling_for.is_some() { AGAIN } else { 2 * TICK };
            return Action::Wake;
        }
        let action = self.fail(if observed.panicking { Cause::Panic } else { self.cause_at_deadline() }, now);
        if let Stage::Failed { answer, .. } = &mut self.stage {
            *answer = Answer::Owed;
        }
        self.due = now;
        action
    }
}
