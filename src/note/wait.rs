//! Where a request's time went, and who else was there.

use std::time::Duration;

use super::{Frame, TraceIds};

/// The most children whose stacks go into one sample.
pub(crate) const MOST_CHILDREN: usize = 64;

/// What a line waits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitingOn {
    /// A permit, which is how most pools hand out connections.
    Semaphore,
    /// An asynchronous mutex or read-write lock.
    Lock,
    /// A peer on the network: a database, another service, or the client's upload.
    Socket,
    /// A sleep or an interval.
    Timer,
    /// A message, or room for one.
    Channel,
    /// A child that is not followed, or that could not be reached.
    Task,
    /// Its thread is blocked, in a system call or on a lock.
    Thread,
    /// Its thread computes.
    Cpu,
    /// Something that lastwords does not know.
    Other,
}

impl WaitingOn {
    /// The value of `lastwords.waiting_on`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Semaphore => "semaphore",
            Self::Lock => "lock",
            Self::Socket => "socket",
            Self::Timer => "timer",
            Self::Channel => "channel",
            Self::Task => "task",
            Self::Thread => "thread",
            Self::Cpu => "cpu",
            Self::Other => "other",
        }
    }
}

/// One place where a request was seen, and its share of the time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// An estimate from samples. Branches that are waited on together each have the whole time.
    pub time: Duration,
    /// About how many short waits that time was made of; `None` if the request hung there.
    pub short_waits: Option<u32>,
    /// What it waited on.
    pub on: WaitingOn,
    /// The name of the lock that its thread was blocked on, if that is a `static`.
    pub lock: Option<String>,
    /// Innermost first. Those of a followed child come before those of what awaits it.
    pub frames: Vec<Frame>,
    /// How many followed children were there when it was last seen; 0 for the request's own line.
    pub children: usize,
    /// Whether the request was still there when the note was written.
    pub last: bool,
    /// Where it waits, or may wait, for a child that is not followed: the call that would follow it.
    pub follow_with: Option<&'static str>,
}

/// Other requests, tasks or threads of the worker that have the same stack. Locks and pools keep no owner,
/// so these are the candidates for holding what a request waits on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Neighbours {
    /// Such as `GET /export`, `job reconcile`, `task` or `thread tokio-rt-worker`. Never a path.
    pub what: String,
    /// How many there are.
    pub count: usize,
    /// The oldest one's age; `None` for a thread.
    pub age: Option<Duration>,
    /// What they wait on; `None` if they have given no stack.
    pub on: Option<WaitingOn>,
    /// The name of the lock that their threads are blocked on, if that is a `static`.
    pub lock: Option<String>,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The server spans of the oldest few.
    pub(crate) traces: Vec<TraceIds>,
}

impl Neighbours {
    /// The trace ids of the oldest few, in hex.
    pub fn trace_ids(&self) -> impl Iterator<Item = String> {
        self.traces.iter().map(|ids| format!("{:032x}", ids.trace))
    }
}

/// The innermost frame of the application.
pub(crate) fn location(frames: &[Frame]) -> Option<&Frame> {
    frames.iter().find(|frame| frame.application)
}
