//! Taking stacks, as raw addresses.

use std::{
    hint::black_box,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use super::{Symbols, select};
use crate::{
    note::{Cause, Note},
    sys::{
        probe,
        snapshot::{Snapshot, ThreadId},
        threads, unwind,
    },
    util::sync::Mutex,
};

/// The most waiting branches of one future that are kept, and the most that are unwound to find different ones.
const BRANCHES: usize = 8;
const UNWOUND: usize = 64;
/// The most polls that are made in order to find the same branches twice in a row.
const POLLS: usize = 4;
/// How long a thread has to answer the signal. It takes longer only if it masks it or is not scheduled.
const SIGNAL_WAIT: Duration = Duration::from_millis(250);

pub(crate) const CAPPED: &str = "left out, because many requests failed in the same second";
const NO_WAKER: &str = "the handler waits on something that registers no waker";
const NO_ANSWER: &str = "the thread moved on, or did not give its stack";

/// Runs `work`. A stack is shown from this frame inward, because the rest is the same for every request.
#[inline(always)]
pub(crate) fn request_boundary<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// The stack of the panic whose hook is calling.
#[inline(never)]
pub(crate) fn in_panic_hook() -> Vec<usize> {
    black_box(unwind::here())
}

/// Tells a parent that is being probed that it waits here for a child, which gives its own stack. The result
/// must be kept until the parent's poll has ended.
#[inline(never)]
pub(crate) fn awaits_followed_child(waker: &Waker) -> Option<Waker> {
    probe::is_probe(waker).then(|| black_box(waker.clone()))
}

/// Where a future or a thread is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Position {
    /// A stack for each thing that it waits on. None if it registers no waker.
    Awaiting(Vec<Vec<usize>>),
    Blocked {
        stack: Vec<usize>,
        asleep: bool,
        /// The address that it sleeps on, if it waits for another thread.
        futex: Option<usize>,
    },
}

impl Position {
    /// Never makes a system call of the thread's fail. May block for a moment.
    pub(crate) fn of_thread(thread: ThreadId) -> Option<Self> {
        let (asleep, futex) = (threads::is_asleep(thread), threads::futex_of(thread));
        Some(Self::Blocked { stack: thread.peek()?, asleep, futex })
    }

    pub(crate) fn first_stack(&self) -> Option<&[usize]> {
        self.stacks().first().map(Vec::as_slice)
    }

    pub(crate) fn stacks(&self) -> &[Vec<usize>] {
        match self {
            Self::Awaiting(stacks) => stacks,
            Self::Blocked { stack, .. } => std::slice::from_ref(stack),
        }
    }
}

