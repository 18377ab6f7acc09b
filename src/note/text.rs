//! A note in words.

use std::fmt::{self, Display, Formatter, Write};

use http::StatusCode;

use super::{Cause, Frame, Neighbours, Note, Wait, WaitingOn, wait};

/// Open spans beyond these are only counted in the log; the trace has them all.
const SPANS_NAMED: usize = 12;

/// About how many lines of a log record are for stacks, which leaves the whole at about 25.
const STACK_LINES: usize = 15;
/// How many places a log record shows, and how many the span does.
const WAITS_LOGGED: usize = 4;
#[cfg(feature = "otel")]
const WAITS_EXPORTED: usize = 12;
/// A stack is never cut to fewer frames.
const FEWEST_FRAMES: usize = 2;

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
            Cause::Cancelled if self.request.as_ref().is_some_and(|request| request.job) => {
                format!("was dropped after {elapsed:.3} s")
            }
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
            Cause::Refused if self.error.is_some() => "was refused".to_owned(),
            Cause::Refused => "was refused, because too many threads are blocked".to_owned(),
        };
        match (self.blocked, self.cause) {
            (true, Cause::WorkerDied) => text.push_str(", while running on a thread"),
            (true, _) if self.request.is_some() => text.push_str(", blocking its thread"),
            _ => {}
        }
        if let Some(detail) = self.panic.as_ref().or(self.error.as_ref()) {
            let _ = write!(text, ": {detail}");
        }
        text
    }

    /// Where the time went and where it was last, with every frame.
    #[cfg(feature = "otel")]
    pub(crate) fn stack_text(&self) -> String {
        self.stack_lines(WAITS_EXPORTED, usize::MAX).join("\n")
    }

    /// The same for at most `places`, in about `room` lines.
    fn stack_lines(&self, places: usize, room: usize) -> Vec<String> {
        let mut lines = Vec::new();
        if self.waits.is_empty() {
            for (number, stack) in self.stacks.iter().enumerate() {
                lines.extend((number > 0).then(|| "and".to_owned()));
                lines.extend(frame_lines(stack, (room / self.stacks.len()).max(FEWEST_FRAMES)));
            }
        }
        // The largest shares, and what it was doing last.
        let mut shown: Vec<_> = self.waits.iter().take(places).collect();
        if let Some(last) = self.waits.iter().position(|wait| wait.last).filter(|last| *last >= places) {
            shown[places - 1] = &self.waits[last];
        }
        let has_moved = self.waits.iter().any(|wait| !wait.last);
        for (number, wait) in shown.iter().enumerate() {
            lines.push(format!("{wait}{}", if wait.last && has_moved { ", at the end" } else { "" }));
            // The others keep room for a heading and the fewest frames each.
            let reserved = (shown.len() - number - 1) * (1 + FEWEST_FRAMES);
            let frames = room.saturating_sub(lines.len() + reserved).max(FEWEST_FRAMES);
            lines.extend(frame_lines(&wait.frames, frames).into_iter().map(|line| format!("  {line}")));
            lines.extend(wait.follow_with.map(|call| match wait.children {
                0 => format!("  the stack ends at a child that is not followed; {call} would follow it"),
                _ => {
                    format!("  it may also await children that are not followed; {call} would follow them")
                }
            }));
        }
        if self.waits.len() > shown.len() {
            lines.push(format!("and {} more places", self.waits.len() - shown.len()));
        }
        let missing = if self.waits.is_empty() { "no stack" } else { "no last stack" };
        lines.extend(self.no_stack.map(|why| format!("{missing}: {why}")));
        lines
    }

    /// A line for each group of neighbours.
    pub(crate) fn neighbour_lines(&self) -> Vec<String> {
        let line = |group: &Neighbours| {
            let is_same = group.on == self.waiting_on()
                && wait::location(&group.frames).is_some_and(|it| Some(it) == self.location());
            if is_same {
                format!("{}, at the same line as this one", group.headline())
            } else {
                group.to_string()
            }
        };
        let more = (self.neighbours_left_out > 0).then(|| format!("and {} more", self.neighbours_left_out));
        self.neighbours.iter().map(line).chain(more).collect()
    }

    /// The first line of the log record.
    pub(crate) fn headline(&self) -> String {
        let subject = match &self.request {
            Some(request) => request.subject(),
            None if self.cause == Cause::WorkerDied => "the worker".to_owned(),
            None => "the runtime".to_owned(),
        };
        let mut text = format!("{}: {} {}", self.cause.as_str(), subject, escaped(&self.summary()));
        let mut field = |name: &str, value: &dyn Display| _ = write!(text, " {name}={value}");
        if let Some(request) = &self.request {
            if let Some(route) = request.route.as_ref().filter(|_| !request.job) {
                field("route", &escaped(route));
            }
            if let Some(id) = request.trace_id() {
                field("trace_id", &id);
            }
            if let Some(id) = &request.id {
                field("request_id", &format_args!("{id:?}"));
            }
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
pub(super) fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\'' | '"' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// A file from its package's folder on: `tokio-1.55.1/src/time/sleep.rs`.
pub(super) fn within_package(file: &str) -> &str {
    let package = file.rfind("/src/").and_then(|source| file[..source].rfind('/'));
    package.map_or(file, |slash| &file[slash + 1..])
}

/// At most `most` frames. The application's innermost are kept first, then the library's inside them.
fn frame_lines(frames: &[Frame], most: usize) -> Vec<String> {
    let innermost = frames.iter().position(|frame| frame.application).unwrap_or(0);
    let kept = frames.iter().enumerate().filter(|(at, _)| *at >= innermost || *at + 1 < most);
    kept.map(|(_, frame)| frame.to_string()).take(most).collect()
}

impl WaitingOn {
    /// What follows a time, as in `1.9 s waiting on a lock`.
    fn phrase(self) -> &'static str {
        match self {
            Self::Semaphore => "waiting on a semaphore",
            Self::Lock => "waiting on a lock",
            Self::Socket => "waiting on a socket",
            Self::Timer => "waiting on a timer",
            Self::Channel => "waiting on a channel",
            Self::Task => "waiting on a task",
            Self::Thread => "blocked",
            Self::Cpu => "computing",
            Self::Other => "waiting",
        }
    }
}

/// The time and what it waited on, without the frames.
impl Display for Wait {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} s {}", self.time.as_secs_f64(), self.on.phrase())?;
        if let Some(lock) = &self.lock {
            write!(f, " on {lock}")?;
        }
        match self.children {
            0 => {}
            1 => f.write_str(" in a child")?,
            count @ super::wait::MOST_CHILDREN.. => write!(f, " in {count} or more children")?,
            count => write!(f, " in {count} children")?,
        }
        match self.short_waits {
            Some(count) => write!(f, ", in about {count} short waits"),
            None => Ok(()),
        }
    }
}

