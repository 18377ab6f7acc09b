//! An open span's fields, cut to fit a cell of the recorder.

use super::{
    fields::{self, Field, Limit},
    span::{ATTRIBUTE, DROPPED_ATTRIBUTES, NAME},
};

/// The ids, the kind, the start and the flags.
const ESSENTIAL: [u8; 6] = [1, 2, 4, 6, 7, 16];
/// Attributes are left out sooner than cut shorter than this.
const SHORTEST_VALUE: usize = 64;
/// The same for the name, which matters more.
const SHORTEST_NAME: usize = 128;
/// The most that the count of dropped attributes takes, and the key and the length of the name.
const COUNT_LEN: usize = 6;
const NAME_HEADER_LEN: usize = 3;

/// The essential fields of `span`, and as much of its name and attributes as fits in `room` bytes. Attributes
/// whose keys are in `redundant` are not wanted.
///
/// The longest strings are cut first, so that one long value doesn't push out those after it. Attributes
/// that still don't fit are left out and counted.
pub(crate) fn shorten(span: &[u8], redundant: &[&str], room: usize) -> Vec<u8> {
    let (mut out, mut name, mut attributes) = (Vec::with_capacity(span.len().min(room)), "", Vec::new());
    for field in fields::read(span) {
        match field.number {
            NAME => name = str::from_utf8(field.content).unwrap_or_default(),
            ATTRIBUTE if redundant.iter().all(|key| key.as_bytes() != field.attribute_key()) => {
                attributes.push(field)
            }
            number if ESSENTIAL.contains(&number) => out.extend_from_slice(field.whole),
            _ => {}
        }
    }
    let essential = out.len();

    let mut longest = room;
    loop {
        fields::text(NAME, Limit::Bytes(longest.max(SHORTEST_NAME)).cut(name), &mut out);
        if out.len() <= room && attributes.iter().all(|it| append_within(it, longest, room, &mut out)) {
            return out;
        }
        out.truncate(essential);
        if longest <= SHORTEST_VALUE {
            break;
        }
        longest = (longest / 2).max(SHORTEST_VALUE);
    }

    let end = room.saturating_sub(COUNT_LEN);
    let name_room = end.saturating_sub(essential + NAME_HEADER_LEN).min(SHORTEST_NAME);
    fields::text(NAME, Limit::Bytes(name_room).cut(name), &mut out);
    let left_out = attributes.iter().filter(|it| !append_within(it, longest, end, &mut out)).count();
    fields::uint32(DROPPED_ATTRIBUTES, left_out as u32, &mut out);
    out
}

/// Appends an attribute with its string cut to `longest` bytes, unless that would take `out` past `end`.
fn append_within(attribute: &Field<'_>, longest: usize, end: usize, out: &mut Vec<u8>) -> bool {
    let before = out.len();
    match (attribute.whole.len() > longest).then(|| attribute.text_attribute()).flatten() {
        Some((key, text)) => fields::text_attribute(ATTRIBUTE, key, Limit::Bytes(longest).cut(text), out),
        None => out.extend_from_slice(attribute.whole),
    }
    let fits = out.len() <= end;
    if !fits {
        out.truncate(before);
    }
    fits
}
