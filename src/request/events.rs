//! What observers are told about requests.

use std::{sync::Arc, time::Duration};

use crate::note::{Cause, Note, RequestInfo};

/// A step in a request's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RequestState {
    /// It queued too long, and was refused. No other step comes before or after.
    Expired,
    /// It was handed to the service.
    Started,
    /// It passed `slow_after`, and runs on.
    Slow,
    /// It ran out of its budget.
    TimedOut,
    /// The service answered it.
    Completed,
    /// It panicked, lost its client, or was cut by the drain.
    Aborted,
}

/// A request's step, with its times.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestEvent {
    /// The step.
    pub state: RequestState,
    /// The request, with its id.
    pub request: RequestInfo,
    /// How long it had queued, if `wait_timeout` is on and it carried a stamp.
    pub wait: Option<Duration>,
    /// The time it is allowed, as known at this step; `None` if it is exempt.
    pub budget: Option<Duration>,
    /// The time it has been served for.
    pub service: Duration,
    /// The note, if this step made one.
    pub note: Option<Arc<Note>>,
}

impl RequestEvent {
    pub(crate) fn of_note(note: &Arc<Note>) -> Option<Self> {
        Some(Self {
            state: match note.cause {
                Cause::Expired => RequestState::Expired,
                Cause::Slow => RequestState::Slow,
                Cause::Timeout => RequestState::TimedOut,
                _ => RequestState::Aborted,
            },
            request: note.request.clone()?,
            wait: note.wait,
            budget: note.budget,
            service: note.elapsed,
            note: Some(note.clone()),
        })
    }
}
