//! A server span and its descendants, held where another thread can end them.
//!
//! Spans are ended and queued outside the lock, because ending one of the SDK's runs the
//! application's span processors.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    mem,
    sync::{Arc, Weak},
    time::SystemTime,
};

use opentelemetry::trace::{SpanContext, SpanId};
use opentelemetry_sdk::trace::SpanData;

use super::{
    kept::{self, Kept},
    recording::{Open, Recording},
};
use crate::{
    note::Note,
    otel::{
        Processor,
        codec::{EncodedSpan, Limits},
        noted,
    },
    util::sync::{Mutex, SpinLock},
};

/// The values of a span that is too large to keep are cut short.
const SHORT_VALUES: Limits = Limits::of_values(Some(1024));

/// What happens to an unsampled span when it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Unsampled {
    /// The request may still get a note.
    #[default]
    Keep,
    /// It has had one.
    Export,
    /// It has ended without one.
    Drop,
}

#[derive(Debug, Default)]
struct State {
    server: Option<Open>,
    /// How many have still to end the server span: the request, and other instrumentation that started it.
    owners: u8,
    children: Vec<Option<Open>>,
    vacant: Vec<usize>,
    unsampled: Unsampled,
    kept: Kept,
    /// Unsampled spans go in the recorder too.
    old: bool,
    /// From this time on, the open spans are the note's to end.
    interrupted: Option<SystemTime>,
    /// Children that a panic closed, and when. They are the note's too, unless the handler catches it.
    unwound: Vec<(usize, SystemTime)>,
    /// A note that waits for the server span's end.
    slow: Option<Box<Note>>,
}

#[derive(Debug)]
pub(super) struct RequestSpans {
    context: SpanContext,
    parent: SpanId,
    job: bool,
    processor: Cow<'static, Processor>,
    state: SpinLock<State>,
}

/// Server spans that other instrumentation started, until the layer inside it adopts them.
static OFFERED: Mutex<BTreeMap<[u8; 8], Weak<RequestSpans>>> = Mutex::new(BTreeMap::new());

impl RequestSpans {
    #[inline(always)]
    pub(super) fn new(
        context: SpanContext,
        parent: SpanId,
        server: Option<Open>,
        processor: Cow<'static, Processor>,
        job: bool,
    ) -> Arc<Self> {
        let state = SpinLock::new(State { server, owners: 1, ..State::default() });
        Arc::new(Self { context, parent, job, processor, state })
    }

    /// The server span's.
    pub(super) fn context(&self) -> &SpanContext {
        &self.context
    }

    pub(super) fn parent(&self) -> SpanId {
        self.parent
    }

    pub(super) fn is_job(&self) -> bool {
        self.job
    }

    pub(super) fn offer(self: &Arc<Self>) {
        OFFERED.lock().insert(self.context.span_id().to_bytes(), Arc::downgrade(self));
    }

    /// The offered spans whose server span is `id`. Only the first caller gets them, and must end them too.
    pub(super) fn adopt(id: SpanId) -> Option<Arc<Self>> {
        let spans = OFFERED.lock().remove(&id.to_bytes())?.upgrade()?;
        spans.state.lock().owners += 1;
        Some(spans)
    }

    /// The instrumentation that offered the server span has ended it.
    pub(super) fn release(&self, at: SystemTime) {
        OFFERED.lock().remove(&self.context.span_id().to_bytes());
        self.end_server(at, |_| {});
    }

    /// Whether the server span has not ended.
    pub(super) fn is_open(&self) -> bool {
        self.state.lock().server.is_some()
    }

    pub(super) fn change_server(&self, change: impl FnOnce(&mut Recording)) {
        if let Some(server) = &mut self.state.lock().server {
            change(&mut server.recording);
        }
    }

    /// False if the span has ended.
    pub(super) fn change_child(&self, index: usize, change: impl FnOnce(&mut Recording)) -> bool {
        let mut state = self.state.lock();
        state.children.get_mut(index).and_then(Option::as_mut).map(|it| change(&mut it.recording)).is_some()
    }

    /// Returns the child's index. A child that started after the request was interrupted is given back.
    pub(super) fn add_child(
        &self,
        mut child: Open,
        started: Option<SystemTime>,
    ) -> Result<usize, Option<Recording>> {
        let mut state = self.state.lock();
        if let Some(at) = state.interrupted {
            drop(state);
            // A `tracing` span reaches the tracer when it is first entered or closed, which may be now.
            if started.is_none_or(|started| started >= at) {
                return Err(Some(child.recording));
            }
            if let Some(mut span) = self.end_for_note(child.recording, at) {
                noted::interrupt(&mut span, at);
                let span = EncodedSpan::of(&span, &Limits::NONE);
                if child.sampled { self.processor.push(&span) } else { self.keep(&span) }
            }
            return Err(None);
        }
        if state.old {
            child.ensure_recorded(&self.processor);
        }
        if let Some(index) = state.vacant.pop() {
            state.children[index] = Some(child);
            return Ok(index);
        }
        state.children.push(Some(child));
        Ok(state.children.len() - 1)
    }

    pub(super) fn end_child(&self, index: usize, at: SystemTime) {
        let mut state = self.state.lock();
        if state.interrupted.is_some() {
            return;
        }
        let Some(child) = state.children.get_mut(index).and_then(Option::take) else { return };
        // Spans mostly close in the reverse of the order they opened in.
        if index + 1 == state.children.len() {
            state.children.pop();
        } else {
            state.vacant.push(index);
        }
        drop(state);
        if child.sampled {
            // At once, because the queue is in the recorder and the worker may die at any moment.
            child.recording.export(at, &self.processor);
        } else if let Some(span) = child.recording.end(at, &self.processor) {
            self.keep(&span);
        }
    }

