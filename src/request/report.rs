//! A note on its way from the state machine to its sinks: the trace, the log and the observers.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::StatusCode;

use super::{
    RequestHandle, cap::Caps, census::Census, entry::Entry, events::RequestEvent, group::RequestGroup,
    sink::Trace, state::Kind, table::Slot, threads::OnePoll,
};
use crate::{
    lifecycle::{Event, phase::Reason},
    note::{
        Cause, Note, RequestInfo, TraceIds, reporter,
        stack::{self, Capture, ChildSamples, Sample, Symbols},
    },
    util::clock::{self, Nanos},
};

/// What a note needs that its slot will not still have. The thread that answers keeps only this, and the
/// reporter builds the note: a crowd of timeouts makes thousands before the reporter has a processor.
pub(super) struct PendingNote {
    cause: Cause,
    at: SystemTime,
    elapsed: Nanos,
    budget: Nanos,
    status: Option<StatusCode>,
    blocked: bool,
    counted: bool,
    /// The worker's timeouts so far.
    count: u64,
    /// The panic's message, or the error's.
    message: Option<String>,
    /// Where it was last.
    capture: Capture,
    /// The poll that `capture` is to be of, if another thread takes it.
    poll: Option<OnePoll>,
    children: Option<Arc<ChildSamples>>,
    history: Vec<Sample>,
    /// The time and the wake-ups since the last sample in `history`.
    unsampled: (Nanos, u32),
    census: Option<Arc<Census>>,
    server_fault: bool,
    /// Its worker, if this is the timeout that reached `term_on_timeout`.
    retires: Option<Arc<RequestGroup>>,
    /// An earlier note of this request is still with the reporter, and must reach the span first.
    follows: bool,
    claim: Claim,
}

/// Keeps the slot in use until the note is delivered.
struct Claim(&'static Slot);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.with(Entry::note_delivered);
    }
}

impl PendingNote {
    pub(super) fn may_take_stack(entry: &Entry, cause: Cause, blocked: bool, now: Nanos) -> bool {
        let (group, server_fault) = (entry.group(), entry.state().is_server_fault(cause, blocked, now));
        group.caps().allows_stack(server_fault)
            || (server_fault && cause == Cause::Timeout && group.is_near_threshold())
    }

    /// For `Action::Report`, under the same lock: counts the request, and keeps what the note needs.
    pub(super) fn open(
        slot: &'static Slot,
        entry: &mut Entry,
        cause: Cause,
        blocked: bool,
        now: Nanos,
    ) -> Self {
        let (group, state) = (entry.group(), entry.state());
        let server_fault = state.is_server_fault(cause, blocked, now);
        let counted = server_fault && matches!(cause, Cause::Timeout | Cause::Stalled);
        let (count, retires) = if counted { group.count_timeout(now) } else { (group.timeouts(), false) };

        let (mut budget, mut sampled_at) = (state.budget().allowed(), state.budget().started());
        let (mut history, mut wakes) = (Vec::new(), entry.wakes());
        if cause == Cause::Stalled {
            // What a body did while it moved is not why it stopped.
            budget = state.stall_timeout().min(if blocked { state.budget().granted() } else { clock::NEVER });
            (sampled_at, wakes) = (now.saturating_sub(budget), 0);
        } else if let Some(samples) = entry.samples().filter(|samples| !samples.history().is_empty()) {
            (history, sampled_at) = (samples.history().to_vec(), samples.taken_at());
        }
        let note = Self {
            cause,
            at: SystemTime::now(),
            elapsed: state.elapsed(now),
            budget,
            status: entry.status().filter(|_| matches!(state.kind(), Kind::Request | Kind::Body)),
            blocked,
            counted,
            count,
            message: None,
            capture: Capture::Nothing,
            poll: None,
            children: None,
            history,
            unsampled: (now.saturating_sub(sampled_at), wakes),
            census: None,
            server_fault,
            retires: retires.then(|| group.clone()),
            follows: entry.has_pending_notes(),
            claim: Claim(slot),
        };
        entry.add_note(cause);
        note
    }

    /// Who else is in the slot's worker.
    pub(super) fn census(slot: &'static Slot) -> Arc<Census> {
        slot.with(|entry| entry.group().clone()).census()
    }

    pub(super) fn with_census(self, census: Option<Arc<Census>>) -> Self {
        Self { census, ..self }
    }

    /// Also notes who else is there, unless that is known, before the request lets go of what they may be waiting for.
    pub(super) fn with_stack(mut self, capture: Capture, children: Option<Arc<ChildSamples>>) -> Self {
        if !capture.is_capped() {
            self.census.get_or_insert_with(|| Self::census(self.claim.0));
        }
        Self { capture, children, ..self }
    }

    pub(super) fn with_thread(self, capture: Capture, poll: Option<OnePoll>) -> Self {
        Self { poll, ..self.with_stack(capture, None) }
    }

    pub(super) fn with_panic(self, message: String, capture: Capture) -> Self {
        Self { message: Some(message), capture, ..self }
    }

    pub(super) fn with_error(self, error: Option<String>) -> Self {
        Self { message: error, ..self }
    }

    pub(super) fn submit(self) {
        let retiring = self.retires.clone();
        reporter::run(move |symbols| self.deliver(symbols));
        // Not left to the reporter, which a span processor of the application's may hold up.
        if let Some(group) = retiring {
            group.lifecycle().handle(Event::Retire(Reason::Threshold));
        }
    }

