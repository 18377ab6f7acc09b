//! The note: what is known about a request that did not finish. Plain data, for every sink.

#[cfg(feature = "serve")]
pub(crate) mod history;
mod log;
pub(crate) mod reporter;
mod request;
pub(crate) mod stack;
mod text;
pub(crate) mod wait;

use std::time::{Duration, SystemTime};

pub use request::RequestInfo;
pub(crate) use request::{METHODS, TraceIds, method_index};
pub use wait::{Neighbours, Wait, WaitingOn};

/// Why a note was written.
///
/// A response that lastwords made in place of the handler's carries its `Cause` as an extension, by
/// which outer middleware can tell it from the application's own 503.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The request ran out of its budget.
    Timeout,
    /// It queued longer than `wait_timeout`, and never reached the handler.
    Expired,
    /// The handler panicked.
    Panic,
    /// The drain ended while it was running.
    Shutdown,
    /// The client left.
    Cancelled,
    /// The worker died under it.
    WorkerDied,
    /// It is older than `slow_after`, and runs on.
    Slow,
    /// The worker's runtime stopped running tasks. Such a note has no request.
    Stuck,
    /// Its response body produced nothing for `stall_timeout`, or blocked its thread.
    Stalled,
    /// Its response body failed.
    BodyError,
    /// No thread was free to serve it: too many were blocked, or the worker exited before one read it.
    Refused,
}

impl Cause {
    /// The name that `error.type` and the log use.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Timeout => "timeout",
            Self::Expired => "expired",
            Self::Panic => "panic",
            Self::Shutdown => "shutdown",
            Self::Cancelled => "cancelled",
            Self::WorkerDied => "worker_died",
            Self::Slow => "slow",
            Self::Stuck => "stuck",
            Self::Stalled => "stalled",
            Self::BodyError => "body_error",
            Self::Refused => "refused",
        }
    }

    pub(crate) fn grpc_status(self) -> u8 {
        match self {
            Self::Cancelled => 1,
            Self::Panic | Self::BodyError => 13,
            Self::Shutdown | Self::WorkerDied | Self::Refused => 14,
            _ => 4,
        }
    }
}

/// One call on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame {
    /// The function; in a stripped build, the build id and an offset.
    pub function: String,
    /// The source file, if the build has line tables.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// Whether it is the application's code, as opposed to a library's.
    pub application: bool,
}

/// Which request, how long, why, and where. `Display` gives the record that goes to the log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Note {
    /// Why the note was written.
    pub cause: Cause,
    /// The request; `None` for [`Cause::Stuck`], and for a crash outside any request.
    pub request: Option<RequestInfo>,
    /// When the request ended, or was found slow.
    pub at: SystemTime,
    /// How long it had run by then.
    pub elapsed: Duration,
    /// How long it was allowed.
    pub budget: Option<Duration>,
    /// How long it had queued before it started, if `wait_timeout` is on.
    pub wait: Option<Duration>,
    /// The HTTP status that lastwords answered with.
    pub status: Option<http::StatusCode>,
    /// Whether the handler held its thread. For a dead worker: whether it was running on one.
    pub blocked: bool,
    /// Whether this timeout counted toward `term_on_timeout`.
    pub counted: bool,
    /// The worker's count of timeouts so far.
    pub count: u64,
    /// A panic's message and location.
    pub panic: Option<String>,
    /// The error that the response body gave, or why the request was refused.
    pub error: Option<String>,
    /// Where its time went, the line with the largest share first.
    pub waits: Vec<Wait>,
    /// Who else was in the worker: the likeliest holders of what it waited on first.
    pub neighbours: Vec<Neighbours>,
    /// How many more there were.
    pub neighbours_left_out: usize,
    /// Where it was last, innermost frame first: one stack for each branch that was waiting, or each thread.
    pub stacks: Vec<Vec<Frame>>,
    /// Why there is no stack, when one was wanted.
    pub no_stack: Option<&'static str>,
    /// The names of the spans that were open, outermost first.
    pub open_spans: Vec<String>,
    /// How many of the request's finished spans are missing from its trace, because it had too many to keep.
    pub spans_left_out: usize,
    /// The worker's index.
    pub worker_index: usize,
    /// How the worker died: a signal's name, or an exit status.
    pub worker_exit: Option<String>,
    /// The resident bytes of the worker that died, when it was last seen.
    pub worker_memory: Option<u64>,
}

impl Note {
    pub(crate) fn new(cause: Cause, request: Option<RequestInfo>, elapsed: Duration) -> Self {
        Self {
            cause,
            request,
            at: SystemTime::now(),
            elapsed,
            budget: None,
            wait: None,
            status: None,
            blocked: false,
            counted: false,
            count: 0,
            panic: None,
            error: None,
            waits: Vec::new(),
            neighbours: Vec::new(),
            neighbours_left_out: 0,
            stacks: Vec::new(),
            no_stack: None,
            open_spans: Vec::new(),
            spans_left_out: 0,
            worker_index: 0,
            worker_exit: None,
            worker_memory: None,
        }
    }

    /// The application's line that took the most time, in a followed child if that is what was waited for.
    #[must_use]
    pub fn location(&self) -> Option<&Frame> {
        let longest = self.waits.iter().map(|wait| &wait.frames);
        longest.chain(&self.stacks).find_map(|frames| wait::location(frames))
    }

    /// What that line waited on.
    #[must_use]
    pub fn waiting_on(&self) -> Option<WaitingOn> {
        self.longest_wait().map(|wait| wait.on)
    }

    /// The wait at [`location`](Self::location).
    fn longest_wait(&self) -> Option<&Wait> {
        self.waits.iter().find(|wait| wait::location(&wait.frames).is_some()).or(self.waits.first())
    }

    pub(crate) fn ids(&self) -> Option<TraceIds> {
        self.request.as_ref()?.ids
    }
}