/// What could be had of a handler's position.
#[derive(Debug)]
pub(crate) enum Capture {
    /// Stacks that have been taken.
    Taken(Vec<Vec<usize>>),
    /// The stack that a blocked thread was asked for.
    Thread { snapshot: Snapshot, asleep: bool, futex: Option<usize> },
    /// The stack of a thread that may be healthy, to be taken when the note is written.
    Peek(ThreadId),
    /// None, and why.
    Missing(&'static str),
    /// None was wanted.
    Nothing,
}

impl Capture {
    /// Polls, and takes a stack wherever a future inside gets ready to wait.
    pub(crate) fn awaiting<T>(
        waker: &Waker,
        poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> (Poll<T>, Self) {
        let mut before = Vec::new();
        let mut polls = 0;
        loop {
            let (polled, mut stacks) = probing_poll(waker, poll);
            polls += 1;
            // A wait that ends within the poll may leave its waker behind, though it is not waited on beside
            // the next one. A poll in which nothing ends shows only what is.
            let settled = stacks.len() == before.len() && stacks.iter().all(|stack| before.contains(stack));
            if polled.is_ready() || stacks.len() <= 1 || settled {
                return (polled, Self::Taken(stacks));
            }
            if polls == POLLS {
                return (polled, Self::Taken(stacks.split_off(stacks.len() - 1)));
            }
            before = stacks;
        }
    }

    /// Asks a blocked thread for its stack, and returns at once.
    pub(crate) fn of_thread(thread: ThreadId) -> Self {
        let (asleep, futex) = (threads::is_asleep(thread), threads::futex_of(thread));
        Snapshot::ask(thread).map_or(Self::Missing(NO_ANSWER), |snapshot| Self::Thread {
            snapshot,
            asleep,
            futex,
        })
    }

    /// What a probing poll has found.
    pub(crate) fn into_position(self) -> Position {
        self.resolve(|| true).unwrap_or(Position::Awaiting(Vec::new()))
    }

    pub(crate) fn is_capped(&self) -> bool {
        matches!(self, Self::Missing(CAPPED))
    }

    /// The position, or why there is none if one was wanted. May block for a moment. `still_there` says
    /// whether a thread is still in the poll that the stack is to be of.
    pub(crate) fn resolve(
        self,
        still_there: impl FnOnce() -> bool,
    ) -> Result<Position, Option<&'static str>> {
        let of_thread = match self {
            Self::Taken(stacks) => return Ok(Position::Awaiting(stacks)),
            Self::Thread { snapshot, asleep, futex } => snapshot
                .wait(Instant::now() + SIGNAL_WAIT)
                .map(|stack| Position::Blocked { stack, asleep, futex }),
            Self::Peek(thread) => Position::of_thread(thread),
            Self::Missing(why) => return Err(Some(why)),
            Self::Nothing => return Err(None),
        };
        of_thread.filter(|_| still_there()).ok_or(Some(NO_ANSWER))
    }

    /// Symbolizes the stacks into `note`, or gives their offsets once it is `pressed` for time.
    pub(crate) fn write(self, note: &mut Note, symbols: &mut Symbols, pressed: impl Fn() -> bool) {
        match self.resolve(|| true) {
            Ok(position) => {
                let mut stacks = symbols.frames(position.stacks().to_vec(), pressed);
                if note.cause == Cause::Stuck && !stacks.iter().all(|stack| select::is_idle(stack)) {
                    stacks.retain(|stack| !select::is_idle(stack));
                }
                note.stacks = select::readable(stacks.into_iter());
                note.no_stack = note.stacks.is_empty().then_some(why_empty(&position));
            }
            Err(why) => note.no_stack = why,
        }
    }
}

/// A clone of a probe. The wait that it was made for has ended when it is gone.
struct Registered(Waker);

impl Wake for Registered {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
    }
}

/// One poll, and the different stacks at which it registered its waker and still waits. If every wait has
/// ended already, the last of them.
fn probing_poll<T>(
    waker: &Waker,
    poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
) -> (Poll<T>, Vec<Vec<usize>>) {
    let waits = Mutex::new(Vec::new());
    let on_clone = |real: &Waker| {
        let (local, mut waits) = (&waits, waits.lock());
        if waits.len() == UNWOUND {
            return real.clone();
        }
        let clone = Arc::new(Registered(real.clone()));
        waits.push((unwind::out_to(local), Arc::downgrade(&clone)));
        Waker::from(clone)
    };
    let polled = probe::with_waker(waker, &on_clone, |waker| {
        request_boundary(|| poll(&mut Context::from_waker(waker)))
    });
    let (mut different, mut ended) = (Vec::new(), None);
    for (stack, clone) in waits.lock().drain(..) {
        if clone.strong_count() == 0 {
            ended = Some(stack);
        } else if different.len() < BRANCHES && !different.contains(&stack) {
            different.push(stack);
        }
    }
    (polled, if different.is_empty() { Vec::from_iter(ended) } else { different })
}

/// Why a position has given nothing to show.
pub(super) fn why_empty(position: &Position) -> &'static str {
    if position.stacks().is_empty() { NO_WAKER } else { "no code of the application was running or waiting" }
}
