//! Spans to and from OTLP protobuf.
//!
//! A span is encoded on the thread that ends it, and its bytes are copied into a request as
//! they are. That works because the fields of a protobuf message may be concatenated in any order.

mod decode;
mod encode;
mod fields;
#[cfg(test)]
mod tests;

pub(crate) use self::decode::{decode_resource, decode_span};
pub(crate) use self::{
    decode::decode_request,
    encode::{
        IDS_LEN, drop_repeats, encode_ids, encode_opening, encode_request, encode_resource, encode_scope,
        encode_span,
    },
};