    fn deliver(mut self, symbols: &mut Symbols) {
        let (mut note, group, trace) = self.build();
        self.describe(&mut note, &group, symbols);
        // The log gets the note even if a span processor of the application's panics over it.
        let _ = catch_unwind(AssertUnwindSafe(|| match (trace, group.sink()) {
            (Some(trace), _) => trace.note(&mut note, true),
            (None, Some(sink)) => sink.note(&note),
            (None, None) => {}
        }));
        group.publish(note, self.server_fault, self.retires.is_some());
    }

    /// The note without its stacks, and where it goes.
    fn build(&mut self) -> (Note, Arc<RequestGroup>, Option<Arc<dyn Trace>>) {
        let (group, trace, wait) =
            self.claim.0.with(|entry| (entry.group().clone(), entry.trace().cloned(), entry.wait()));
        let panic = self.message.take_if(|_| self.cause == Cause::Panic);
        let note = Note {
            at: self.at,
            budget: clock::duration(self.budget),
            wait,
            status: self.status,
            blocked: self.blocked,
            counted: self.counted,
            count: self.count,
            panic,
            error: self.message.take(),
            worker_index: group.index(),
            ..Note::new(self.cause, self.request(), Duration::from_nanos(self.elapsed))
        };
        (note, group, trace)
    }

    /// Turns the stacks into the note's frames.
    fn describe(&mut self, note: &mut Note, group: &RequestGroup, symbols: &mut Symbols) {
        let pressed = || group.is_pressed();
        let capture = std::mem::replace(&mut self.capture, Capture::Nothing);
        if note.cause == Cause::Panic {
            return capture.write(note, symbols, pressed);
        }
        match capture.resolve(|| self.poll.is_none_or(OnePoll::goes_on)) {
            Ok(position) => {
                let (time, wakes) = self.unsampled;
                self.history.push(Sample {
                    time,
                    wakes,
                    position: Arc::new(position),
                    children: self.children.take(),
                });
            }
            Err(why) => note.no_stack = why,
        }
        stack::write_waits(note, &self.history, symbols, pressed);
        if let Some(census) = &self.census {
            let own = RequestHandle::of(self.claim.0).id();
            let ended = group.now().saturating_sub(note.at.elapsed().map_or(0, clock::nanos));
            // Children that the stack does not go into may hold what their own request waits on.
            let shows_children = note.waits.first().is_some_and(|wait| wait.children > 0);
            let others = if shows_children {
                census.sighted_outside(ended, own)
            } else {
                census.sighted(ended, Some(own))
            };
            let mut threads = census.threads().to_vec();
            threads.extend(self.poll.map(OnePoll::thread));
            stack::write_others(note, others, &threads, symbols, pressed);
        }
    }

    /// A task's note is a job's, under the server span of the request that spawned it.
    fn request(&self) -> Option<RequestInfo> {
        let (own, origin, root) = self
            .claim
            .0
            .with(|entry| (entry.request(), entry.links().origin().cloned(), entry.links().request()));
        if own.is_some() {
            return own;
        }
        let origin =
            origin.map(|origin| (*origin).clone()).or_else(|| root?.with(|entry| entry.request())?);
        let ids = origin.as_ref().and_then(|origin| origin.ids);
        Some(RequestInfo {
            method: origin.as_ref().map_or("GET", |origin| origin.method),
            route: Some(
                origin
                    .as_ref()
                    .map_or_else(|| "task".to_owned(), |origin| format!("task of {}", origin.name())),
            ),
            path: String::new(),
            id: origin.and_then(|origin| origin.id),
            grpc: false,
            job: true,
            ids: ids.map(|ids| TraceIds { trace: ids.trace, span: 0, parent: ids.span }),
        })
    }

    /// For `Action::ReportQuietly`.
    pub(super) fn submit_quietly(mut self) {
        let follows = self.follows;
        let deliver = move || {
            let (mut note, group, trace) = self.build();
            if let Some(trace) = trace {
                trace.note(&mut note, false);
            }
            group.announce_note(&Arc::new(note));
            drop(self);
        };
        if follows { reporter::run(|_| deliver()) } else { deliver() }
    }
}

impl RequestGroup {
    /// Whether a note must go now, symbols or not. The flush waits half its time for notes, and they
    /// need the rest of that half to be written.
    pub(super) fn is_pressed(&self) -> bool {
        let flush_started = self.lifecycle().state().flush_started();
        flush_started.is_some_and(|since| since.elapsed() >= self.settings().flush_timeout / 3)
    }

    /// Hands a finished note to the log, `/status` and the observers. One that is `exempt` passes the cap.
    pub(super) fn publish(&self, note: Note, server_fault: bool, exempt: bool) {
        let note = Arc::new(note);
        let logged = log_note(&note, (!exempt).then_some(self.caps()), server_fault);
        self.count_note(&note, logged);
        if logged {
            self.remember(note.clone());
        }
        self.announce_note(&note);
    }

    fn announce_note(&self, note: &Arc<Note>) {
        if self.is_observed()
            && let Some(event) = RequestEvent::of_note(note)
        {
            self.announce(event);
        }
    }
}

/// Logs the note unless `caps` forbid it, and says whether it did.
pub(crate) fn log_note(note: &Note, caps: Option<&Caps>, server_fault: bool) -> bool {
    let allowed = caps.is_none_or(|caps| caps.allows_record(server_fault));
    if allowed {
        note.log();
    }
    allowed
}
