//! One request's state, and the rules by which it changes. Always used under its slot's lock.

use std::{fmt, sync::Arc, task::Waker, time::Duration};

use bytes::Bytes;
use http::Response;

use super::{Answerer, Start};
use crate::{
    note::Cause,
    recorder::requests::RequestRecord,
    request::{
        budget::{Budget, Fault},
        group::RequestGroup,
        reply::Verdict,
        sink::Trace,
    },
    util::{
        clock,
        clock::{NEVER, Nanos},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Free,
    Flying,
    /// Its time is up, and its task has been woken for a last poll.
    Due,
    /// That poll is under way.
    LastPoll,
    /// The service answered.
    Landed,
    /// It has been answered for.
    Failed(Verdict),
    /// It has been answered for, and nobody waits for its thread any longer.
    Abandoned(Verdict),
}

/// What the watchdog wants of a request's task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PollAction {
    /// Poll once more, taking a stack if `stack`, and fail for this cause if the service is not ready.
    Poll { cause: Cause, stack: bool },
    /// It has been failed; give its reply.
    Reply,
}

pub(crate) struct Entry {
    pub(crate) stage: Stage,
    /// When the watchdog is to look next.
    pub(crate) due: Nanos,
    /// When the stage was last changed by a deadline.
    pub(crate) since: Nanos,
    pub(crate) budget: Budget,
    pub(crate) own_budget: bool,
    /// In seconds, which is precise enough and leaves the slot its size.
    wait: f32,
    slow_at: Nanos,
    /// `slow_after` has passed, and the stack has not been taken yet.
    pub(crate) slow: bool,
    /// Half its time has passed, so a note may be needed soon.
    pub(crate) halfway: bool,
    /// The drain has ended.
    pub(crate) cut: bool,
    /// Whether the future still exists.
    pub(crate) held: bool,
    /// Notes on their way to the reporter.
    pub(crate) cases: u8,
    pub(crate) card: RequestRecord,
    pub(crate) waker: Option<Waker>,
    pub(crate) answerer: Option<Arc<dyn Answerer>>,
    pub(crate) trace: Option<Arc<dyn Trace>>,
    // These two stay when the slot is freed. The next request nearly always has the same, which saves
    // it from writing to reference counts that every thread shares.
    pub(crate) worker: Option<Arc<RequestGroup>>,
    pub(crate) response: Option<Arc<Response<Bytes>>>,
}

/// What a slot no longer refers to, to be dropped outside its lock.
pub(super) type Replaced = (Option<Arc<RequestGroup>>, Option<Arc<Response<Bytes>>>);

impl Entry {
    pub(super) fn new(card: RequestRecord) -> Self {
        Self {
            stage: Stage::Free,
            due: NEVER,
            since: 0,
            budget: Budget::new(0, NEVER, NEVER),
            own_budget: false,
            wait: f32::INFINITY,
            slow_at: NEVER,
            slow: false,
            halfway: false,
            cut: false,
            held: false,
            cases: 0,
            card,
            waker: None,
            answerer: None,
            trace: None,
            worker: None,
            response: None,
        }
    }

    #[inline]
    pub(super) fn has_terms(
        &self,
        worker: &Arc<RequestGroup>,
        response: Option<&Arc<Response<Bytes>>>,
    ) -> bool {
        self.worker.as_ref().is_some_and(|kept| Arc::ptr_eq(kept, worker))
            && self.response.as_ref().map(Arc::as_ptr) == response.map(Arc::as_ptr)
    }

    #[cold]
    pub(super) fn replace_terms(
        &mut self,
        worker: &Arc<RequestGroup>,
        response: Option<&Arc<Response<Bytes>>>,
    ) -> Replaced {
        (self.worker.replace(worker.clone()), std::mem::replace(&mut self.response, response.cloned()))
    }

    #[inline(always)]
    pub(super) fn start(&mut self, start: Start<'_>) {
        let Start { worker, budget, own_budget, wait, head, .. } = start;
        self.card.write(budget.started, head, self.trace.as_deref().map(Trace::ids));
        self.stage = Stage::Flying;
        (self.budget, self.own_budget) = (budget, own_budget);
        self.wait = wait.map_or(f32::INFINITY, |wait| Duration::from_nanos(wait).as_secs_f32());
        self.slow_at = budget.started.saturating_add(worker.live().slow_after.get());
        (self.slow, self.halfway, self.cut, self.held) = (false, false, false, true);
        self.due = self.next_due();
    }

