//! What the supervisor does for a worker that is gone: its log record, its notes and its spans.

use super::{
    child::{self, Child},
    policy::Offence,
    protocol,
};
use crate::{
    note::Note,
    recorder::{recovery, recovery::Death},
    request::{cap::Caps, reporter, sink::Sink},
    sys,
    util::log,
};

/// Why the worker is gone, in a word for the metric and in words for the log. True if it went by plan.
fn cause(child: &Child) -> (&'static str, String, bool) {
    let reason = child.report.reason.as_deref().map(protocol::reason);
    match (child.killed_for, &child.report.boot_error, reason) {
        (Some(Offence::SlowBoot), ..) => {
            ("boot_failed", "it was not ready within boot_timeout".to_owned(), false)
        }
        (Some(Offence::Frozen), ..) => ("frozen", "it was silent for stuck_timeout".to_owned(), false),
        (Some(Offence::Overstayed), ..) => ("overstayed", "it outstayed its bounds".to_owned(), false),
        (Some(Offence::Crowding), ..) => {
            ("overstayed", "too many workers were on their way out".to_owned(), false)
        }
        (None, Some(error), _) => ("boot_failed", error.clone(), false),
        (None, None, Some(reason)) if child.exit.is_some_and(|(status, _)| status.exited()) => {
            (reason.as_str(), reason.to_string(), true)
        }
        _ if !child.report.booted => ("boot_failed", "it ended before it was ready".to_owned(), false),
        _ => ("died", "it died".to_owned(), false),
    }
}

/// Returns why the worker is gone, and the notes that were logged for it.
pub(super) fn settle(child: &Child, sink: Option<&dyn Sink>) -> (String, Vec<Note>) {
    let (label, why, planned) = cause(child);
    let Some((status, at)) = child.exit else { return (why, Vec::new()) };
    let exit = child::describe(status);
    let death = Death { exit: Some((exit.clone(), at)), ..Death::default() };
    let record = format!("{} is gone ({}): {why}", child.name(), exit);
    if planned {
        log::info(record)
    } else {
        log::error(record)
    }
    sink.into_iter().for_each(|sink| sink.count_exit(label));

    let mut notes = match child.memory.as_ref().map(|memory| recovery::read(memory, &death)) {
        None => Vec::new(),
        Some(Ok(mut remains)) => {
            sink.into_iter().for_each(|sink| sink.inherit(&mut remains));
            remains.notes
        }
        Some(Err(problem)) => {
            log::error(format!("the recorder of {} cannot be read: {problem}", child.name()));
            Vec::new()
        }
    };
    let caps = Caps::default();
    notes.retain(|note| reporter::log_note(note, Some(&caps), note.blocked));
    caps.log_left_out();
    notes.shrink_to_fit();
    sys::process::trim_heap();
    let why = if child.report.boot_error.is_some() { why } else { format!("{why} ({})", exit) };
    (why, notes)
}
