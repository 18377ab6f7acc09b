//! What surrounds encoded spans in a request.

use std::collections::HashMap;

use bytes::Bytes;
use opentelemetry::InstrumentationScope;
use opentelemetry_sdk::Resource;

use super::fields::{self, Limit};

/// The `scope` and `schema_url` fields of a `ScopeSpans`.
pub(crate) fn encode_scope(scope: &InstrumentationScope) -> Vec<u8> {
    let mut out = Vec::with_capacity(64);
    fields::message(1, &mut out, |out| {
        fields::text(1, scope.name(), out);
        fields::text(2, scope.version().unwrap_or_default(), out);
        for pair in scope.attributes() {
            fields::attribute(3, pair.key.as_str(), &pair.value, Limit::None, out);
        }
    });
    fields::text(3, scope.schema_url().unwrap_or_default(), &mut out);
    out
}

/// The `resource` and `schema_url` fields of a `ResourceSpans`. Equal resources give equal bytes.
pub(crate) fn encode_resource(resource: &Resource) -> Vec<u8> {
    let mut sorted: Vec<_> = resource.iter().collect();
    sorted.sort_unstable_by_key(|&(key, _)| key);
    let mut out = Vec::new();
    fields::message(1, &mut out, |out| {
        for (key, value) in sorted {
            fields::attribute(1, key.as_str(), value, Limit::None, out);
        }
    });
    fields::text(3, resource.schema_url().unwrap_or_default(), &mut out);
    out
}

/// An `ExportTraceServiceRequest`, from [`encode_resource`] and pairs of [`encode_scope`] and a span.
pub(crate) fn encode_request<'a>(
    resource: &[u8],
    spans: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Bytes {
    struct Group<'a> {
        scope: &'a [u8],
        spans: Vec<&'a [u8]>,
        len: usize,
    }
    let mut groups: Vec<Group<'a>> = Vec::new();
    let mut by_scope = HashMap::new();
    let mut current = 0;
    for (scope, span) in spans {
        // Neighbours nearly always share a scope, and comparing is cheaper than hashing.
        if groups.get(current).is_none_or(|group| group.scope != scope) {
            current = *by_scope.entry(scope).or_insert_with(|| {
                groups.push(Group { scope, spans: Vec::new(), len: scope.len() });
                groups.len() - 1
            });
        }
        groups[current].spans.push(span);
        groups[current].len += fields::delimited_len(span.len());
    }

    let len = resource.len() + groups.iter().map(|group| fields::delimited_len(group.len)).sum::<usize>();
    let mut out = Vec::with_capacity(fields::delimited_len(len));
    fields::header(1, len, &mut out);
    out.extend_from_slice(resource);
    for group in groups {
        fields::header(2, group.len, &mut out);
        out.extend_from_slice(group.scope);
        for span in group.spans {
            fields::bytes(2, span, &mut out);
        }
    }
    out.into()
}
