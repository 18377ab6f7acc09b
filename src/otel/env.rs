//! The standard `OTEL_*` variables, other than those of an endpoint.

mod resource;
#[cfg(test)]
mod tests;
mod vars;

use std::time::Duration;

use opentelemetry::propagation::{TextMapCompositePropagator, TextMapPropagator};
use opentelemetry_propagator_b3::{B3Encoding, Propagator as B3Propagator};
use opentelemetry_sdk::{
    propagation::{BaggagePropagator, TraceContextPropagator},
    trace::{Sampler, SpanLimits},
};

pub(crate) use self::{
    resource::resource,
    vars::{Var, Vars, pairs, warn_once},
};

/// Whether `OTEL_SDK_DISABLED` switches all telemetry off.
pub(crate) fn disabled(vars: &Vars) -> bool {
    vars.read(&["OTEL_SDK_DISABLED"], Var::boolean).unwrap_or(false)
}

/// The propagators that `OTEL_PROPAGATORS` names. If it names none that is known, the default ones.
pub(crate) fn propagator(vars: &Vars) -> TextMapCompositePropagator {
    let named = vars.read(&["OTEL_PROPAGATORS"], |var| {
        let names = var.list();
        let mut propagators: Vec<Box<dyn TextMapPropagator + Send + Sync>> = Vec::new();
        for name in &names {
            match name.as_str() {
                "tracecontext" => propagators.push(Box::new(TraceContextPropagator::new())),
                "baggage" => propagators.push(Box::new(BaggagePropagator::new())),
                "b3" => propagators.push(Box::new(B3Propagator::with_encoding(B3Encoding::SingleHeader))),
                "b3multi" => {
                    propagators.push(Box::new(B3Propagator::with_encoding(B3Encoding::MultipleHeader)))
                }
                "none" => {}
                _ => warn_once(format!(
                    "OTEL_PROPAGATORS: skipping {name:?}; tracecontext, baggage, b3 and b3multi are built in"
                )),
            }
        }
        Ok((!propagators.is_empty() || names.iter().any(|name| name == "none")).then_some(propagators))
    });
    TextMapCompositePropagator::new(
        named.flatten().unwrap_or_else(|| {
            vec![Box::new(TraceContextPropagator::new()), Box::new(BaggagePropagator::new())]
        }),
    )
}

/// The SDK reads these too, but only in lower case, and it warns before any subscriber is there to see it.
pub(crate) fn sampler(vars: &Vars) -> Sampler {
    let ratio = || {
        vars.read(&["OTEL_TRACES_SAMPLER_ARG"], |var| {
            let ratio = var.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
            ratio.ok_or_else(|| var.refuse("expected a number from 0 to 1"))
        })
    };
    let sampler = vars.read(&["OTEL_TRACES_SAMPLER"], |var| {
        let name = var.value.to_ascii_lowercase();
        let root_name = name.strip_prefix("parentbased_");
        let root = match root_name.unwrap_or(&name) {
            "always_on" => Sampler::AlwaysOn,
            "always_off" => Sampler::AlwaysOff,
            "traceidratio" => Sampler::TraceIdRatioBased(ratio().unwrap_or(1.0)),
            _ => {
                return Err(
                    var.refuse("expected always_on, always_off or traceidratio, alone or after parentbased_")
                );
            }
        };
        Ok(if root_name.is_some() { Sampler::ParentBased(Box::new(root)) } else { root })
    });
    sampler.unwrap_or_else(|| Sampler::ParentBased(Box::new(Sampler::AlwaysOn)))
}

/// How many attributes, events and links a span may have.
pub(crate) fn span_limits(vars: &Vars) -> SpanLimits {
    const GENERAL: &str = "OTEL_ATTRIBUTE_COUNT_LIMIT";
    let limit = |names: &[&str]| {
        vars.read(names, Var::number).map_or(128, |limit| limit.try_into().unwrap_or(u32::MAX))
    };
    SpanLimits {
        max_attributes_per_span: limit(&["OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", GENERAL]),
        max_attributes_per_event: limit(&["OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", GENERAL]),
        max_attributes_per_link: limit(&["OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", GENERAL]),
        max_events_per_span: limit(&["OTEL_SPAN_EVENT_COUNT_LIMIT"]),
        max_links_per_span: limit(&["OTEL_SPAN_LINK_COUNT_LIMIT"]),
    }
}

/// The most characters that a string attribute of a span may have.
pub(crate) fn value_length_limit(vars: &Vars) -> Option<usize> {
    vars.read(&["OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"], Var::number)
}

/// When, and how many at a time, records are exported.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batching {
    /// The longest that a record waits for its batch to fill. Never zero.
    pub(crate) delay: Duration,
    /// `None` unless the user set it.
    pub(crate) max_queue: Option<usize>,
    /// At least one, and at most `max_queue`.
    pub(crate) max_batch: usize,
    /// The longest that one export may take.
    pub(crate) export_timeout: Duration,
}

impl Batching {
    /// Spans and log records have the same four variables, under different prefixes.
    pub(crate) fn from_vars(vars: &Vars, prefix: &str, default_delay: Duration) -> Self {
        let delay = vars.read(&[format!("{prefix}_SCHEDULE_DELAY")], Var::interval);
        let max_queue = vars.read(&[format!("{prefix}_MAX_QUEUE_SIZE")], Var::positive);
        let max_batch = vars.read(&[format!("{prefix}_MAX_EXPORT_BATCH_SIZE")], Var::positive);
        let export_timeout = vars.read(&[format!("{prefix}_EXPORT_TIMEOUT")], Var::timeout);
        Self {
            delay: delay.unwrap_or(default_delay),
            max_queue,
            max_batch: max_batch.unwrap_or(512).min(max_queue.unwrap_or(usize::MAX)),
            export_timeout: export_timeout.unwrap_or(Duration::from_secs(30)),
        }
    }
}
