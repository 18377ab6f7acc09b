//! Where a handler is stuck: raw addresses taken cheaply, and turned into frames later.

mod select;
mod symbolizer;
mod symbols;
#[cfg(test)]
mod tests;

use std::{
    task::{Context, Waker},
    time::{Duration, Instant},
};

pub(crate) use symbolizer::Symbols;

use crate::{
    note::{Cause, Note},
    sys::{probe, snapshot::Snapshot, unwind},
    util::sync::Mutex,
};

/// The most waiting branches of one handler that are captured.
const BRANCHES: usize = 8;
/// How long a thread has to answer the signal. It takes longer only if it masks it or is not scheduled.
const SIGNAL_WAIT: Duration = Duration::from_millis(250);

pub(crate) const CAPPED: &str = "left out, because many requests failed in the same second";

/// What could be had of a handler's position.
#[derive(Debug)]
pub(crate) enum Capture {
    /// Stacks taken on the handler's own thread.
    Taken(Vec<Vec<usize>>),
    /// Stacks that other threads were asked for.
    Asked(Vec<Snapshot>),
    /// None, and why.
    Missing(&'static str),
    /// None was wanted.
    Nothing,
}

impl Capture {
    /// Runs `poll`, and takes a stack wherever a future inside it gets ready to wait.
    pub(crate) fn awaiting<T>(waker: &Waker, poll: impl FnOnce(&mut Context<'_>) -> T) -> (T, Self) {
        let stacks = Mutex::new(Vec::new());
        let on_clone = || {
            let mut stacks = stacks.lock();
            if stacks.len() < BRANCHES {
                stacks.push(unwind::here());
            }
        };
        let polled = probe::with_waker(waker, &on_clone, |waker| poll(&mut Context::from_waker(waker)));
        let stacks = std::mem::take(&mut *stacks.lock());
        let unseen = Self::Missing("the handler waits on something that registers no waker");
        (polled, if stacks.is_empty() { unseen } else { Self::Taken(stacks) })
    }

    /// Symbolizes the stacks into `note`, or gives their offsets once it is `pressed` for time.
    pub(crate) fn write(self, note: &mut Note, symbols: &mut Symbols, pressed: impl Fn() -> bool) {
        let branches = matches!(self, Self::Taken(_));
        let (stacks, otherwise) = match self {
            Self::Taken(stacks) => (stacks, "no code of the application was running or waiting"),
            Self::Asked(snapshots) => {
                let deadline = Instant::now() + SIGNAL_WAIT;
                let stacks: Vec<_> = snapshots.into_iter().filter_map(|asked| asked.wait(deadline)).collect();
                (stacks, "the thread did not give its stack when signalled")
            }
            Self::Missing(why) => (Vec::new(), why),
            Self::Nothing => return,
        };
        let mut stacks = symbols.frames(stacks, pressed);
        if note.cause == Cause::Stuck && !stacks.iter().all(|stack| select::is_idle(stack)) {
            stacks.retain(|stack| !select::is_idle(stack));
        }
        note.stacks = select::readable(stacks.into_iter());
        if branches {
            select::sort_branches(&mut note.stacks);
        }
        note.no_stack = note.stacks.is_empty().then_some(otherwise);
    }
}
