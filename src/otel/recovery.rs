//! The supervisor's export of what a worker left behind.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::UNIX_EPOCH,
};

use opentelemetry::trace::SpanId;

use super::{Processor, codec, noted};
use crate::{
    recorder::{
        recovery::Recovered,
        spans::{self, LossRecord},
    },
    util::log,
};

/// Queues the worker's finished spans as they are, and its open ones as ended by its death. Takes out
/// of `recovered` the notes of requests that turn out to have finished, and names the others' open spans.
pub(super) fn export(recovered: &mut Recovered, processor: &Processor) {
    let resource: Arc<[u8]> = match codec::decode_resource(&recovered.resource) {
        Some(_) if !recovered.resource.is_empty() => recovered.resource.share(),
        _ => processor.resource().clone(),
    };
    let mut finished = HashSet::new();
    for (records, note) in &recovered.finished {
        // One damaged span would make the collector refuse its whole batch.
        for (record, span) in
            spans::records(records).filter_map(|it| Some((it, codec::decode_span(it.scope, it.span)?)))
        {
            finished.insert(span.span_context.span_id());
            processor.push_record(&resource, record, *note);
        }
    }
    let records = recovered.finished.iter().flat_map(|(records, _)| spans::records(records));
    if let Some(lost) = records.into_iter().find_map(LossRecord::read) {
        log::warn(format!(
            "that worker lost {lost} spans, which it could not report in lastwords.spans.lost"
        ));
        processor.add_lost_by_worker(lost);
    }
    let mut open = HashMap::new();
    for record in recovered.cells.iter().flat_map(|cell| spans::records(cell)) {
        let Some(span) = codec::decode_span(record.scope, record.span) else { continue };
        if span.end_time == UNIX_EPOCH {
            open.insert(span.span_context.span_id(), span);
        } else if finished.insert(span.span_context.span_id()) {
            processor.push_record(&resource, record, false);
        }
    }
    open.retain(|id, _| !finished.contains(id));
    recovered.notes.retain(|note| note.ids().is_none_or(|ids| !finished.contains(&ids.span.into())));

    let mut children: HashMap<SpanId, Vec<SpanId>> = HashMap::new();
    for (id, span) in &open {
        children.entry(span.parent_span_id).or_default().push(*id);
    }
    for note in &mut recovered.notes {
        let server = note.ids().map_or(SpanId::INVALID, |ids| ids.span.into());
        let mut parents = Vec::from_iter((server != SpanId::INVALID).then_some(server));
        while let Some(parent) = parents.pop() {
            let ids = children.remove(&parent).unwrap_or_default();
            note.open_spans.extend(ids.iter().filter_map(|id| Some(open.get(id)?.name.to_string())));
            parents.extend(ids);
        }
        processor.push_note(&resource, &noted::server_span(note, open.remove(&server)));
    }
    for mut span in open.into_values() {
        noted::interrupt(&mut span, recovered.at);
        processor.push_note(&resource, &span);
    }
    processor.hurry();
}

#[cfg(test)]
mod tests;
