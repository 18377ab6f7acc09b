//! What the watchdog does about one request whose time has come.

use std::{sync::Arc, task::Waker};

use super::{
    Round, TICK,
    starvation::{self, Waiting},
};
use crate::{
    note::{
        Cause, RequestInfo,
        stack::{CAPPED, Capture},
    },
    request::{
        Answerer,
        entry::{Entry, Stage},
        group::RequestGroup,
        report::PendingNote,
        reporter,
        table::Slot,
    },
    util::{
        clock,
        clock::{MILLISECOND, NEVER, Nanos, SECOND},
        log,
    },
};

/// How long an answer that needs a free thread may wait for one.
const UNANSWERED: Nanos = SECOND / 2;
/// How often a request that is due is looked at while a thread has it.
const AGAIN: Nanos = 2 * MILLISECOND;

/// What is to be done once the slot's lock is released.
enum Act {
    Wake(Option<Waker>),
    /// Answer for a task that cannot. `lane` is the thread to ask for its stack.
    Answer {
        case: Box<PendingNote>,
        lane: Option<usize>,
        waker: Option<Waker>,
        send: Option<Box<dyn FnOnce()>>,
    },
    CloseIfUnanswered(Option<Arc<dyn Answerer>>),
    Abandon {
        answerer: Option<Arc<dyn Answerer>>,
        worker: Arc<RequestGroup>,
        stuck: Option<RequestInfo>,
    },
}

/// Returns when the slot is next due.
pub(super) fn visit(slot: &'static Slot, round: &Round) -> Nanos {
    let (act, due) =
        slot.with(|entry| ((entry.due <= round.now).then(|| decide(slot, entry, round)), entry.due));
    match act {
        None => {}
        Some(Act::Wake(waker)) => waker.into_iter().for_each(Waker::wake),
        Some(Act::Answer { mut case, lane, waker, send }) => {
            // The signal goes first, because a closed connection may be what the handler was waiting for.
            if let Some(lane) = lane {
                let gone = Capture::Missing("the thread moved on, or could not be signalled");
                case.capture = round.threads.ask(lane).map_or(gone, |asked| Capture::Asked(vec![asked]));
            }
            send.into_iter().for_each(|send| send());
            waker.into_iter().for_each(Waker::wake);
            reporter::submit(*case);
        }
        Some(Act::CloseIfUnanswered(answerer)) => {
            answerer.iter().for_each(|answerer| answerer.close_if_unanswered())
        }
        Some(Act::Abandon { answerer, worker, stuck }) => {
            answerer.iter().for_each(|answerer| answerer.abandon());
            stuck.into_iter().for_each(|request| report_stuck(worker.clone(), request));
        }
    }
    due
}

fn decide(slot: &'static Slot, entry: &mut Entry, round: &Round) -> Act {
    let now = round.now;
    let waker = entry.ring(now);
    if entry.halfway {
        reporter::warm();
    }
    let lane = slot.lane();
    let polling_for = lane.map_or(0, |lane| round.threads.polling_for(lane, now));
    let blocked = polling_for >= TICK;
    let waited = now.saturating_sub(entry.since);
    let overdue = match entry.stage {
        Stage::Flying if entry.slow && blocked => return slow_and_blocked(slot, entry),
        Stage::Flying => {
            // A poll that has just begun may turn out to block.
            entry.due = if entry.slow && lane.is_some() { entry.due.min(now + AGAIN) } else { entry.due };
            return Act::Wake(waker);
        }
        Stage::Failed(_) => return after_failure(entry, lane.is_some(), round),
        Stage::Free | Stage::Landed | Stage::Abandoned(_) => {
            entry.due = NEVER;
            return Act::Wake(None);
        }
        Stage::LastPoll => waited >= starvation::BUSY_MACHINE && blocked,
        Stage::Due if lane.is_some() => blocked,
        Stage::Due => {
            // A runtime that has not been met has at least one thread.
            let threads = entry.worker().runtime().map_or(1, |runtime| runtime.metrics().num_workers());
            starvation::is_starved(Waiting {
                waited,
                still_for: now.saturating_sub(round.threads.moved_at),
                any_blocked: round.threads.count_polling_for(now, TICK) > 0,
                all_held: round.threads.count_polling_for(now, starvation::HELD) >= threads,
            })
        }
    };
    if !overdue {
        // A worker that is draining has no time to keep its notes waiting.
        round.unanswered.update(|count| count + usize::from(!entry.worker().lifecycle().is_draining()));
        entry.due = now + if lane.is_some() { AGAIN } else { starvation::SHORTEST };
        return Act::Wake(waker);
    }

    let cause = entry.cause();
    let stack = entry.may_take_stack(cause);
    let mut case = Box::new(PendingNote::open(slot, entry, cause));
    case.note.blocked = blocked;
    case.capture = Capture::Missing(if blocked { CAPPED } else { "no thread was free to poll the handler" });
    entry.due = now + UNANSWERED.min(clock::limit(entry.worker().settings().stuck_timeout));
    let (verdict, custom) = (entry.verdict(), entry.response.clone());
    let send = entry.answerer.clone().zip(verdict).map(|(answerer, verdict)| -> Box<dyn FnOnce()> {
        Box::new(move || answerer.answer(verdict.response(custom.as_deref())))
    });
    Act::Answer { case, lane: lane.filter(|_| blocked && stack), waker: waker.or(entry.waker.take()), send }
}

fn slow_and_blocked(slot: &'static Slot, entry: &mut Entry) -> Act {
    entry.slow = false;
    let mut case = Box::new(PendingNote::open(slot, entry, Cause::Slow));
    case.note.blocked = true;
    case.capture =
        Capture::Missing("a signal could interrupt the call, so a request that may still succeed gets none");
    Act::Answer { case, lane: None, waker: None, send: None }
}

/// For a request that the watchdog answered, and whose future has not been dropped since.
fn after_failure(entry: &mut Entry, running: bool, round: &Round) -> Act {
    let worker = entry.worker().clone();
    let from = entry.budget.full_deadline(entry.since).max(entry.since).max(round.awake_since);
    entry.due = from.saturating_add(clock::limit(worker.settings().stuck_timeout));
    match entry.verdict() {
        Some(verdict) if round.now >= entry.due => {
            (entry.stage, entry.due) = (Stage::Abandoned(verdict), NEVER);
            Act::Abandon {
                answerer: entry.answerer.clone(),
                worker,
                stuck: entry.card.request().filter(|_| running),
            }
        }
        _ => Act::CloseIfUnanswered(entry.answerer.clone()),
    }
}

fn report_stuck(worker: Arc<RequestGroup>, request: RequestInfo) {
    reporter::run(move |_| {
        let trace = request.trace_id().map(|id| format!(" trace_id={id}")).unwrap_or_default();
        let (method, path) = (request.method, request.path.escape_debug());
        log::error(format!("stuck: {method} {path} still blocks its thread after stuck_timeout{trace}"));
        worker.found_stuck();
    });
}
