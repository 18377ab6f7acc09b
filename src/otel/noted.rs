//! A note as span data: the same for a sampled request, an unsampled one and a dead worker's.

use std::time::SystemTime;

use opentelemetry::{
    KeyValue,
    trace::{Event, Link, SpanContext, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};
use opentelemetry_semantic_conventions::attribute as key;

use super::conventions::{self, Identity, rpc};
use crate::note::{Cause, Note};

/// Other instrumentation puts a query in these.
const PRIVATE: [&str; 4] = [key::URL_QUERY, key::URL_FULL, "http.url", "http.target"];

/// The server span with the note on it. `recorded` is what the SDK or the recorder had of that span.
pub(super) fn server_span(note: &Note, recorded: Option<SpanData>) -> SpanData {
    let identity = note.request.as_ref().map(Identity::of_request);
    let mut span = recorded.unwrap_or_else(|| blank(note, identity));
    span.span_context = sampled(&span.span_context);

    // Of two with the same key the last is exported: the note's, then the span's own, then the request's.
    let mut attributes = Vec::with_capacity(span.attributes.len() + 20);
    if let Some(identity) = identity {
        identity.add_attributes(&mut attributes);
    }
    if let Some(id) = note.request.as_ref().and_then(|request| request.id.as_ref()) {
        conventions::add_request_id(id.as_bytes(), &mut attributes);
    }
    // A note names its request by the route, which the limit on values may have cut in the span.
    let route = note.request.as_ref().and_then(|request| request.route.as_deref());
    let is_cut_route = |it: &KeyValue| {
        matches!(identity, Some(Identity::Http { route: Some(_), .. }))
            && it.key.as_str() == key::HTTP_ROUTE
            && route.is_some_and(|route| route.starts_with(&*it.value.as_str()))
    };
    attributes.extend(
        span.attributes.drain(..).filter(|it| !PRIVATE.contains(&it.key.as_str()) && !is_cut_route(it)),
    );
    if note.spans_left_out > 0 {
        attributes.push(KeyValue::new("lastwords.spans_left_out", note.spans_left_out as i64));
    }
    if note.cause == Cause::Slow {
        attributes.push(KeyValue::new("lastwords.slow", true));
    } else {
        add_attributes(note, &mut attributes);
        match (identity, note.status) {
            (Some(Identity::Http { .. }), Some(status)) => {
                attributes.push(KeyValue::new(key::HTTP_RESPONSE_STATUS_CODE, i64::from(status.as_u16())));
            }
            (Some(Identity::Rpc { method }), _) => {
                let call = rpc::Ending::of_note(method, note);
                // The request's record may have less of a long path than the span's name.
                if !call.is_known() && span.name.starts_with(method) {
                    span.name = rpc::SYSTEM.into();
                }
                attributes.extend(call.attributes(method));
            }
            _ => {}
        }
    }
    span.attributes = attributes;

    span.events.events.push(event(note));
    add_neighbours(note, &mut span);
    if note.cause != Cause::Slow {
        span.end_time = note.at.max(span.start_time);
        span.status =
            if note.cause == Cause::Cancelled { Status::Unset } else { Status::error(note.summary()) };
    }
    span
}

pub(super) fn sampled(context: &SpanContext) -> SpanContext {
    let flags = context.trace_flags().with_sampled(true);
    SpanContext::new(context.trace_id(), context.span_id(), flags, false, context.trace_state().clone())
}

/// Marks a child span that was open when its request ended.
pub(super) fn interrupt(span: &mut SpanData, at: SystemTime) {
    span.span_context = sampled(&span.span_context);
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
        span_kind: identity.map_or(SpanKind::Internal, Identity::kind),
        name: match identity {
            Some(identity) => identity.name(),
            None if note.cause == Cause::WorkerDied => "worker died".into(),
            None => "worker stuck".into(),
        },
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

fn add_attributes(note: &Note, attributes: &mut Vec<KeyValue>) {
    attributes.push(KeyValue::new(key::ERROR_TYPE, note.cause.as_str()));
    attributes.push(KeyValue::new("lastwords.worker.index", note.worker_index as i64));
    if let Some(exit) = &note.worker_exit {
        attributes.push(KeyValue::new("lastwords.worker.exit", exit.clone()));
        attributes.push(KeyValue::new("lastwords.running", note.blocked));
    } else {
        attributes.push(KeyValue::new("lastwords.blocked", note.blocked));
    }
    if let Some(bytes) = note.worker_memory {
        attributes.push(KeyValue::new("lastwords.worker.memory", bytes as i64));
    }
    if note.cause == Cause::Timeout && note.worker_exit.is_none() {
        attributes.push(KeyValue::new("lastwords.timeout.count", note.count as i64));
        attributes.push(KeyValue::new("lastwords.timeout.counted", note.counted));
    }
    attributes
        .extend(note.budget.map(|budget| KeyValue::new("lastwords.timeout.budget", budget.as_secs_f64())));
    attributes.extend(note.wait.map(|wait| KeyValue::new("lastwords.wait", wait.as_secs_f64())));
    add_location(note, attributes);
}

fn add_location(note: &Note, attributes: &mut Vec<KeyValue>) {
    attributes.extend(note.waiting_on().map(|on| KeyValue::new("lastwords.waiting_on", on.as_str())));
    let Some(frame) = note.location() else { return };
    attributes.extend(frame.file.clone().map(|file| KeyValue::new(key::CODE_FILE_PATH, file)));
    attributes.extend(frame.line.map(|line| KeyValue::new(key::CODE_LINE_NUMBER, i64::from(line))));
    if !frame.function.is_empty() {
        attributes.push(KeyValue::new(key::CODE_FUNCTION_NAME, frame.function.clone()));
    }
}

/// An event that lists who else was in the worker, and links to their traces.
fn add_neighbours(note: &Note, span: &mut SpanData) {
    if note.neighbours.is_empty() {
        return;
    }
    let list = KeyValue::new("lastwords.neighbours", note.neighbour_lines().join("\n"));
    span.events.events.push(Event::new("lastwords.neighbours", note.at, vec![list], 0));
    for group in &note.neighbours {
        for ids in group
            .traces
            .iter()
            .filter(|ids| ids.span != 0 && ids.span != note.ids().map_or(0, |own| own.span))
        {
            let context = SpanContext::new(
                ids.trace.into(),
                ids.span.into(),
                TraceFlags::default(),
                false,
                TraceState::NONE,
            );
            span.links.links.push(Link::new(
                context,
                vec![KeyValue::new("lastwords.neighbour", group.what.clone())],
                0,
            ));
        }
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
    if note.location().is_none() && note.stacks.is_empty() && !note.open_spans.is_empty() {
        stack = format!("{stack}\nopen spans: {}", note.open_spans.join(", ")).trim_start().to_owned();
    }
    let mut attributes = vec![
        KeyValue::new(key::EXCEPTION_TYPE, note.cause.as_str()),
        KeyValue::new(key::EXCEPTION_MESSAGE, note.summary()),
    ];
    attributes.extend((!stack.is_empty()).then(|| KeyValue::new(key::EXCEPTION_STACKTRACE, stack)));
    Event::new("exception", note.at, attributes, 0)
}
