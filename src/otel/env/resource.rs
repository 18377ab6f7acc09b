//! Which service and which process the telemetry comes from.

use std::{path::Path, sync::LazyLock};

use opentelemetry::KeyValue;
use opentelemetry_sdk::{
    Resource,
    resource::TelemetryResourceDetector,
    trace::{IdGenerator, RandomIdGenerator},
};
use opentelemetry_semantic_conventions::resource::{PROCESS_PID, SERVICE_INSTANCE_ID, SERVICE_NAME};

use super::{Vars, pairs};
use crate::config::ROLE;

/// A random UUID. Without one, the cumulative metrics of two workers would be the same series.
static INSTANCE_ID: LazyLock<String> = LazyLock::new(|| {
    let mut bytes = RandomIdGenerator::default().new_trace_id().to_bytes();
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
});

/// This process's resource.
pub(crate) fn resource(vars: &Vars) -> Resource {
    // A worker is executed through a descriptor, so only `argv[0]` is the same as in its supervisor.
    resource_from(vars, Path::new(&std::env::args_os().next().unwrap_or_default()))
}

/// The SDK's own detector for these variables is not used: it does not percent-decode.
pub(super) fn resource_from(vars: &Vars, program: &Path) -> Resource {
    let unnamed = match program.file_name() {
        Some(name) => format!("unknown_service:{}", name.display()),
        None => "unknown_service".to_owned(),
    };
    let mut attributes = vars
        .read(&["OTEL_RESOURCE_ATTRIBUTES"], |var| {
            let pairs: Option<Vec<_>> = pairs(var.value).collect();
            pairs.ok_or_else(|| var.refuse("expected key=value pairs between commas"))
        })
        .unwrap_or_default();
    // Every worker inherits the id that was given to the supervisor, and their series must not collide.
    if vars.read(&[ROLE], |_| Ok(())).is_some() {
        for (_, id) in attributes.iter_mut().filter(|(key, _)| key == SERVICE_INSTANCE_ID) {
            *id = format!("{id}-{}", std::process::id());
        }
    }
    let name = vars.read(&["OTEL_SERVICE_NAME"], |var| Ok(KeyValue::new(SERVICE_NAME, var.value.to_owned())));

    // Later entries win.
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_service_name(unnamed)
        .with_attribute(KeyValue::new(SERVICE_INSTANCE_ID, INSTANCE_ID.as_str()))
        .with_attributes(attributes.into_iter().map(|(key, value)| KeyValue::new(key, value)))
        .with_attributes(name)
        .with_attribute(KeyValue::new(PROCESS_PID, i64::from(std::process::id())))
        .build()
}
