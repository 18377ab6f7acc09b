//! Who else was in the worker: the other requests and tasks, and the threads that something else blocks.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Position, Symbols, described::Described, select};
use crate::{
    note::{Neighbours, Note, TraceIds, WaitingOn, wait},
    sys::{snapshot::ThreadId, threads},
    util::sync::Mutex,
};

/// How many groups a note shows, and how many of them may be streams and loops, which are old by design.
const SHOWN: usize = 6;
const LONG_LIVED_SHOWN: usize = 3;
/// The most groups of each of those two kinds that are symbolized for a note.
const MOST_DESCRIBED: usize = 32;
/// The most threads that are looked at for a note, the longest that this may take, and for how long that
/// look serves further notes.
const MOST_THREADS: usize = 256;
const LONGEST_LOOK: Duration = Duration::from_millis(250);
const THREADS_REUSED_FOR: Duration = Duration::from_millis(250);

/// Entries with the same name and the same raw stack.
#[derive(Clone, Debug)]
pub(crate) struct Sighted {
    pub(crate) what: String,
    pub(crate) long_lived: bool,
    pub(crate) position: Option<Arc<Position>>,
    pub(crate) count: usize,
    pub(crate) age: Option<Duration>,
    pub(crate) traces: Vec<TraceIds>,
}

impl Sighted {
    pub(crate) const MOST_TRACES: usize = 3;

    /// The application's threads other than `known`, which run entries. With `all` false, only those that
    /// are asleep.
    pub(crate) fn threads(known: &[ThreadId], all: bool) -> Vec<(ThreadId, Self)> {
        let began = Instant::now();
        let others = threads::of_application().into_iter().filter(|thread| !known.contains(&thread.id));
        let wanted = others.filter(|thread| all || threads::is_asleep(thread.id)).take(MOST_THREADS);
        let sighted = wanted.take_while(|_| began.elapsed() < LONGEST_LOOK).filter_map(|thread| {
            let sighted = Self {
                position: Some(Arc::new(Position::of_thread(thread.id)?)),
                what: format!("thread {}", thread.name),
                // A task that blocks is a fault, while other threads wait and compute by design.
                long_lived: !thread.is_tokios(),
                count: 1,
                age: None,
                traces: Vec::new(),
            };
            Some((thread.id, sighted))
        });
        sighted.collect()
    }

    fn is_blocked(&self) -> bool {
        matches!(self.position.as_deref(), Some(Position::Blocked { .. }))
    }

    /// Symbolizes the groups, and joins those that are at the same line. Each comes with whether it is
    /// long-lived. Blocked ones are first, then the oldest.
    pub(crate) fn describe(
        mut sighted: Vec<Self>,
        symbols: &mut Symbols,
        pressed: impl Fn() -> bool,
    ) -> Vec<(Neighbours, bool)> {
        sighted.sort_by_key(Self::rank);
        let described = Described::of(sighted.iter().filter_map(|it| it.position.as_ref()), symbols, pressed);
        let mut groups: Vec<(Neighbours, bool)> = Vec::new();
        for Self { what, long_lived, position, count, age, traces } in sighted {
            let branch = position.and_then(|position| described.branches(&position).first().cloned());
            let is_thread = age.is_none();
            if is_thread
                && branch.as_ref().is_none_or(|it| it.idle || !it.frames.iter().any(|it| it.application))
            {
                continue;
            }
            let on = branch.as_ref().map(|branch| branch.on);
            let (lock, frames) = branch.map(|branch| (branch.lock, branch.frames)).unwrap_or_default();
            let same = |(group, _): &&mut (Neighbours, bool)| {
                group.what == what
                    && group.on == on
                    && group.lock == lock
                    && select::same_place(&group.frames, &frames)
            };
            match groups.iter_mut().find(same) {
                Some((group, _)) => {
                    group.count += count;
                    group.traces.extend(traces);
                    group.traces.truncate(Self::MOST_TRACES);
                }
                None => groups.push((Neighbours { what, count, age, on, lock, frames, traces }, long_lived)),
            }
        }
        groups
    }

