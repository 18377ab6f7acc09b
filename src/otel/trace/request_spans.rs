//! A server span and its open descendants, held where another thread can end them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::SystemTime,
};

use opentelemetry::{
    Context,
    trace::{Span as _, SpanBuilder, SpanContext, SpanId, Tracer as _},
};
use opentelemetry_sdk::trace::{SdkTracer, Span, SpanData};

use crate::{
    note::Note,
    otel::{Processor, noted},
    recorder::spans::Cell,
    util::sync::{Mutex, SpinLock},
};

/// A span that has not ended, and its record for the supervisor.
#[derive(Debug)]
pub(super) struct Open {
    pub(super) span: Span,
    pub(super) cell: Option<Cell>,
}

impl Open {
    /// Boxed, because a span is some 350 bytes and is moved several times.
    #[inline(always)]
    pub(super) fn start(tracer: &SdkTracer, builder: SpanBuilder, parent: &Context) -> Box<Self> {
        Box::new(Self { span: tracer.build_with_context(builder, parent), cell: None })
    }

    /// The cell goes last, so that at every moment the recorder has the span open or finished.
    pub(super) fn end(mut self: Box<Self>, at: SystemTime) {
        self.span.end_with_timestamp(at);
    }

    /// Ends the span, and lets `export` have its data in place of the queue. `None` if it had none.
    pub(super) fn end_into(mut self: Box<Self>, at: SystemTime, export: impl FnOnce(Option<SpanData>)) {
        export(Processor::intercept(|| self.span.end_with_timestamp(at)));
    }
}

#[derive(Debug, Default)]
pub(super) struct Members {
    pub(super) server: Option<Box<Open>>,
    children: Vec<Option<Box<Open>>>,
    vacant: Vec<usize>,
    /// From this time on, the spans here are the note's to end.
    pub(super) interrupted: Option<SystemTime>,
    /// Children that a panic closed, and when. They are the note's too, unless the handler catches it.
    pub(super) unwound: Vec<(usize, SystemTime)>,
    /// Other instrumentation has set attributes on the server span too.
    pub(super) merged: bool,
    /// A note that waits for the server span's end.
    pub(super) slow: Option<Box<Note>>,
}

impl Members {
    /// Gives the child back if the request has been interrupted already.
    pub(super) fn add(&mut self, child: Box<Open>) -> Result<usize, (Box<Open>, SystemTime)> {
        if let Some(at) = self.interrupted {
            return Err((child, at));
        }
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.children.push(None);
            self.children.len() - 1
        });
        self.children[place] = Some(child);
        Ok(place)
    }

    pub(super) fn child(&mut self, place: usize) -> Option<&mut Open> {
        self.children.get_mut(place)?.as_deref_mut()
    }

    pub(super) fn remove(&mut self, place: usize) -> Option<Box<Open>> {
        let child = self.children.get_mut(place).filter(|_| self.interrupted.is_none())?.take()?;
        // Spans mostly close in the reverse of the order they opened in.
        if place + 1 == self.children.len() {
            self.children.pop();
        } else {
            self.vacant.push(place);
        }
        Some(child)
    }

    pub(super) fn take_children(&mut self) -> impl Iterator<Item = Box<Open>> + use<> {
        std::mem::take(&mut self.children).into_iter().flatten()
    }
}

#[derive(Debug)]
pub(super) struct RequestSpans {
    /// The server span's.
    pub(super) context: SpanContext,
    pub(super) parent: SpanId,
    pub(super) members: SpinLock<Members>,
}

/// Server spans that other instrumentation started, until the layer inside it adopts them.
static FOREIGN: Mutex<BTreeMap<[u8; 8], Weak<RequestSpans>>> = Mutex::new(BTreeMap::new());

impl RequestSpans {
    pub(super) fn new(server: Box<Open>, parent: SpanId) -> Arc<Self> {
        let context = server.span.span_context().clone();
        Arc::new(Self {
            context,
            parent,
            members: SpinLock::new(Members { server: Some(server), ..Members::default() }),
        })
    }

    pub(super) fn offer(self: &Arc<Self>) {
        FOREIGN.lock().insert(self.context.span_id().to_bytes(), Arc::downgrade(self));
    }

    /// The offered family whose server span is `id`. Only the first caller gets it.
    pub(super) fn claim(id: SpanId) -> Option<Arc<Self>> {
        FOREIGN.lock().remove(&id.to_bytes())?.upgrade()
    }

    /// Ends the children that were closed by a panic which the handler caught.
    pub(super) fn end_unwound(&self) {
        let mut members = self.members.lock();
        if members.unwound.is_empty() {
            return;
        }
        let unwound = std::mem::take(&mut members.unwound);
        let children: Vec<_> =
            unwound.into_iter().filter_map(|(place, at)| Some((members.remove(place)?, at))).collect();
        drop(members);
        children.into_iter().for_each(|(child, at)| child.end(at));
    }

    /// Ends the server span of a request that was not interrupted, after `last` has had its say.
    pub(super) fn end_server(&self, at: SystemTime, processor: &Processor, last: impl FnOnce(&mut Span)) {
        let mut members = self.members.lock();
        let (interrupted, merged, slow) =
            (members.interrupted.is_some(), members.merged, members.slow.take());
        let Some(mut server) = members.server.take_if(|_| !interrupted) else {
            members.slow = slow;
            return;
        };
        drop(members);
        last(&mut server.span);
        if !merged && slow.is_none() {
            return server.end(at);
        }
        server.end_into(at, |span| match (slow, span) {
            (Some(slow), span) => {
                let mut span = noted::server_span(&slow, span);
                span.end_time = at;
                processor.push_note(&span);
            }
            (None, Some(mut span)) if span.span_context.is_sampled() => {
                noted::drop_repeats(&mut span);
                processor.push(&span);
            }
            (None, _) => {}
        });
    }
}
