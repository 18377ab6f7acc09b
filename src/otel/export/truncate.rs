//! Cutting a span that is too large to keep or to send, so that only its bulk is lost.

use std::{borrow::Cow, mem};

use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, KeyValue, any_value::Value},
    trace::v1::{Span, span::Event},
};
use prost::Message;

use crate::recorder::spans::{self, Record};

/// Values are cut down to this many bytes before whole attributes, events and links are dropped.
const SHORTEST: usize = 256;
/// The attributes that say which request it was and what became of it. They are dropped last.
const ESSENTIAL: [&str; 6] = ["lastwords.", "error.", "code.", "http.", "rpc.", "url."];
const MARK: &str = "lastwords.truncated";

/// A run of records, in which each of more than `limit` bytes has been cut to fit.
pub(super) fn records(run: &[u8], limit: usize) -> Cow<'_, [u8]> {
    if run.len() <= limit || spans::records(run).all(|record| record.len() <= limit) {
        return Cow::Borrowed(run);
    }
    let mut fitted = Vec::new();
    for record in spans::records(run) {
        let excess = record.len().saturating_sub(limit);
        let cut =
            if excess > 0 { cut_span(record.span, record.span.len().saturating_sub(excess)) } else { None };
        Record { span: cut.as_deref().unwrap_or(record.span), ..record }.append_to(&mut fitted);
    }
    Cow::Owned(fitted)
}

fn cut_span(encoded: &[u8], room: usize) -> Option<Vec<u8>> {
    let mut span = Span::decode(encoded).ok()?;
    span.attributes.retain(|attribute| attribute.key != MARK);
    let mark = AnyValue { value: Some(Value::BoolValue(true)) };
    span.attributes.insert(0, KeyValue { key: MARK.to_owned(), value: Some(mark), ..KeyValue::default() });
    span.attributes
        .sort_by_key(|attribute| !ESSENTIAL.iter().any(|prefix| attribute.key.starts_with(prefix)));

    // The note's event, with the stack, comes last. It keeps a share of the room whatever else is there.
    let mut note = span.events.pop_if(|event| event.name == "exception" || event.name == "lastwords.slow");
    if let Some(note) = &mut note {
        cut_values(&mut note.attributes, room / 4);
    }
    let room = room.saturating_sub(note.as_ref().map_or(0, |note| Event::encoded_len(note) + 8));

    let mut longest = room;
    while span.encoded_len() > room && longest > SHORTEST {
        longest = (longest / 2).max(SHORTEST);
        cut_texts(&mut span, longest);
    }
    while span.encoded_len() > room && drop_half(&mut span) {}
    span.events.extend(note);
    Some(span.encode_to_vec())
}

fn cut_texts(span: &mut Span, longest: usize) {
    cut_text(&mut span.name, longest);
    cut_values(&mut span.attributes, longest);
    if let Some(status) = &mut span.status {
        cut_text(&mut status.message, longest);
    }
    for event in &mut span.events {
        cut_text(&mut event.name, longest);
        cut_values(&mut event.attributes, longest);
    }
    for link in &mut span.links {
        cut_values(&mut link.attributes, longest);
    }
}

fn cut_values(attributes: &mut [KeyValue], longest: usize) {
    for value in attributes.iter_mut().filter_map(|attribute| attribute.value.as_mut()?.value.as_mut()) {
        match value {
            Value::StringValue(text) => cut_text(text, longest),
            Value::ArrayValue(array) => {
                while array.encoded_len() > longest {
                    array.values.truncate(array.values.len() / 2);
                }
            }
            _ => {}
        }
    }
}

fn cut_text(text: &mut String, longest: usize) {
    text.truncate(text.floor_char_boundary(longest));
}

/// Drops the older half of the events, or else half of the links or attributes. False if none are left.
fn drop_half(span: &mut Span) -> bool {
    let (events, links, attributes) = (span.events.len(), span.links.len(), span.attributes.len());
    let event_bytes: usize = span.events.iter().map(Message::encoded_len).sum();
    let attribute_bytes: usize = span.attributes.iter().map(Message::encoded_len).sum();
    if events > 0 && (event_bytes >= attribute_bytes || attributes == 0) {
        span.events = mem::take(&mut span.events).split_off(events.div_ceil(2));
        span.dropped_events_count += events.div_ceil(2) as u32;
    } else if links > 0 {
        span.links.truncate(links / 2);
        span.dropped_links_count += links.div_ceil(2) as u32;
    } else {
        span.attributes.truncate(attributes / 2);
        span.dropped_attributes_count += attributes.div_ceil(2) as u32;
    }
    events + links + attributes > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(key: &str, value: String) -> KeyValue {
        KeyValue {
            key: key.into(),
            value: Some(AnyValue { value: Some(Value::StringValue(value)) }),
            ..KeyValue::default()
        }
    }

    #[test]
    fn a_span_of_any_shape_is_cut_to_fit_and_keeps_its_note() {
        let attributes = vec![text("exception.stacktrace", "at line 7\n".repeat(300))];
        let note = Event { name: "exception".into(), attributes, ..Event::default() };
        for (count, len) in [(1, 2_500_000), (100, 9000), (20_000, 3)] {
            let bulk = || (0..count).map(|index| text(&format!("field.{index}"), "é".repeat(len)));
            let events = bulk().map(|field| Event { attributes: vec![field], ..Event::default() });
            let span = Span {
                attributes: bulk().chain([text("error.type", "timeout".into())]).collect(),
                events: events.chain([note.clone()]).collect(),
                ..Span::default()
            };
            let mut run = Vec::new();
            Record { scope: b"scope", span: &span.encode_to_vec() }.append_to(&mut run);

            let run = records(&run, 16_000);
            assert!(run.len() <= 16_000, "{} bytes of {count} fields", run.len());
            let cut = Span::decode(spans::records(&run).next().unwrap().span).unwrap();
            assert_eq!(cut.events.last(), Some(&note));
            assert_eq!(
                (&*cut.attributes[0].key, &cut.attributes[1]),
                (MARK, &text("error.type", "timeout".into()))
            );
            assert_eq!(cut.events.len() + cut.dropped_events_count as usize, count + 1);
            assert_eq!(cut.attributes.len() + cut.dropped_attributes_count as usize, count + 2);
        }
    }
}
