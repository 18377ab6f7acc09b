//! The watchdog's side of the state machine: one timer event for one request, and what follows from it.

use std::{sync::Arc, task::Waker};

use super::Round;
use crate::{
    note::{
        Cause, RequestInfo, reporter,
        stack::{CAPPED, Capture},
    },
    request::{
        RequestHandle, Responder,
        entry::Entry,
        group::RequestGroup,
        panic,
        report::PendingNote,
        sampling,
        state::{Action, Event, Kind, Observed},
        table::Slot,
        threads::OnePoll,
    },
    util::{
        clock::{self, Nanos},
        log,
    },
};

/// What is left to do once the slot's lock is released.
enum Step {
    Wake(Option<Waker>),
    /// `stack` is false if the cap allows none.
    Report {
        note: PendingNote,
        cause: Cause,
        blocked: Option<OnePoll>,
        stack: bool,
        is_body: bool,
    },
    SampleThread(OnePoll),
    Respond(Box<dyn FnOnce()>),
    Abandon {
        responder: Option<Arc<dyn Responder>>,
        group: Arc<RequestGroup>,
        stuck: Option<RequestInfo>,
    },
}

/// Returns when the slot is next due.
pub(super) fn visit(slot: &'static Slot, round: &Round) -> Nanos {
    let decided = slot.with(|entry| {
        (entry.state().due() <= round.now)
            .then(|| (decide(slot, entry, round), RequestHandle::of(slot), entry.state().due()))
    });
    let Some((step, handle, due)) = decided else { return slot.with(|entry| entry.state().due()) };
    match step {
        Step::Wake(None) => {}
        Step::Wake(Some(waker)) => waker.wake(),
        Step::Report { note, cause, blocked, stack, is_body } => {
            // The stack is asked for before the answer, because a closed connection may be what the
            // handler is waiting for, and the note is submitted after it, because that can take longer.
            let note = with_stack(note, cause, blocked, stack, is_body);
            let due = visit(slot, round);
            note.submit();
            return due;
        }
        Step::SampleThread(poll) => sampling::sample_thread(handle, poll),
        Step::Respond(respond) => respond(),
        Step::Abandon { responder, group, stuck } => {
            if let Some(responder) = responder {
                responder.abandon();
            }
            // The first is always logged.
            let is_logged =
                || group.lifecycle().state().stuck_since().is_none() || group.caps().allows_record(true);
            if let Some(request) = stuck.filter(|_| is_logged()) {
                let trace = request.trace_id().map(|id| format!(" trace_id={id}")).unwrap_or_default();
                log::error(format!(
                    "stuck: {} still blocks its thread after stuck_timeout{trace}",
                    request.subject()
                ));
                group.found_stuck();
            }
        }
    }
    due
}

fn decide(slot: &'static Slot, entry: &mut Entry, round: &Round) -> Step {
    let (group, now) = (entry.group().clone(), round.now);
    let runner = slot.runner();
    let poll = runner.and_then(|runner| round.sightings.poll_of(runner, now));
    // A runtime that has not been met has at least one thread.
    let threads = || group.runtime().map_or(1, |runtime| runtime.metrics().num_workers());
    let observed = Observed {
        polling_for: runner.map(|_| poll.map_or(0, |(_, polling_for)| polling_for)),
        panicking: runner.is_some_and(|runner| panic::is_in_hook(runner.thread())),
        still_for: if group.follows_tokio_clock() { 0 } else { round.sightings.still_for(now) },
        any_held: round.sightings.holds_any_thread(),
        all_held: round.sightings.holds_any_thread() && round.sightings.holds_threads(threads()),
        awake_since: round.awake_since,
        stuck_timeout: group.settings().stuck_timeout.map(clock::nanos),
    };
    let blocked = poll.filter(|_| observed.is_blocked()).map(|(poll, _)| poll);

    match entry.handle_at(Event::Timer(observed), now) {
        Action::Wake => {
            // A worker that is draining has no time to keep its notes waiting.
            let crowds = entry.state().is_overdue() && !group.lifecycle().is_draining();
            round.unanswered.update(|count| count + usize::from(crowds));
            Step::Wake(entry.take_waker())
        }
        Action::SampleDue { late } => {
            if late {
                reporter::warm(entry.samples().and_then(|samples| samples.latest()));
                group.note_is_likely();
            }
            // The cap is for the oldest requests first, and for those that have no stack at all.
            let urgent = late || entry.samples().is_none();
            match poll {
                _ if !group.caps().allows_sample(urgent) => Step::Wake(None),
                // Waiting for the poll's end would put the time of short blocking calls down to the next await.
                Some((poll, _)) => Step::SampleThread(poll),
                None => Step::Wake(sampling::ask(entry)),
            }
        }
        Action::SampleThread => blocked.map_or(Step::Wake(None), Step::SampleThread),
        Action::Report(cause) => {
            let stack = blocked.is_none() || PendingNote::may_take_stack(entry, cause, true, now);
            let note = PendingNote::open(slot, entry, cause, blocked.is_some(), group.now());
            Step::Report { note, cause, blocked, stack, is_body: entry.state().kind() == Kind::Body }
        }
        Action::Answer => {
            let (responder, reply, waker) = (entry.responder().cloned(), entry.reply(), entry.take_waker());
            let is_body = entry.state().kind() == Kind::Body;
            Step::Respond(Box::new(move || {
                match responder.zip(reply) {
                    Some((responder, _)) if is_body => responder.break_off(),
                    Some((responder, reply)) => responder.answer(reply()),
                    None => {}
                }
                if let Some(waker) = waker {
                    waker.wake();
                }
            }))
        }
        Action::CloseIfUnanswered => match entry.responder().cloned() {
            Some(responder) => Step::Respond(Box::new(move || responder.close_if_unanswered())),
            None => Step::Wake(None),
        },
        Action::Abandon { stuck } => Step::Abandon {
            responder: entry.responder().cloned(),
            group,
            stuck: entry.request().filter(|_| stuck),
        },
        Action::None | Action::Probe(_) | Action::Reply | Action::ReportQuietly => Step::Wake(None),
    }
}

fn with_stack(
    note: PendingNote,
    cause: Cause,
    blocked: Option<OnePoll>,
    stack: bool,
    is_body: bool,
) -> PendingNote {
    let Some(poll) = blocked else {
        let unpolled = if is_body {
            "the body was not being polled, as when its client does not read"
        } else {
            "no thread was free to poll the handler"
        };
        return note.with_stack(Capture::Missing(unpolled), None);
    };
    if let Some((message, capture)) = panic::in_hook(poll.thread()).filter(|_| cause == Cause::Panic) {
        return note.with_panic(message, capture);
    }
    let capture = match cause {
        _ if !stack => Capture::Missing(CAPPED),
        // A request that may still succeed must not have its system call interrupted.
        Cause::Slow | Cause::Shutdown => Capture::Peek(poll.thread()),
        _ => Capture::of_thread(poll.thread()),
    };
    note.with_thread(capture, Some(poll))
}
