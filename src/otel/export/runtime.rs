//! The runtime that all signals are sent on, apart from the application's.

use std::{cell::Cell, future, time::Duration};

use opentelemetry::Context;
use tokio::runtime::{Builder, Handle};

use crate::{
    Error,
    util::sync::{self, Mutex},
};

thread_local! {
    static EXPORTING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread exports telemetry, so that its own spans must not be fed back to it.
pub(crate) fn is_exporting() -> bool {
    EXPORTING.get()
}

fn mark_exporting() {
    EXPORTING.set(true);
    // The guard is forgotten so that it lasts as long as the thread.
    std::mem::forget(Context::enter_telemetry_suppressed_scope());
}

/// Starts the runtime and its threads at the first call. They last as long as the process.
pub(crate) fn runtime() -> Result<Handle, Error> {
    static STARTED: Mutex<Option<Handle>> = Mutex::new(None);

    let mut started = STARTED.lock();
    if let Some(handle) = &*started {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread()
        .enable_all()
        .thread_name("lw-export-sync")
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .on_thread_start(mark_exporting)
        .build()
        .map_err(Error::io("start the export runtime"))?;
    // Name lookups and exporters need a blocking thread, and by the flush there may be none to be had.
    runtime.spawn_blocking(|| {});
    let handle = started.insert(runtime.handle().clone()).clone();
    sync::spawn("export", move || {
        mark_exporting();
        runtime.block_on(future::pending::<()>());
    });
    Ok(handle)
}
