//! A note as a log record, with fields by which a structured log can be searched.

use std::{fmt, time::SystemTime};

use tracing::Level;

use super::{Cause, Note, RequestInfo};
use crate::util::log::{self, Field, Record, Value};

/// Makes, from one list, the fields' values and the `tracing` event that has their names.
macro_rules! fields {
    (|$note:ident, $request:ident| $($name:literal = $value:expr,)*) => {
        fn fields($note: &Note, $request: Option<&RequestInfo>) -> Vec<Field> {
            vec![$(($name, $value.map(Value::from)),)*]
        }

        fn event(level: Level, text: &dyn fmt::Display, fields: &[Field]) {
            let mut values = fields.iter().map(|(_, value)| value.as_ref().map(Value::as_tracing));
            // A plain log prints the fields after the message; the break keeps them off the note's last line.
            if level == Level::ERROR {
                tracing::error!(target: "lastwords", { $($name = values.next().flatten()),* }, "{text}\n   ");
            } else {
                tracing::warn!(target: "lastwords", { $($name = values.next().flatten()),* }, "{text}\n   ");
            }
        }
    };
}

// To add a field, add a line. A value of `None` leaves it out.
fields! { |note, request|
    "trace_id" = request.and_then(RequestInfo::trace_id),
    "error.type" = (note.cause != Cause::Slow).then(|| note.cause.as_str()),
    "lastwords.slow" = (note.cause == Cause::Slow).then_some(true),
    "http.request.method" = request.filter(|request| !request.job).map(|request| request.method),
    "http.route" = request.filter(|request| !request.job).and_then(|request| request.route.as_deref()),
    "lastwords.job" = request.filter(|request| request.job).and_then(|request| request.route.as_deref()),
    "http.response.status_code" = note.status.map(|status| u64::from(status.as_u16())),
    "code.file.path" = note.location().and_then(|frame| frame.file.as_deref()),
    "code.line.number" = note.location().and_then(|frame| frame.line).map(u64::from),
    "code.function.name" = note.location().map(|frame| &*frame.function).filter(|name| !name.is_empty()),
    "lastwords.waiting_on" = note.waiting_on().map(|on| on.as_str()),
    "lastwords.request.id" = request.and_then(|request| request.id.as_deref()),
    "lastwords.elapsed" = Some(note.elapsed.as_secs_f64()),
    "lastwords.wait" = note.wait.map(|wait| wait.as_secs_f64()),
    "lastwords.timeout.budget" = note.budget.map(|budget| budget.as_secs_f64()),
    "lastwords.timeout.count" = note.is_live_timeout().then_some(note.count),
    "lastwords.timeout.counted" = note.is_live_timeout().then_some(note.counted),
    "lastwords.blocked" = note.worker_exit.is_none().then_some(note.blocked),
    "lastwords.running" = note.worker_exit.is_some().then_some(note.blocked),
    "lastwords.worker.index" = Some(note.worker_index as u64),
    "lastwords.worker.exit" = note.worker_exit.as_deref(),
    "lastwords.worker.memory" = note.worker_memory,
}

impl Note {
    pub(crate) fn log(&self) {
        let mild = matches!(self.cause, Cause::Cancelled | Cause::Slow);
        log::record(Record {
            level: if mild { Level::WARN } else { Level::ERROR },
            at: SystemTime::now(),
            text: self.to_string(),
            span: self.ids().map(|ids| (ids.trace, ids.span)),
            fields: fields(self, self.request.as_ref()),
            event,
        });
    }

    /// A dead worker's count of timeouts is not known.
    fn is_live_timeout(&self) -> bool {
        self.cause == Cause::Timeout && self.worker_exit.is_none()
    }
}
