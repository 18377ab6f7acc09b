//! What goes to the collector.

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::{
    HeaderValue, Method, Request,
    header::{CONTENT_ENCODING, CONTENT_TYPE, TE, USER_AGENT},
};
use http_body_util::Full;

use super::config::{Config, Protocol};

/// A gRPC message starts with a flag for compression and four bytes of length.
pub(super) const GRPC_PREFIX: usize = 5;

const AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));

/// The message as it goes on the wire: compressed and framed as the endpoint wants it.
pub(super) fn payload(config: &Config, message: Bytes) -> Bytes {
    let message = if config.gzip { gzip(&message) } else { message };
    match config.protocol {
        Protocol::Http => message,
        Protocol::Grpc => {
            let len = u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes();
            [&[u8::from(config.gzip)][..], &len, &message].concat().into()
        }
    }
}

fn gzip(message: &[u8]) -> Bytes {
    // The fastest level, since the export shares its cores with the requests.
    let mut encoder = GzEncoder::new(Vec::with_capacity(message.len() / 4), Compression::fast());
    encoder.write_all(message).and_then(|()| encoder.finish()).expect("writing to a Vec cannot fail").into()
}

pub(super) fn build(config: &Config, payload: Bytes) -> Request<Full<Bytes>> {
    let mut request = Request::new(Full::new(payload));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = config.uri.clone();
    let headers = request.headers_mut();
    headers.clone_from(&config.headers);
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
    let gzip = HeaderValue::from_static("gzip");
    match config.protocol {
        Protocol::Http => {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
            if config.gzip {
                headers.insert(CONTENT_ENCODING, gzip);
            }
        }
        Protocol::Grpc => {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert(TE, HeaderValue::from_static("trailers"));
            if config.gzip {
                headers.insert("grpc-encoding", gzip.clone());
                headers.insert("grpc-accept-encoding", gzip);
            }
        }
    }
    request
}
