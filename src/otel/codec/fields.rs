//! Appending single protobuf fields, and finding them again. Each `number` is a field number from the OTLP `.proto` files.

use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry::{Array, Value};
use prost::{decode_length_delimiter, encode_length_delimiter, length_delimiter_len};

#[derive(Clone, Copy)]
enum WireType {
    Varint = 0,
    SixtyFourBit = 1,
    LengthDelimited = 2,
    ThirtyTwoBit = 5,
}

/// Lengths and numbers below this take one byte.
const SHORT: usize = 0x80;

/// How long a string value may be.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    None,
    Chars(usize),
    Bytes(usize),
}

impl Limit {
    #[inline(always)]
    pub(super) fn cut(self, text: &str) -> &str {
        match self {
            Self::Chars(most) if text.len() > most => {
                text.char_indices().nth(most).map_or(text, |(end, _)| &text[..end])
            }
            Self::Bytes(most) if text.len() > most => &text[..text.floor_char_boundary(most)],
            _ => text,
        }
    }
}

/// The key of a field numbered below 16, which takes one byte.
#[inline]
const fn key(number: u8, wire_type: WireType) -> u8 {
    debug_assert!(number < 16);
    number << 3 | wire_type as u8
}

#[inline]
const fn delimited(number: u8) -> u8 {
    key(number, WireType::LengthDelimited)
}

/// The size of a length-delimited field with `len` bytes of content.
pub(super) fn delimited_len(len: usize) -> usize {
    1 + length_delimiter_len(len) + len
}

#[inline(always)]
fn key_and_varint(key: u8, value: u64, out: &mut Vec<u8>) {
    if value < SHORT as u64 {
        out.extend_from_slice(&[key, value as u8]);
    } else {
        out.push(key);
        bare_varint(value, out);
    }
}

#[inline]
fn bare_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= SHORT as u64 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// The start of a length-delimited field whose length is known.
#[inline(always)]
pub(super) fn header(number: u8, len: usize, out: &mut Vec<u8>) {
    key_and_varint(delimited(number), len as u64, out);
}

#[inline(always)]
pub(super) fn bytes(number: u8, content: &[u8], out: &mut Vec<u8>) {
    header(number, content.len(), out);
    out.extend_from_slice(content);
}

/// A string, left out if it is empty.
#[inline]
pub(super) fn text(number: u8, text: &str, out: &mut Vec<u8>) {
    if !text.is_empty() {
        bytes(number, text.as_bytes(), out);
    }
}

#[inline(always)]
fn varint(number: u8, value: u64, out: &mut Vec<u8>) {
    key_and_varint(key(number, WireType::Varint), value, out);
}

/// A count or an enum, left out if it is zero.
#[inline]
pub(super) fn uint32(number: u8, value: u32, out: &mut Vec<u8>) {
    if value != 0 {
        varint(number, value.into(), out);
    }
}

#[inline]
pub(super) fn fixed32(number: u8, value: u32, out: &mut Vec<u8>) {
    bare_varint(u64::from(number) << 3 | WireType::ThirtyTwoBit as u64, out);
    out.extend_from_slice(&value.to_le_bytes());
}

#[inline]
fn fixed64(number: u8, value: u64, out: &mut Vec<u8>) {
    let mut field = [key(number, WireType::SixtyFourBit); 9];
    field[1..].copy_from_slice(&value.to_le_bytes());
    out.extend_from_slice(&field);
}

/// Nanoseconds since the epoch, clamped to what OTLP can hold.
#[inline]
pub(super) fn time(number: u8, time: SystemTime, out: &mut Vec<u8>) {
    let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    fixed64(number, nanos.try_into().unwrap_or(u64::MAX), out);
}

/// A nested message. Its length is filled in afterwards, which saves a pass to measure it.
#[inline]
pub(super) fn message(number: u8, out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[delimited(number), 0]);
    let start = out.len();
    content(out);
    match out.len() - start {
        len @ ..SHORT => out[start - 1] = len as u8,
        len => widen_length(start, len, out),
    }
}

/// Moves the content along, to make room for a length of more than one byte.
fn widen_length(start: usize, len: usize, out: &mut Vec<u8>) {
    let extra = length_delimiter_len(len) - 1;
    out.resize(start + len + extra, 0);
    out.copy_within(start..start + len, start + extra);
    encode_length_delimiter(len, &mut &mut out[start - 1..start + extra]).expect("the room was just made");
}

/// A `KeyValue` whose value is a string.
#[inline(always)]
pub(super) fn text_attribute(number: u8, name: &str, string: &str, out: &mut Vec<u8>) {
    // Most are so short that all four lengths are single bytes, known up front.
    let len = name.len() + string.len() + 6;
    if len >= SHORT {
        return long_text_attribute(number, name, string, out);
    }
    out.extend_from_slice(&[delimited(number), len as u8, delimited(1), name.len() as u8]);
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(&[delimited(2), string.len() as u8 + 2, delimited(1), string.len() as u8]);
    out.extend_from_slice(string.as_bytes());
}

