//! A note in words.

use std::fmt::{self, Display, Formatter, Write};

use http::StatusCode;

use super::{Cause, Frame, Note};

/// Open spans beyond these are only counted in the log; the trace has them all.
const SPANS_NAMED: usize = 12;

impl Note {
    /// What happened, in one sentence.
    pub(crate) fn summary(&self) -> String {
        let elapsed = self.elapsed.as_secs_f64();
        let mut text = match self.cause {
            Cause::Timeout if self.status == Some(StatusCode::REQUEST_TIMEOUT) => {
                format!("timed out after {elapsed:.3} s, waiting for the client's upload")
            }
            Cause::Timeout => format!("timed out after {elapsed:.3} s"),
            Cause::Expired => {
                format!("expired after {:.3} s in a queue", self.wait.unwrap_or_default().as_secs_f64())
            }
            Cause::Panic => format!("panicked after {elapsed:.3} s"),
            Cause::Shutdown => format!("was cut by the drain after {elapsed:.3} s"),
            Cause::Cancelled => format!("lost its client after {elapsed:.3} s"),
            Cause::WorkerDied if self.request.is_none() => {
                format!("crashed outside any request ({})", self.worker_exit.as_deref().unwrap_or_default())
            }
            Cause::WorkerDied => {
                let exit = self.worker_exit.as_deref().unwrap_or_default();
                format!("lost its worker ({exit}) after {elapsed:.3} s")
            }
            Cause::Slow => format!("is still running after {elapsed:.3} s"),
            Cause::Stuck => format!("has run no task for {elapsed:.3} s"),
            Cause::Stalled => format!("stalled in its response body after {elapsed:.3} s"),
            Cause::BodyError => format!("failed in its response body after {elapsed:.3} s"),
            Cause::Refused => "was refused, because too many threads are blocked".to_owned(),
        };
        match (self.blocked, self.cause) {
            (true, Cause::WorkerDied) => text.push_str(", while running on a thread"),
            (true, _) if self.request.is_some() => text.push_str(", blocking its thread"),
            _ => {}
        }
        if let Some(panic) = &self.panic {
            let _ = write!(text, ": {panic}");
        }
        text
    }

    /// The stacks, one frame a line, or why there are none.
    pub(crate) fn stack_text(&self) -> String {
        let mut lines = Vec::new();
        for (number, stack) in self.stacks.iter().enumerate() {
            if number > 0 {
                lines.push("and".to_owned());
            }
            lines.extend(stack.iter().map(Frame::to_string));
        }
        lines.extend(self.no_stack.map(|why| format!("no stack: {why}")));
        lines.join("\n")
    }

    /// The first line of the log record.
    pub(crate) fn headline(&self) -> String {
        let subject = match &self.request {
            Some(request) => format!("{} {}", request.method, request.path),
            None if self.cause == Cause::WorkerDied => "the worker".to_owned(),
            None => "the runtime".to_owned(),
        };
        let mut text = format!("{}: {} {}", self.cause.as_str(), escaped(&subject), escaped(&self.summary()));
        let mut field = |name: &str, value: &dyn Display| _ = write!(text, " {name}={value}");
        if let Some(request) = &self.request {
            request.route.iter().for_each(|route| field("route", &escaped(route)));
            request.trace_id().iter().for_each(|id| field("trace_id", id));
            request.id.iter().for_each(|id| field("request_id", &format_args!("{id:?}")));
        }
        field("worker", &self.worker_index);
        if let Some(bytes) = self.worker_memory {
            field("memory", &format_args!("{}MB", bytes / 1_000_000));
        }
        match (self.cause, self.counted) {
            // The count died with the worker.
            _ if self.worker_exit.is_some() => {}
            (Cause::Timeout, true) => field("count", &self.count),
            (Cause::Timeout, false) => field("counted", &false),
            _ => {}
        }
        text
    }
}

/// Text in which nothing can start a line, move the cursor or turn the writing direction.
fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\'' | '"' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

impl Display for Frame {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let function = if self.function.is_empty() { "?" } else { &self.function };
        write!(f, "{} {function}", if self.application { "at" } else { "in" })?;
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, " ({file}:{line})"),
            (Some(file), None) => write!(f, " ({file})"),
            _ => Ok(()),
        }
    }
}

impl Display for Note {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        for line in self.stack_text().lines() {
            write!(f, "\n    {line}")?;
        }
        let (named, more) = self.open_spans.split_at(self.open_spans.len().min(SPANS_NAMED));
        if !named.is_empty() {
            write!(f, "\n    open spans: {}", escaped(&named.join(", ")))?;
        }
        if !more.is_empty() {
            write!(f, " and {} more", more.len())?;
        }
        if self.spans_left_out > 0 {
            write!(f, "\n    {} spans were left out of the trace", self.spans_left_out)?;
        }
        Ok(())
    }
}
