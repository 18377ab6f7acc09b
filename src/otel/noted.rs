//! A note as span data: the same for a sampled request, an unsampled one and a dead worker's.

use std::time::SystemTime;

use opentelemetry::{
    KeyValue,
    trace::{Event, SpanContext, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};
use opentelemetry_semantic_conventions::attribute as key;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::conventions::{self, Identity, Route};
use crate::note::{Cause, METHODS, Note};

/// Other instrumentation puts a query in these.
const PRIVATE: [&str; 4] = [key::URL_QUERY, key::URL_FULL, "http.url", "http.target"];

/// The server span with the note on it. `recorded` is what the SDK or the recorder had of that span.
pub(super) fn server_span(note: &Note, recorded: Option<SpanData>) -> SpanData {
    let identity = note.request.as_ref().map(|request| Identity {
        method: METHODS.iter().position(|method| *method == request.method).unwrap_or(0),
        route: request.route.as_deref().and_then(Route::of),
        path: &request.path,
        grpc: request.grpc,
    });
    let mut span = recorded.unwrap_or_else(|| blank(note, identity));
    let context = &span.span_context;
    let flags = context.trace_flags().with_sampled(true);
    span.span_context =
        SpanContext::new(context.trace_id(), context.span_id(), flags, false, context.trace_state().clone());

    // Of two with the same key the first stays: the note's, then the span's own, then the card's.
    let mut attributes = if note.cause == Cause::Slow {
        vec![KeyValue::new("lastwords.slow", true)]
    } else {
        attributes(note)
    };
    attributes.append(&mut span.attributes);
    identity.iter().for_each(|identity| identity.add_attributes(&mut attributes));
    attributes.extend(
        note.request
            .as_ref()
            .and_then(|request| Some(KeyValue::new(conventions::REQUEST_ID, request.id.clone()?))),
    );
    attributes.retain(|attribute| !PRIVATE.contains(&attribute.key.as_str()));
    span.attributes = attributes;
    drop_repeats(&mut span);

    span.events.events.push(event(note));
    if note.cause != Cause::Slow {
        span.end_time = note.at.max(span.start_time);
        span.status =
            if note.cause == Cause::Cancelled { Status::Unset } else { Status::error(note.summary()) };
    }
    span
}

pub(super) fn drop_repeats(span: &mut SpanData) {
    let mut seen = FxHashSet::with_capacity_and_hasher(span.attributes.len(), FxBuildHasher);
    span.attributes.retain(|attribute| seen.insert(attribute.key.clone()));
}

/// Marks a child span that was open when its request ended.
pub(super) fn interrupt(span: &mut SpanData, at: SystemTime) {
    span.end_time = at.max(span.start_time);
    span.status = Status::error("interrupted");
    span.attributes.push(KeyValue::new("lastwords.interrupted", true));
}

fn blank(note: &Note, identity: Option<Identity<'_>>) -> SpanData {
    let (ids, random) = (note.ids(), RandomIdGenerator::default());
    let trace_id = ids.map_or_else(|| random.new_trace_id(), |ids| ids.trace.into());
    let span_id = ids.filter(|ids| ids.span != 0).map_or_else(|| random.new_span_id(), |ids| ids.span.into());
    let parent = ids.map_or(0, |ids| ids.parent);
    SpanData {
        span_context: SpanContext::new(trace_id, span_id, TraceFlags::SAMPLED, false, TraceState::NONE),
        parent_span_id: parent.into(),
        parent_span_is_remote: parent != 0,
        span_kind: if identity.is_some() { SpanKind::Server } else { SpanKind::Internal },
        name: identity.map_or("worker stuck".into(), |identity| identity.name()),
        start_time: note.at.checked_sub(note.elapsed).unwrap_or(note.at),
        end_time: note.at,
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: Status::Unset,
        instrumentation_scope: conventions::scope(),
    }
}

fn attributes(note: &Note) -> Vec<KeyValue> {
    let mut attributes = Vec::with_capacity(24);
    attributes.push(KeyValue::new(key::ERROR_TYPE, note.cause.as_str()));
    attributes.push(KeyValue::new("lastwords.worker.index", note.worker_index as i64));
    if let Some(exit) = &note.worker_exit {
        attributes.push(KeyValue::new("lastwords.worker.exit", exit.clone()));
        attributes.push(KeyValue::new("lastwords.running", note.blocked));
    } else {
        attributes.push(KeyValue::new("lastwords.blocked", note.blocked));
    }
    if note.cause == Cause::Timeout && note.worker_exit.is_none() {
        attributes.push(KeyValue::new("lastwords.timeout.count", note.count as i64));
        attributes.push(KeyValue::new("lastwords.timeout.counted", note.counted));
    }
    attributes
        .extend(note.budget.map(|budget| KeyValue::new("lastwords.timeout.budget", budget.as_secs_f64())));
    attributes.extend(note.wait.map(|wait| KeyValue::new("lastwords.wait", wait.as_secs_f64())));
    if note.request.as_ref().is_some_and(|request| request.grpc) {
        attributes.push(KeyValue::new(
            key::RPC_RESPONSE_STATUS_CODE,
            conventions::grpc_code(note.cause.grpc_status()),
        ));
    } else if let Some(status) = note.status {
        attributes.push(KeyValue::new(key::HTTP_RESPONSE_STATUS_CODE, i64::from(status.as_u16())));
    }
    add_location(note, &mut attributes);
    attributes
}

fn add_location(note: &Note, attributes: &mut Vec<KeyValue>) {
    let Some(frame) = note.location() else { return };
    attributes.extend(frame.file.clone().map(|file| KeyValue::new(key::CODE_FILE_PATH, file)));
    attributes.extend(frame.line.map(|line| KeyValue::new(key::CODE_LINE_NUMBER, i64::from(line))));
    if !frame.function.is_empty() {
        attributes.push(KeyValue::new(key::CODE_FUNCTION_NAME, frame.function.clone()));
    }
}

fn event(note: &Note) -> Event {
    let mut stack = note.stack_text();
    if note.cause == Cause::Slow {
        let mut attributes = vec![
            KeyValue::new(key::CODE_STACKTRACE, stack),
            KeyValue::new("lastwords.blocked", note.blocked),
        ];
        add_location(note, &mut attributes);
        return Event::new("lastwords.slow", note.at, attributes, 0);
    }
    if note.stacks.is_empty() && !note.open_spans.is_empty() {
        stack = format!("{stack}\nopen spans: {}", note.open_spans.join(", ")).trim_start().to_owned();
    }
    let mut attributes = vec![
        KeyValue::new(key::EXCEPTION_TYPE, note.cause.as_str()),
        KeyValue::new(key::EXCEPTION_MESSAGE, note.summary()),
    ];
    attributes.extend((!stack.is_empty()).then(|| KeyValue::new(key::EXCEPTION_STACKTRACE, stack)));
    Event::new("exception", note.at, attributes, 0)
}
