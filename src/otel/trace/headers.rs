//! A request's headers, as a propagator reads them.

use std::borrow::Cow;

use http::HeaderValue;
use opentelemetry::propagation::Extractor;

use crate::request::head::Head;

pub(super) struct Headers<'a> {
    head: &'a Head<'a>,
    tracestate: Option<Cow<'a, str>>,
    baggage: Option<Cow<'a, str>>,
}

impl<'a> Headers<'a> {
    pub(super) fn of(head: &'a Head<'a>) -> Self {
        Self {
            head,
            tracestate: head.known.tracestate.and_then(|_| list(head, "tracestate")),
            baggage: head.known.baggage.and_then(|_| list(head, "baggage")),
        }
    }
}

/// The members of every header called `name` as one list. The SDK's propagators read a single value, and
/// refuse the spaces and empty members that the W3C formats allow.
fn list<'a>(head: &Head<'a>, name: &str) -> Option<Cow<'a, str>> {
    let values = head.headers.get_all(name).into_iter().filter_map(text);
    let mut members = values.flat_map(|value| value.split(',')).map(str::trim).filter(|it| !it.is_empty());
    let first = Cow::Borrowed(members.next()?);
    Some(members.fold(first, |list, member| list + "," + member))
}

fn text(value: &HeaderValue) -> Option<&str> {
    Some(value.to_str().ok()?.trim())
}

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        match name {
            "traceparent" => text(self.head.known.traceparent?).filter(|value| is_traceparent(value)),
            "tracestate" => self.tracestate.as_deref(),
            "baggage" => self.baggage.as_deref(),
            _ => text(self.head.headers.get(name)?),
        }
    }

    fn keys(&self) -> Vec<&str> {
        self.head.headers.keys().map(http::HeaderName::as_str).collect()
    }
}

/// The SDK's propagator takes ids of any length, which would join a request to a trace that is not its own.
fn is_traceparent(value: &str) -> bool {
    let mut parts = value.as_bytes().split(|byte| *byte == b'-');
    [2, 32, 16, 2].into_iter().all(|len| {
        parts.next().is_some_and(|part| part.len() == len && part.iter().all(u8::is_ascii_hexdigit))
    })
}