    pub(super) fn unwind_child(&self, index: usize, at: SystemTime) {
        self.state.lock().unwound.push((index, at));
    }

    /// Takes an unsampled span that has ended.
    fn keep(&self, span: &EncodedSpan<'_>) {
        let too_large = (span.record().len() > kept::LARGEST).then(|| span.decode()).flatten();
        let short = too_large.map(|span| EncodedSpan::of(&span, &SHORT_VALUES));
        let mut state = self.state.lock();
        match state.unsampled {
            Unsampled::Keep => state.kept.push(short.as_ref().unwrap_or(span).record()),
            Unsampled::Export => {
                drop(state);
                self.processor.push(span);
            }
            Unsampled::Drop => {}
        }
    }

    /// Puts the open spans in the recorder, and from now on those that open later.
    pub(super) fn checkpoint(&self) {
        let state = &mut *self.state.lock();
        if !state.old && state.server.is_some() {
            state.old = true;
            for open in state.children.iter_mut().flatten().chain(&mut state.server) {
                open.ensure_recorded(&self.processor);
            }
        }
    }

    pub(super) fn interrupt(&self) {
        self.state.lock().interrupted.get_or_insert_with(SystemTime::now);
    }

    /// Ends the server span of a request that was not interrupted, if the caller is its last owner.
    #[inline]
    pub(super) fn end_server(&self, at: SystemTime, last_change: impl FnOnce(&mut Recording)) {
        let mut state = self.state.lock();
        state.owners = state.owners.saturating_sub(1);
        if state.owners > 0 || state.interrupted.is_some() {
            return;
        }
        let Some(mut server) = state.server.take() else { return };
        let (slow, unwound) = (state.slow.take(), mem::take(&mut state.unwound));
        if slow.is_none() {
            state.drop_unsampled();
        }
        drop(state);

        // The handler has caught the panic that closed these.
        for (index, at) in unwound {
            self.end_child(index, at);
        }
        last_change(&mut server.recording);
        if let Some(slow) = slow {
            let mut span = noted::server_span(&slow, self.end_for_note(server.recording, at));
            span.end_time = at;
            self.processor.push_note(self.processor.resource(), &span);
        } else if server.sampled {
            server.recording.export(at, &self.processor);
        } else {
            server.recording.discard(at);
        }
    }

    /// Ends the server span, and exports nothing of it.
    pub(super) fn discard(&self) {
        let mut state = self.state.lock();
        state.drop_unsampled();
        let server = state.server.take();
        drop(state);
        if let Some(server) = server {
            server.recording.discard(SystemTime::now());
        }
    }

    /// Exports the kept spans, and every other when it ends. The note waits for the server span's end.
    pub(super) fn note_slow(&self, note: &mut Note) {
        self.export_kept(note);
        let slow = Box::new(note.clone());
        self.state.lock().slow = Some(slow);
        self.checkpoint();
    }

    /// Ends every open span, with the note on the server span. Unless it is `forced`, the sampler decides.
    pub(super) fn note_end(&self, note: &mut Note, forced: bool, last_change: impl FnOnce(&mut Recording)) {
        let mut state = self.state.lock();
        state.interrupted.get_or_insert(note.at);
        let (mut server, children, slow) =
            (state.server.take(), mem::take(&mut state.children), state.slow.take());
        let forced = forced || slow.is_some();
        if !forced {
            state.drop_unsampled();
        }
        drop(state);
        if forced {
            self.export_kept(note);
        }

        let export = |span: &SpanData| match forced {
            true => self.processor.push_note(self.processor.resource(), span),
            false => self.processor.push(&EncodedSpan::of(span, self.processor.limits())),
        };
        let mut open = Vec::new();
        for child in children.into_iter().flatten() {
            let Some(mut span) = self.end_for_note(child.recording, note.at) else { continue };
            if forced || child.sampled {
                noted::interrupt(&mut span, note.at);
                export(&span);
            }
            open.push((span.start_time, span.name.into_owned()));
        }
        open.sort();
        note.open_spans = open.into_iter().map(|(_, name)| name).collect();

        let _record = server.as_mut().and_then(|server| server.record.take());
        let mut span = server.and_then(|mut server| {
            last_change(&mut server.recording);
            self.end_for_note(server.recording, note.at)
        });
        if forced || self.context.is_sampled() {
            if let Some(slow) = slow {
                span = Some(noted::server_span(&slow, span));
            }
            export(&noted::server_span(note, span));
        }
    }

    fn export_kept(&self, note: &mut Note) {
        let mut state = self.state.lock();
        state.unsampled = Unsampled::Export;
        note.spans_left_out = state.kept.left_out();
        let records = state.kept.take();
        drop(state);
        self.processor.push_records(self.processor.resource(), &records, true);
    }

    /// Ends a span that a note is to change.
    fn end_for_note(&self, recording: Recording, at: SystemTime) -> Option<SpanData> {
        recording.end(at, &self.processor)?.decode()
    }
}

impl State {
    /// A task that outlives the request may hold on to this state, but not to what was kept for a note.
    fn drop_unsampled(&mut self) {
        self.unsampled = Unsampled::Drop;
        self.kept = Kept::default();
        if mem::take(&mut self.old) {
            for child in self.children.iter_mut().flatten().filter(|child| !child.sampled) {
                child.record = None;
            }
        }
    }
}
