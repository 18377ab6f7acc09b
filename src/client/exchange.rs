//! One request, sent again for as long as the server provably has not processed it.

use std::future::poll_fn;

use h2::Reason;
use http::{
    Method, Response,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use tokio::sync::watch;

use super::{
    Error, ResponseBody,
    connection::Link,
    state::{Status, next_link},
    upload::Upload,
};

/// A server that keeps sending `REFUSED_STREAM` is shedding load. A GOAWAY doesn't count: the next try
/// is on another connection, and `reconnect_after` paces those.
const MAX_REFUSALS: usize = 3;

pub(super) async fn exchange(
    mut first: Option<Link>,
    status: watch::Receiver<Status>,
    mut head: Parts,
    mut upload: Upload,
) -> Result<Response<ResponseBody>, Error> {
    prepare(&mut head, &upload);
    let mut refusals = 0;
    loop {
        let link = match first.take() {
            Some(link) => link,
            None => next_link(status.clone()).await?,
        };
        let Some((response, mut sink)) = link.start(head.clone(), upload.is_done())? else { continue };
        let outcome = tokio::select! {
            outcome = response => outcome,
            Err(cause) = poll_fn(|cx| upload.poll_send(&mut sink, cx)) => return Err(Error::Body(cause.into())),
        };
        // The two proofs of RFC 9113, section 8.7. `h2` gives a peer's GOAWAY as the error only to the
        // streams above the last one that it names.
        match outcome {
            Ok(response) => {
                upload.finish_in_background(sink);
                return Ok(response.map(ResponseBody::new));
            }
            Err(error) if error.is_remote() && error.is_go_away() => {}
            Err(error) if error.is_remote() && error.reason() == Some(Reason::REFUSED_STREAM) => {
                refusals += 1
            }
            Err(error) => return Err(Error::transport(error)),
        }
        if refusals > MAX_REFUSALS || !upload.rewind() {
            return Err(Error::Refused);
        }
    }
}

fn prepare(head: &mut Parts, upload: &Upload) {
    // HTTP/2 forbids these, and a request passed on from HTTP/1.1 may have them.
    for name in [CONNECTION, TRANSFER_ENCODING, UPGRADE] {
        head.headers.remove(name);
    }
    for name in ["keep-alive", "proxy-connection"] {
        head.headers.remove(name);
    }
    if head.headers.get(TE).is_some_and(|value| value != "trailers") {
        head.headers.remove(TE);
    }
    let expects_body = matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
    if let Some(length) = upload.length().filter(|&length| length > 0 || expects_body) {
        head.headers.entry(CONTENT_LENGTH).or_insert(length.into());
    }
}