    fn rank(&self) -> impl Ord + use<> {
        (self.long_lived && self.age.is_none(), !self.is_blocked(), self.long_lived, Reverse(self.age))
    }
}

/// Fills in the note's neighbours. `running` are the threads that `sighted` accounts for.
pub(crate) fn write_others(
    note: &mut Note,
    mut sighted: Vec<Sighted>,
    running: &[ThreadId],
    symbols: &mut Symbols,
    pressed: impl Fn() -> bool,
) {
    // Nothing in this process holds a timer or a socket back.
    if !matches!(note.waiting_on(), Some(WaitingOn::Timer | WaitingOn::Socket)) {
        sighted.extend(recent_threads(running, note.blocked));
    }
    let total: usize = sighted.iter().filter(|it| it.age.is_some()).map(|it| it.count).sum();
    sighted.sort_by_key(Sighted::rank);
    let mut described = [0; 2];
    sighted.retain(|it| {
        described[usize::from(it.long_lived)] += usize::from(it.age.is_some());
        it.age.is_none() || described[usize::from(it.long_lived)] <= MOST_DESCRIBED
    });

    let mut groups = Sighted::describe(sighted, symbols, pressed);
    // Stable, so that the oldest stay first among equals.
    groups.sort_by_cached_key(|(group, long_lived)| Suspicion::of(group, *long_lived, note));
    // Each kind keeps its part of the room, and may have what the other leaves.
    let short_lived = groups.iter().filter(|(_, long_lived)| !long_lived).count();
    let long_room = (groups.len() - short_lived).min(LONG_LIVED_SHOWN.max(SHOWN.saturating_sub(short_lived)));
    let mut room = [SHOWN - long_room, long_room];
    for (group, long_lived) in groups {
        if room[usize::from(long_lived)] > 0 {
            room[usize::from(long_lived)] -= 1;
            note.neighbours.push(group);
        }
    }
    let shown: usize = note.neighbours.iter().filter(|it| it.age.is_some()).map(|it| it.count).sum();
    note.neighbours_left_out = total - shown;
}

/// How likely a group is to hold what a note's request waits on, the likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    BlocksRuntime,
    OlderRequest,
    BusyTask,
    YoungerRequest,
    /// It waits for the same thing.
    Waiter,
    IdleTask,
}

impl Suspicion {
    fn of(group: &Neighbours, long_lived: bool, note: &Note) -> Self {
        let waits_alike = note.longest_wait().filter(|wait| group.on == Some(wait.on)).is_some_and(|wait| {
            // The other side of a deadlock also waits on a lock, so there only the line tells.
            let by_call = matches!(wait.on, WaitingOn::Semaphore | WaitingOn::Channel);
            wait::location(&group.frames) == wait::location(&wait.frames)
                || (by_call && group.frames.first() == wait.frames.first())
        });
        match group.on {
            _ if waits_alike => Self::Waiter,
            Some(WaitingOn::Timer | WaitingOn::Channel | WaitingOn::Task) | None if long_lived => {
                Self::IdleTask
            }
            _ if long_lived => Self::BusyTask,
            Some(WaitingOn::Thread | WaitingOn::Cpu) => Self::BlocksRuntime,
            _ if group.age > Some(note.elapsed) => Self::OlderRequest,
            _ => Self::YoungerRequest,
        }
    }
}

fn recent_threads(known: &[ThreadId], all: bool) -> Vec<Sighted> {
    type Look = (Instant, Vec<(ThreadId, Sighted)>);
    static RECENT: Mutex<[Option<Look>; 2]> = Mutex::new([None, None]);
    let recent = &mut RECENT.lock()[usize::from(all)];
    recent.take_if(|(at, _)| at.elapsed() > THREADS_REUSED_FOR);
    let (_, threads) = recent.get_or_insert_with(|| {
        let threads = Sighted::threads(known, all);
        (Instant::now(), threads)
    });
    threads.iter().filter(|(id, _)| !known.contains(id)).map(|(_, thread)| thread.clone()).collect()
}
