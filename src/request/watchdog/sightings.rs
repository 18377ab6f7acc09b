//! Which threads are inside a request's code, for how long they have been, and which of them are blocked.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering},
};

use crate::{
    request::{
        blocking::RouteKey,
        group::RequestGroup,
        state::{Event, TICK},
        table,
        threads::{self, OnePoll, Runner, ThreadState, WATCHED},
    },
    sys::threads::activity,
    util::clock::{self, MILLISECOND, NEVER, Nanos},
};

/// Ticking stops when no thread has entered or left a request for this long.
const QUIET: Nanos = 200 * MILLISECOND;
/// A poll that has computed for this long is blocked. Shorter ones would gain nothing from more threads.
const LONGEST_COMPUTATION: Nanos = 100 * MILLISECOND;

/// Relaxed: a plain counter.
static TICKS: AtomicU64 = AtomicU64::new(0);

/// A count that goes up every [`TICK`] while any request's code is being run.
#[cfg(feature = "serve")]
#[inline]
pub(crate) fn ticks() -> u64 {
    TICKS.load(Ordering::Relaxed)
}

#[derive(Debug)]
struct Sighting {
    thread: &'static ThreadState,
    steps: u64,
    since: Nanos,
    /// Whose code the thread runs, once that has outlasted a tick.
    owners: Option<Vec<Owner>>,
    /// It has been seen asleep in that code, or has computed for too long.
    blocked: bool,
    /// Its processor time when the poll had outlasted a tick.
    first_cpu_time: Option<Nanos>,
}

#[derive(Debug)]
struct Owner {
    group: Weak<RequestGroup>,
    route: RouteKey,
}

impl Sighting {
    fn new(thread: &'static ThreadState, steps: u64, since: Nanos) -> Self {
        Self { thread, steps, since, owners: None, blocked: false, first_cpu_time: None }
    }

    fn polling_for(&self, now: Nanos) -> Nanos {
        if self.steps % 2 == 1 { now.saturating_sub(self.since) } else { 0 }
    }

    fn routes(&self, group: &Arc<RequestGroup>) -> impl Iterator<Item = RouteKey> {
        let owners = self.owners.iter().flatten();
        owners.filter(|owner| owner.group.as_ptr() == Arc::as_ptr(group)).map(|owner| owner.route)
    }
}

#[derive(Debug, Default)]
pub(super) struct Sightings {
    all: Vec<Sighting>,
    /// When any thread last entered or left a request.
    moved_at: Nanos,
    /// When the next tick is, while there is traffic.
    tick_at: Nanos,
    /// This round is a tick.
    ticked: bool,
    /// How many of the runtimes' own threads are in a poll that has outlasted a tick, and in one that has
    /// gone on for longer than a computation may.
    held: (usize, usize),
}

impl Sightings {
    /// Looks at every thread, and returns when to look again.
    pub(super) fn look(&mut self, now: Nanos) -> Nanos {
        let added = threads::added_since(self.all.len());
        self.all.extend(added.into_iter().map(|thread| Sighting::new(thread, 0, now)));
        for sighting in &mut self.all {
            let steps = sighting.thread.steps();
            if steps != sighting.steps {
                *sighting = Sighting::new(sighting.thread, steps, now);
                self.moved_at = now;
            }
        }
        let held_for = |time| {
            self.all.iter().filter(|it| it.polling_for(now) >= time && !it.thread.is_off_runtime()).count()
        };
        self.held = (held_for(TICK), held_for(LONGEST_COMPUTATION));
        self.ticked = now >= self.tick_at;
        if self.ticked {
            self.tick_at = now + TICK;
            TICKS.fetch_add(1, Ordering::Relaxed);
            self.find_owners(now);
            self.find_blocked(now);
        }
        let busy = self.still_for(now) < QUIET;
        // Relaxed: see `Running::enter`. The tick after the flag is cleared is the last one.
        if WATCHED.swap(busy, Ordering::Relaxed) || busy { self.tick_at } else { NEVER }
    }