impl Neighbours {
    fn headline(&self) -> String {
        let age = self.age.map(|age| format!(", {:.1} s old", age.as_secs_f64()));
        format!("{}× {}{}", self.count, escaped(&self.what), age.unwrap_or_default())
    }
}

/// One line: how many of what, their age, their line, and the oldest one's trace.
impl Display for Neighbours {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        if let Some(on) = self.on {
            write!(f, ", {}", on.phrase())?;
        }
        if let Some(lock) = &self.lock {
            write!(f, " on {lock}")?;
        }
        if let Some(frame) = wait::location(&self.frames).or(self.frames.last()) {
            write!(f, " {frame}")?;
        }
        match self.trace_ids().next() {
            Some(id) => write!(f, " in trace {id}"),
            None => Ok(()),
        }
    }
}

impl Display for Frame {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let function = if self.function.is_empty() { "?" } else { &self.function };
        write!(f, "{} {function}", if self.application { "at" } else { "in" })?;
        match (self.file.as_deref().map(within_package), self.line) {
            (Some(file), Some(line)) => write!(f, " ({file}:{line})"),
            (Some(file), None) => write!(f, " ({file})"),
            _ => Ok(()),
        }
    }
}

impl Display for Note {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        for line in self.stack_lines(WAITS_LOGGED, STACK_LINES) {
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
        if !self.neighbours.is_empty() {
            write!(f, "\n    also in this worker:\n      {}", self.neighbour_lines().join("\n      "))?;
        }
        Ok(())
    }
}
