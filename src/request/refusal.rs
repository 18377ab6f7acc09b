//! Requests that have reached our own server, and that no handler will see because the drain is cut.

use std::{iter::Sum, sync::Arc};

use bytes::Bytes;
use http::{Request, Response};

use super::{
    InFlight,
    entry::Start,
    group::RequestGroup,
    head::{Head, Known},
    reply::Verdict,
    state::{Kind, Terms},
};
use crate::note::{Cause, reporter};

/// What the exit thread asks of a server's connections, without a runtime.
pub(crate) trait Intake: Send + Sync {
    /// Answers the requests that nothing has read, and ends the connections that are not in use. `backlog`
    /// includes those that have not been accepted. It looks at each connection in one call only.
    fn refuse_waiting(&self, backlog: bool) -> Unserved;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Unserved {
    /// Requests that were given a 503 and a note.
    pub(crate) refused: usize,
    /// Connections with bytes that may be requests, and that only the runtime could read.
    pub(crate) unanswerable: usize,
}

impl Sum for Unserved {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            refused: sum.refused + part.refused,
            unanswerable: sum.unanswerable + part.unanswerable,
        })
    }
}

impl RequestGroup {
    /// Returns the response, and has the note written. The application's sampler and span processors run on
    /// the reporter, so that they cannot hold up the caller.
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub(crate) fn refuse(
        self: &Arc<Self>,
        request: Request<()>,
        custom: Option<Arc<Response<Bytes>>>,
    ) -> Response<Bytes> {
        let mut known = Known::default();
        let head = Head::of(&request, &mut known);
        let protocol = head.known.protocol;
        let response = Verdict { cause: Cause::Refused, upload: false, protocol }
            .response(custom.as_deref(), head.request_id());

        let group = self.clone();
        group.set_loose_note(true);
        reporter::run(move |_| {
            let mut known = Known::default();
            let in_flight = InFlight::start(Start {
                group: &group,
                terms: Terms { protocol, ..Terms::unlimited(Kind::Request, group.now()) },
                head: &Head::of(&request, &mut known),
                wait: None,
                timeout_response: custom.as_ref(),
                responder: None,
            });
            in_flight.fail(
                Cause::Refused,
                Some("the worker exits, and no thread has been free to read it".to_owned()),
            );
            group.set_loose_note(false);
        });
        response
    }
}
