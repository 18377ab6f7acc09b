//! The standard `OTEL_*` variables, other than those of an endpoint.

mod resource;
#[cfg(test)]
mod tests;
mod vars;

use std::time::Duration;

use opentelemetry::propagation::{TextMapCompositePropagator, TextMapPropagator};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};

pub(crate) use self::{
    resource::resource,
    vars::{Var, Vars, pairs},
};
use crate::{Error, util::log};

/// Whether `OTEL_SDK_DISABLED` switches all telemetry off.
pub(crate) fn disabled() -> Result<bool, Error> {
    Vars::from_env().read("OTEL_SDK_DISABLED", Var::boolean).map(|set| set == Some(true))
}

/// The propagators that `OTEL_PROPAGATORS` names.
pub(crate) fn propagator() -> Result<TextMapCompositePropagator, Error> {
    propagator_from(&Vars::from_env())
}

fn propagator_from(vars: &Vars) -> Result<TextMapCompositePropagator, Error> {
    let names = vars.read("OTEL_PROPAGATORS", |var| Ok(var.list()))?;
    let mut propagators: Vec<Box<dyn TextMapPropagator + Send + Sync>> = Vec::new();
    for name in names.unwrap_or_else(|| vec!["tracecontext".into(), "baggage".into()]) {
        match name.as_str() {
            "tracecontext" => propagators.push(Box::new(TraceContextPropagator::new())),
            "baggage" => propagators.push(Box::new(BaggagePropagator::new())),
            "none" => {}
            _ => log::warn(format!(
                "OTEL_PROPAGATORS: skipping {name:?}; only tracecontext and baggage are built in"
            )),
        }
    }
    Ok(TextMapCompositePropagator::new(propagators))
}

/// The most characters that a string attribute of a span may have.
pub(crate) fn value_length_limit() -> Result<Option<usize>, Error> {
    value_length_limit_from(&Vars::from_env())
}

fn value_length_limit_from(vars: &Vars) -> Result<Option<usize>, Error> {
    let var = vars.first(&["OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"])?;
    var.as_ref().map(Var::number).transpose()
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
    /// For spans, from `OTEL_BSP_*`.
    pub(crate) fn from_env() -> Result<Self, Error> {
        Self::from_vars(&Vars::from_env(), "OTEL_BSP", Duration::from_secs(5))
    }

    /// Spans and log records have the same four variables, under different prefixes.
    pub(crate) fn from_vars(vars: &Vars, prefix: &str, default_delay: Duration) -> Result<Self, Error> {
        let delay = vars.read(&format!("{prefix}_SCHEDULE_DELAY"), Var::interval)?;
        let max_queue = vars.read(&format!("{prefix}_MAX_QUEUE_SIZE"), Var::positive)?;
        let max_batch = vars.read(&format!("{prefix}_MAX_EXPORT_BATCH_SIZE"), Var::positive)?;
        let export_timeout = vars.read(&format!("{prefix}_EXPORT_TIMEOUT"), Var::timeout)?;
        Ok(Self {
            delay: delay.unwrap_or(default_delay),
            max_queue,
            max_batch: max_batch.unwrap_or(512).min(max_queue.unwrap_or(usize::MAX)),
            export_timeout: export_timeout.unwrap_or(Duration::from_secs(30)),
        })
    }
}