    /// Tells the entries whose poll has just outlasted a tick.
    fn find_owners(&mut self, now: Nanos) {
        let mut new = vec![false; self.all.len()];
        for (sighting, new) in self.all.iter_mut().zip(&mut new) {
            if sighting.polling_for(now) >= TICK && sighting.owners.is_none() {
                sighting.owners = Some(Vec::new());
                *new = true;
            }
        }
        if !new.contains(&true) {
            return;
        }
        for slot in table::slots() {
            let Some(index) = slot.runner().map(Runner::index).filter(|index| new.get(*index) == Some(&true))
            else {
                continue;
            };
            let found = slot.with(|entry| {
                let may_block = entry.links().task().is_some_and(|task| task.blocking);
                (entry.is_held() && !may_block && !entry.group().follows_tokio_clock()).then(|| {
                    entry.handle_at(Event::LongPoll, now);
                    let owner = Owner { group: Arc::downgrade(entry.group()), route: RouteKey::of(entry) };
                    (owner, entry.responder().cloned())
                })
            });
            let Some((owner, responder)) = found else { continue };
            self.all[index].owners.get_or_insert_default().push(owner);
            if let Some(responder) = responder {
                responder.found_long_poll();
            }
        }
    }

    fn find_blocked(&mut self, now: Nanos) {
        for sighting in &mut self.all {
            if !sighting.blocked && sighting.owners.as_ref().is_some_and(|owners| !owners.is_empty()) {
                let poll = OnePoll::new(sighting.thread, sighting.steps);
                let blocked = match activity(poll.thread()) {
                    // Not by the clock: on a busy machine, a thread may wait that long for a processor.
                    Some(activity) => {
                        let cpu_time = clock::nanos(activity.cpu_time);
                        let computed =
                            cpu_time.saturating_sub(*sighting.first_cpu_time.get_or_insert(cpu_time));
                        activity.asleep || computed >= LONGEST_COMPUTATION
                    }
                    None => sighting.polling_for(now) >= LONGEST_COMPUTATION,
                };
                sighting.blocked = blocked && poll.goes_on();
            }
        }
    }

    /// Whether this round is a tick that has found a poll longer than the last one.
    pub(super) fn found_long_poll(&self) -> bool {
        self.ticked && self.all.iter().any(|sighting| sighting.owners.is_some())
    }

    pub(super) fn still_for(&self, now: Nanos) -> Nanos {
        now.saturating_sub(self.moved_at)
    }

    pub(super) fn holds_any_thread(&self) -> bool {
        self.held.0 > 0
    }

    pub(super) fn holds_threads(&self, count: usize) -> bool {
        self.held.1 >= count
    }

    /// The poll that `runner` is in and for how long it has been, if it was seen in that poll.
    pub(super) fn poll_of(&self, runner: Runner, now: Nanos) -> Option<(OnePoll, Nanos)> {
        let sighting = self.all.get(runner.index())?;
        let poll = OnePoll::new(sighting.thread, sighting.steps);
        poll.goes_on().then(|| (poll, sighting.polling_for(now)))
    }

    /// The route of each thread that the group's code blocks.
    pub(super) fn blocked_routes(&self, group: &Arc<RequestGroup>) -> impl Iterator<Item = RouteKey> {
        self.all.iter().filter(|sighting| sighting.blocked).flat_map(|sighting| sighting.routes(group))
    }

    /// How many of those threads the runtime has lost, because their polls were not handed over.
    pub(super) fn lost_threads(&self, group: &Arc<RequestGroup>) -> usize {
        let lost =
            |it: &&Sighting| it.blocked && !it.thread.is_off_runtime() && it.routes(group).next().is_some();
        self.all.iter().filter(lost).count()
    }

    /// Whether `runner` is one of the runtime's own threads.
    pub(super) fn is_on_runtime(&self, runner: Runner) -> bool {
        self.all.get(runner.index()).is_some_and(|sighting| !sighting.thread.is_off_runtime())
    }
}
