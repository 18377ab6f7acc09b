//! Spans to and from OTLP protobuf.
//!
//! A span is encoded once, as it grows, and its bytes are copied into a request as they are. That works
//! because the fields of a protobuf message may be concatenated in any order.

mod decode;
mod encode;
mod fields;
mod shorten;
mod span;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    decode::{decode_request, decode_resource, decode_span},
    encode::{encode_request, encode_resource, encode_scope},
    shorten::shorten,
    span::{EncodedSpan, Limits},
};
