//! How a gRPC call ended, as the RPC semantic conventions say it.
//!
//! A layer cannot ask a server which methods it has, and any client can make one up. So a method names spans
//! and labels metrics only once its calls have shown that it exists.

use std::collections::BTreeMap;

use http::StatusCode;
use opentelemetry::KeyValue;
use opentelemetry_semantic_conventions::attribute as key;

use super::OTHER;
use crate::{
    note::{Cause, Note},
    request::sink::Outcome,
    util::sync::Mutex,
};

/// Also the name of a span whose method is not known.
pub(in crate::otel) const SYSTEM: &str = "grpc";

const MOST_METHODS: usize = 1024;
/// How many methods may be known without ever having succeeded. A real method can fail from its first call.
const MOST_UNPROVEN: usize = 8;

const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

fn code_name(code: u8) -> &'static str {
    CODES.get(usize::from(code)).copied().unwrap_or("UNKNOWN")
}

/// What a gRPC client makes of a response that has no status of gRPC's.
fn code_of_http(status: StatusCode) -> Option<&'static str> {
    Some(match status.as_u16() {
        200 => return None,
        400 => "INTERNAL",
        401 => "UNAUTHENTICATED",
        403 => "PERMISSION_DENIED",
        404 => "UNIMPLEMENTED",
        429 | 502..=504 => "UNAVAILABLE",
        _ => "UNKNOWN",
    })
}

/// What one call shows of whether its method exists.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    /// A router, middleware or the client can end a call to any path in this way.
    None,
    /// A handler has probably run.
    Likely,
    Certain,
}

struct Methods {
    /// Whether each has succeeded.
    proven: BTreeMap<&'static str, bool>,
    unproven: usize,
}

static METHODS: Mutex<Methods> = Mutex::new(Methods { proven: BTreeMap::new(), unproven: 0 });

impl Methods {
    /// `method` if it is known with this evidence, and otherwise `_OTHER`.
    fn learn(&mut self, method: &str, evidence: Evidence) -> &'static str {
        let certain = evidence == Evidence::Certain;
        if let Some((&known, &proven)) = self.proven.get_key_value(method) {
            if certain && !proven {
                self.proven.insert(known, true);
                self.unproven -= 1;
            }
            return known;
        }
        let credible = certain || (evidence == Evidence::Likely && self.unproven < MOST_UNPROVEN);
        if !credible || self.proven.len() >= MOST_METHODS || method.split('/').count() != 2 {
            return OTHER;
        }
        let known = method.to_owned().leak();
        self.proven.insert(known, certain);
        self.unproven += usize::from(!certain);
        known
    }
}

/// The values that a call's span and its metric share.
pub(in crate::otel) struct Ending {
    pub(in crate::otel) method: &'static str,
    pub(in crate::otel) status: Option<&'static str>,
    pub(in crate::otel) error: Option<&'static str>,
}

impl Ending {
    pub(in crate::otel) fn of_outcome(method: &str, outcome: &Outcome) -> Self {
        let status = outcome.grpc_status.map(code_name).or_else(|| code_of_http(outcome.status?));
        let evidence = match status {
            _ if outcome.status != Some(StatusCode::OK) => Evidence::None,
            Some("OK") => Evidence::Certain,
            Some("UNIMPLEMENTED" | "UNAUTHENTICATED" | "PERMISSION_DENIED" | "CANCELLED") => Evidence::None,
            _ => Evidence::Likely,
        };
        let error = match status {
            Some(
                "UNKNOWN" | "DEADLINE_EXCEEDED" | "UNIMPLEMENTED" | "INTERNAL" | "UNAVAILABLE" | "DATA_LOSS",
            ) => status,
            // The others are the caller's doing.
            _ => outcome.failed.then_some(OTHER),
        };
        Self { method: METHODS.lock().learn(method, evidence), status, error }
    }

    pub(in crate::otel) fn of_note(method: &str, note: &Note) -> Self {
        let evidence = match note.cause {
            Cause::Expired | Cause::Refused | Cause::Cancelled => Evidence::None,
            _ => Evidence::Likely,
        };
        Self {
            method: METHODS.lock().learn(method, evidence),
            status: Some(code_name(note.cause.grpc_status())),
            error: Some(note.cause.as_str()),
        }
    }

    pub(in crate::otel) fn is_known(&self) -> bool {
        self.method != OTHER
    }

    /// What the span of a call to `original` gains at its end.
    pub(in crate::otel) fn attributes(&self, original: &str) -> impl Iterator<Item = KeyValue> + use<> {
        let unknown = (!self.is_known()).then(|| {
            [
                KeyValue::new(key::RPC_METHOD, OTHER),
                KeyValue::new(key::RPC_METHOD_ORIGINAL, original.to_owned()),
            ]
        });
        let status = self.status.map(|status| KeyValue::new(key::RPC_RESPONSE_STATUS_CODE, status));
        unknown.into_iter().flatten().chain(status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_methods_get_few_names_and_do_not_keep_out_one_that_succeeds() {
        let mut methods = Methods { proven: BTreeMap::new(), unproven: 0 };
        let mut named = |evidence| {
            (0..200).filter(|number| methods.learn(&format!("a.B/C{number}"), evidence) != OTHER).count()
        };
        assert_eq!(named(Evidence::None), 0);
        assert_eq!(named(Evidence::Likely), MOST_UNPROVEN);
        assert_eq!(methods.learn("shop.Cart/Add", Evidence::Certain), "shop.Cart/Add");
        assert_eq!(methods.learn("shop.Cart/Add", Evidence::None), "shop.Cart/Add");
    }
}