    /// Takes what an inner layer or the handler asks for, while the request is open.
    pub(crate) fn adopt(
        &mut self,
        granted: Option<Nanos>,
        response: Option<&Arc<Response<Bytes>>>,
        worker: Option<&Arc<RequestGroup>>,
    ) -> Replaced {
        if !self.is_open() {
            return (None, None);
        }
        self.budget.granted = granted.unwrap_or(self.budget.granted);
        // Our own server's worker stays, and so does one whose clock is another.
        let movable = self.answerer.is_none() && !self.worker().follows_tokio_clock();
        let worker = worker.filter(|worker| movable && !worker.follows_tokio_clock());
        (
            worker.and_then(|worker| self.worker.replace(worker.clone())),
            response.and_then(|response| self.response.replace(response.clone())),
        )
    }

    /// Whether its route has no deadline, as opposed to `service_timeout` being off for all.
    pub(crate) fn is_exempt(&self) -> bool {
        self.budget.granted == NEVER && self.worker().live().service_timeout.get() != NEVER
    }

    #[inline]
    pub(crate) fn worker(&self) -> &Arc<RequestGroup> {
        self.worker.as_ref().expect("a slot in use has a worker")
    }

    pub(crate) fn is_of(&self, worker: &RequestGroup) -> bool {
        self.stage != Stage::Free && std::ptr::eq(Arc::as_ptr(self.worker()), worker)
    }

    /// Whether the request has had no answer yet.
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Flying | Stage::Due | Stage::LastPoll)
    }

    #[inline]
    pub(crate) fn verdict(&self) -> Option<Verdict> {
        match self.stage {
            Stage::Failed(verdict) | Stage::Abandoned(verdict) => Some(verdict),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Nanos {
        if self.cut { 0 } else { self.budget.deadline() }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.worker().now().saturating_sub(self.budget.started))
    }

    pub(crate) fn wait(&self) -> Option<Duration> {
        Duration::try_from_secs_f32(self.wait).ok()
    }

    pub(crate) fn allowed(&self) -> Option<Duration> {
        clock::duration(self.budget.allowed())
    }

    /// Why the request fails if it is not ready at its last poll.
    pub(crate) fn cause(&self) -> Cause {
        if self.cut { Cause::Shutdown } else { Cause::Timeout }
    }

    /// Sets `due` after a change to the budget.
    #[inline]
    pub(super) fn replan(&mut self) {
        if self.stage == Stage::Flying {
            self.due = if self.cut { 0 } else { self.next_due() };
        }
    }

    /// The next of its times: halfway, slow, the deadline.
    #[inline]
    fn next_due(&self) -> Nanos {
        let allowed = self.budget.allowed();
        let budget = if self.halfway || allowed == NEVER { allowed } else { allowed / 2 };
        self.budget.started.saturating_add(budget).min(self.slow_at)
    }

    /// Acts on the times that have passed by `now`, and returns the waker if the task has an errand.
    pub(crate) fn ring(&mut self, now: Nanos) -> Option<Waker> {
        if self.stage != Stage::Flying {
            return None;
        }
        self.halfway |= now.saturating_sub(self.budget.started) >= self.budget.allowed() / 2;
        if now >= self.deadline() {
            (self.stage, self.since) = (Stage::Due, now);
        } else if now >= self.slow_at {
            // A route is exempt because it is slow by design.
            (self.slow, self.slow_at) = (!self.is_exempt(), NEVER);
        }
        self.replan();
        if self.has_errand() { self.waker.take() } else { None }
    }

    #[inline]
    pub(super) fn has_errand(&self) -> bool {
        self.slow || !matches!(self.stage, Stage::Flying | Stage::Free)
    }

    pub(super) fn begin_errand(&mut self) -> Option<PollAction> {
        let cause = match self.stage {
            Stage::Failed(_) | Stage::Abandoned(_) => return Some(PollAction::Reply),
            Stage::Due | Stage::LastPoll => {
                (self.stage, self.since) = (Stage::LastPoll, self.worker().now());
                self.cause()
            }
            _ if self.slow => Cause::Slow,
            _ => return None,
        };
        self.slow = false;
        Some(PollAction::Poll { cause, stack: self.may_take_stack(cause) })
    }

    pub(super) fn resume_if_extended(&mut self) -> bool {
        let extended = self.stage == Stage::LastPoll && self.deadline() > self.since;
        if extended {
            self.stage = Stage::Flying;
        }
        extended
    }

    /// Whether an ending for `cause` is the server's own doing, and not something a client can cause.
    pub(crate) fn is_grave(&self, cause: Cause) -> bool {
        match cause {
            Cause::Timeout => self.budget.fault(self.worker().now()) == Fault::Server,
            other => matches!(other, Cause::Panic | Cause::Shutdown),
        }
    }

    pub(crate) fn may_take_stack(&self, cause: Cause) -> bool {
        let (worker, grave) = (self.worker(), self.is_grave(cause));
        let decisive = || worker.is_near_threshold();
        worker.caps().allows_stack(grave) || (grave && cause == Cause::Timeout && decisive())
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("stage", &self.stage)
            .field("budget", &self.budget)
            .finish_non_exhaustive()
    }
}
