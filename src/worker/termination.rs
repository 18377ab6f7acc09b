//! The termination log, from which `kubectl describe` says why a container ended.

use std::{fs::OpenOptions, io::Write};

use crate::{config::Settings, lifecycle::phase::Reason, request::group::RequestGroup};

/// Kubernetes reads no more.
const LONGEST: usize = 4096;

/// Says why the server has ended, unless a signal told it to. `detail` is a boot's error or the last note.
pub(crate) fn report(settings: &Settings, reason: Reason, detail: Option<&str>) {
    if !matches!(reason, Reason::Signal(_)) {
        write(settings, &format!("the server ended by itself: {reason}\n{}", detail.unwrap_or_default()));
    }
}

/// For a worker that exits, which is the whole server if it has no supervisor.
pub(super) fn report_worker(group: &RequestGroup, reason: Reason) {
    if !group.is_supervised() {
        let detail = group.lifecycle().state().boot_error().map(str::to_owned);
        #[cfg(feature = "serve")]
        let detail = detail.or_else(|| group.notes_since(0).0.last().map(ToString::to_string));
        report(group.settings(), reason, detail.as_deref());
    }
}

/// The kubelet makes the file, so where there is none nobody would read it.
pub(crate) fn write(settings: &Settings, text: &str) {
    if let Some(path) = &settings.termination_log
        && let Ok(mut file) = OpenOptions::new().write(true).truncate(true).open(path)
    {
        let _ = file.write_all(&text.as_bytes()[..text.floor_char_boundary(LONGEST)]);
    }
}