#[inline(never)]
fn long_text_attribute(number: u8, name: &str, string: &str, out: &mut Vec<u8>) {
    let value_len = delimited_len(string.len());
    header(number, delimited_len(name.len()) + delimited_len(value_len), out);
    bytes(1, name.as_bytes(), out);
    header(2, value_len, out);
    bytes(1, string.as_bytes(), out);
}

/// A `KeyValue`.
#[inline]
pub(super) fn attribute(number: u8, name: &str, value: &Value, limit: Limit, out: &mut Vec<u8>) {
    if let Value::String(string) = value {
        return text_attribute(number, name, limit.cut(string.as_str()), out);
    }
    if let Value::I64(value) = value
        && name.len() + 15 < SHORT
    {
        let varint_len = (64 - (value | 1).leading_zeros()).div_ceil(7) as u8;
        out.extend_from_slice(&[
            delimited(number),
            name.len() as u8 + varint_len + 5,
            delimited(1),
            name.len() as u8,
        ]);
        out.extend_from_slice(name.as_bytes());
        out.extend_from_slice(&[delimited(2), varint_len + 1, key(3, WireType::Varint)]);
        return bare_varint(value.cast_unsigned(), out);
    }
    any_attribute(number, name, value, limit, out);
}

#[inline(never)]
fn any_attribute(number: u8, name: &str, value: &Value, limit: Limit, out: &mut Vec<u8>) {
    message(number, out, |out| {
        bytes(1, name.as_bytes(), out);
        message(2, out, |out| any_value(value, limit, out));
    });
}

/// The content of an `AnyValue`. It is a `oneof`, so zero and the empty string are written too.
#[inline]
fn any_value(value: &Value, limit: Limit, out: &mut Vec<u8>) {
    match value {
        Value::String(value) => bytes(1, limit.cut(value.as_str()).as_bytes(), out),
        Value::Bool(value) => varint(2, u64::from(*value), out),
        Value::I64(value) => varint(3, value.cast_unsigned(), out),
        Value::F64(value) => fixed64(4, value.to_bits(), out),
        Value::Array(values) => message(5, out, |out| array(values, limit, out)),
        // A kind of value added to the API later still arrives, as text.
        other => bytes(1, limit.cut(&other.as_str()).as_bytes(), out),
    }
}

fn array(array: &Array, limit: Limit, out: &mut Vec<u8>) {
    fn each<T>(values: &[T], out: &mut Vec<u8>, write: impl Fn(&T, &mut Vec<u8>)) {
        for value in values {
            message(1, out, |out| write(value, out));
        }
    }
    match array {
        Array::String(all) => each(all, out, |one, out| bytes(1, limit.cut(one.as_str()).as_bytes(), out)),
        Array::Bool(all) => each(all, out, |one, out| varint(2, u64::from(*one), out)),
        Array::I64(all) => each(all, out, |one, out| varint(3, one.cast_unsigned(), out)),
        Array::F64(all) => each(all, out, |one, out| fixed64(4, one.to_bits(), out)),
        _ => {}
    }
}

/// A field that this module has written.
pub(super) struct Field<'a> {
    pub(super) number: u8,
    /// With its key and its length.
    pub(super) whole: &'a [u8],
    /// Empty for a varint.
    pub(super) content: &'a [u8],
}

impl<'a> Field<'a> {
    /// The key of a `KeyValue`.
    pub(super) fn attribute_key(&self) -> &'a [u8] {
        read(self.content).next().map_or(&[], |key| key.content)
    }

    /// The key and the value of a `KeyValue`, if that is a string.
    pub(super) fn text_attribute(&self) -> Option<(&'a str, &'a str)> {
        let string = read(read(self.content).nth(1)?.content).next().filter(|value| value.number == 1)?;
        Some((str::from_utf8(self.attribute_key()).ok()?, str::from_utf8(string.content).ok()?))
    }
}

/// The fields of a message.
pub(super) fn read(mut message: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::from_fn(move || {
        let mut rest = Some(message).filter(|rest| !rest.is_empty())?;
        let key = decode_length_delimiter(&mut rest).ok()?;
        let len = match key as u8 & 7 {
            wire if wire == WireType::LengthDelimited as u8 => decode_length_delimiter(&mut rest).ok()?,
            wire if wire == WireType::SixtyFourBit as u8 => 8,
            wire if wire == WireType::ThirtyTwoBit as u8 => 4,
            _ => decode_length_delimiter(&mut rest).map(|_| 0).ok()?,
        };
        let content = rest.split_off(..len)?;
        let whole = message.split_off(..message.len() - rest.len())?;
        Some(Field { number: (key >> 3) as u8, whole, content })
    })
}
