//! A note on its way to the reporter.

use std::sync::Arc;

use super::{
    entry::{Entry, Stage},
    table::{self, Slot},
};
use crate::{
    note::{Cause, Note, RequestInfo, stack::Capture},
    request::{budget::Fault, group::RequestGroup, reply::Verdict, sink::Trace},
    util::clock::NEVER,
};

pub(crate) struct PendingNote {
    /// Without its request, which stays on the card until the note is delivered.
    pub(crate) note: Note,
    pub(crate) capture: Capture,
    pub(crate) trace: Option<Arc<dyn Trace>>,
    pub(crate) worker: Arc<RequestGroup>,
    /// The server's own doing, and not something a client can cause.
    pub(crate) grave: bool,
    /// This is the timeout that reached `term_on_timeout`.
    pub(crate) retires: bool,
    /// An earlier note of this request is still with the reporter, and must reach the span first.
    pub(crate) follows: bool,
    /// Until the note is delivered the request keeps its card, so a kill meanwhile still leaves a note.
    pub(crate) claim: Claim,
}

pub(crate) struct Claim(&'static Slot);

impl PendingNote {
    /// Fails the request and counts it, unless the cause is only that it is slow.
    pub(crate) fn open(slot: &'static Slot, entry: &mut Entry, cause: Cause) -> Self {
        let (worker, grave) = (entry.worker().clone(), entry.is_grave(cause));
        let now = worker.now();
        let mut note = Note::new(cause, None, entry.elapsed());
        note.budget = entry.allowed();
        note.wait = entry.wait();
        note.worker_index = worker.index();
        note.counted = grave && cause == Cause::Timeout;

        let retires = note.counted && worker.count_timeout();
        note.count = worker.timeouts();

        if cause != Cause::Slow {
            let upload = cause == Cause::Timeout && entry.budget.fault(now) == Fault::Upload;
            let verdict = Verdict { cause, upload, grpc: entry.card.is_grpc() };
            note.status = (cause != Cause::Cancelled).then(|| verdict.status(entry.response.as_deref()));
            (entry.stage, entry.since, entry.due) = (Stage::Failed(verdict), now, NEVER);
            entry.card.set_cause(cause);
            entry.trace.iter().for_each(|trace| trace.interrupt());
        }
        entry.cases += 1;
        Self {
            note,
            capture: Capture::Nothing,
            trace: entry.trace.clone(),
            worker,
            grave,
            retires,
            follows: entry.cases > 1,
            claim: Claim(slot),
        }
    }
}

impl Claim {
    pub(crate) fn request(&self) -> Option<RequestInfo> {
        self.0.entry.lock().card.request()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut entry = self.0.entry.lock();
        entry.cases -= 1;
        // Its thread may never come back, and the supervisor must not write a second note.
        if entry.cases == 0 && entry.verdict().is_some() {
            entry.card.clear();
        }
        table::release(self.0, entry);
    }
}
