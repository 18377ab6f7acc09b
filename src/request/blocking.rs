//! Keeps a runtime serving while handlers block its threads.
//!
//! A poll inside `block_in_place` first hands its thread's share of the runtime to another thread, so it
//! can block without holding up any other. That costs more than a whole request, so it is done only for
//! the routes that have been seen to block, and for all of them while a thread is lost to a poll that
//! was not handed over.

mod reserve;

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::Waker,
    thread::{self, ThreadId},
};

use tokio::runtime::Handle;

pub(super) use self::reserve::Reserve;
use super::{entry::Entry, table::Slot, threads};
use crate::{
    recorder::requests::RequestRecord,
    util::{
        clock::{Nanos, SECOND},
        sync::Mutex,
    },
};

/// With this many polls handed over, new requests to the routes that block are refused.
pub(super) const MOST_BLOCKED: usize = 256;
/// With this many, so are the requests to those routes that have begun, which may block after an `.await`.
const MOST_WITH_BEGUN: usize = MOST_BLOCKED + 128;
/// With this many so is every request that [`applies_to`] holds for, because tokio's blocking pool has 512 threads by default.
pub(crate) const MOST_HANDED_OVER: usize = MOST_WITH_BEGUN + 64;
/// With this many polls handed over that have not been seen to block, the routes that block wait their turn,
/// and with twice as many all do. Otherwise a server that is only short of processors would start thread after thread.
const MOST_UNPROVEN: usize = 32;
/// A route counts as one that blocks if it holds this many threads, and not for one slow poll.
const FEWEST_FOR_REFUSAL: usize = 4;
/// How much longer a route's polls are handed over each time that it is seen to block, and how long at most.
/// A poll that once waited a moment for a lock must not cost its route for long.
const REMEMBERED: Nanos = SECOND / 2;
const LONGEST_REMEMBERED: Nanos = 10 * SECOND;

/// The routes whose polls some worker may hand over. Relaxed: a poll that misses its route is one more that may block.
static ACTIVE: AtomicU64 = AtomicU64::new(0);

/// Whether this entry's polls may have to be handed over.
#[inline]
pub(super) fn applies_to(slot: &'static Slot) -> bool {
    let active = RouteSet(ACTIVE.load(Ordering::Relaxed));
    !active.is_empty() && active.may_have(slot)
}

pub(super) fn set_active(routes: RouteSet) {
    if ACTIVE.load(Ordering::Relaxed) != routes.0 {
        ACTIVE.store(routes.0, Ordering::Relaxed);
    }
}

/// Like `set_active`, and leaves the routes of other workers in.
pub(super) fn add_active(routes: RouteSet) {
    set_active(routes.union(RouteSet(ACTIVE.load(Ordering::Relaxed))));
}

/// A bit for each route. Several routes share one, so only "no" is certain.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RouteSet(u64);

impl RouteSet {
    const ALL: Self = Self(u64::MAX);

    fn of(key: RouteKey) -> Self {
        Self(1 << (key.0 >> 58))
    }

    pub(super) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[cold]
    fn may_have(self, slot: &'static Slot) -> bool {
        self.0 & Self::of(slot.with(|entry| RouteKey::of(entry))).0 != 0
    }
}

/// Stands for a route, a job's name or the place where a task was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RouteKey(u64);

impl RouteKey {
    pub(super) fn of(entry: &Entry) -> Self {
        if let Some(task) = entry.links().task() {
            // Fibonacci hashing, which spreads addresses over the high bits. A request may have thousands of tasks.
            return Self(
                (std::ptr::from_ref(task.started_at).addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            );
        }
        let mut hasher = DefaultHasher::new();
        entry.record().map(RequestRecord::route_or_path).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// A worker's defence against blocked threads.
#[derive(Debug, Default)]
pub(crate) struct Blocking {
    /// Set under `serve` and `run`, to the thread that called them. That one may be in a `LocalSet`.
    server_thread: OnceLock<ThreadId>,
    reserve: OnceLock<Reserve>,
    policy: Mutex<Policy>,
    /// The polls that are inside `block_in_place`. Relaxed: a plain counter.
    handed_over: AtomicUsize,
}

#[derive(Debug, Default)]
struct Policy {
    every_route: bool,
    /// How many threads have been seen blocked.
    blocked: usize,
    routes: HashMap<RouteKey, BlockingRoute>,
    /// The tasks that wait their turn. One is woken when a poll that was handed over ends, and all after the last
    /// and at each update. If they only yielded, no thread would be idle, and so none would take the tasks that a
    /// lost one has queued.
    waiting: VecDeque<Waker>,
}

#[derive(Debug)]
struct BlockingRoute {
    remembered_until: Nanos,
    blocked: usize,
}

impl Blocking {
    /// Allows polls to be handed over, if the calling runtime can do that.
    #[cfg(feature = "serve")]
    pub(crate) fn enable(&self) {
        if Handle::current().runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread {
            self.server_thread.get_or_init(|| thread::current().id());
        }
    }

    /// Keeps one of the runtime's threads back, for when all the others are blocked.
    #[cfg(feature = "supervisor")]
    pub(crate) fn keep_reserve(&self, runtime: &Handle) {
        self.reserve.get_or_init(Reserve::default).park(runtime);
    }

    /// Gives the reserve back for good, so that the runtime can shut down.
    #[cfg(feature = "supervisor")]
    pub(crate) fn close_reserve(&self) {
        if let Some(reserve) = self.reserve() {
            reserve.close();
        }
    }

    pub(super) fn reserve(&self) -> Option<&Reserve> {
        self.reserve.get()
    }

    pub(super) fn is_at_limit(&self) -> bool {
        self.handed_over.load(Ordering::Relaxed) >= MOST_BLOCKED
    }

    /// Takes the route of each blocked thread, and gives those whose polls are handed over from now on.
    pub(super) fn update(
        &self,
        blocked: impl Iterator<Item = RouteKey>,
        every_route: bool,
        now: Nanos,
    ) -> RouteSet {
        if self.server_thread.get().is_none() {
            return RouteSet::default();
        }
        let mut policy = self.policy.lock();
        policy.every_route = every_route;
        policy.routes.retain(|_, route| {
            route.blocked = 0;
            now < route.remembered_until
        });
        for key in blocked {
            let route =
                policy.routes.entry(key).or_insert(BlockingRoute { remembered_until: now, blocked: 0 });
            route.remembered_until = (route.remembered_until + REMEMBERED).min(now + LONGEST_REMEMBERED);
            route.blocked += 1;
        }
        policy.blocked = policy.routes.values().map(|route| route.blocked).sum();
        let routes = policy.routes.keys().copied().map(RouteSet::of);
        let routes =
            if every_route { RouteSet::ALL } else { routes.fold(RouteSet::default(), RouteSet::union) };
        let waiting = std::mem::take(&mut policy.waiting);
        drop(policy);
        waiting.into_iter().for_each(Waker::wake);
        routes
    }

    fn end_hand_over(&self) {
        let was_last = self.handed_over.fetch_sub(1, Ordering::Relaxed) == 1;
        let mut policy = self.policy.lock();
        // Those that were woken may have been cancelled, and then no later end would wake the rest.
        let count = if was_last { policy.waiting.len() } else { policy.waiting.len().min(1) };
        let next: Vec<_> = policy.waiting.drain(..count).collect();
        drop(policy);
        next.into_iter().for_each(Waker::wake);
    }

    fn hands_over(&self, key: RouteKey) -> bool {
        let policy = self.policy.lock();
        policy.every_route || policy.routes.contains_key(&key)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Poll,
    /// Not yet. The task will be woken.
    Wait,
    Refuse,
}

/// Whether there is a thread to spare for a poll that may block.
#[cold]
pub(super) fn admit(slot: &'static Slot, first_poll: bool, waker: &Waker) -> Admission {
    slot.with(|entry| {
        let blocking = entry.group().blocking();
        let handed_over = || blocking.handed_over.load(Ordering::Relaxed);
        // A poll inside another's has its thread, and one that has its verdict runs nothing.
        if handed_over() < MOST_UNPROVEN || threads::current().is_some() || !entry.state().is_open() {
            return Admission::Poll;
        }
        let mut policy = blocking.policy.lock();
        // Under the lock, so that each poll that is counted here will find this one waiting when it ends.
        let handed_over = handed_over();
        let route = policy.routes.get(&RouteKey::of(entry));
        let limit = match route.is_some_and(|route| route.blocked >= FEWEST_FOR_REFUSAL) {
            true if first_poll => MOST_BLOCKED,
            true => MOST_WITH_BEGUN,
            false => MOST_HANDED_OVER,
        };
        let unproven = handed_over.saturating_sub(policy.blocked);
        if handed_over >= limit && !entry.state().kind().is_task() {
            Admission::Refuse
        } else if (route.is_some() && unproven >= MOST_UNPROVEN)
            || (policy.every_route && unproven >= 2 * MOST_UNPROVEN)
        {
            policy.waiting.push_back(waker.clone());
            Admission::Wait
        } else {
            Admission::Poll
        }
    })
}

/// Runs `work`, handed over if its route calls for that. It is told whether it was.
#[cold]
pub(super) fn run<T>(slot: &'static Slot, work: impl FnOnce(bool) -> T) -> T {
    // A poll inside another's goes by that one.
    if threads::current().is_some() {
        return work(false);
    }
    let (group, key) = slot.with(|entry| (entry.group().clone(), RouteKey::of(entry)));
    let blocking = group.blocking();
    let on_own_runtime = Handle::try_current().ok().map(|current| current.id())
        == group.runtime().map(Handle::id)
        && blocking.server_thread.get().is_some_and(|id| *id != thread::current().id());
    if !(on_own_runtime && blocking.hands_over(key)) {
        return work(false);
    }
    let mut work = Some(work);
    let mut run_once = |handed_over| work.take().expect("the work is run once")(handed_over);
    blocking.handed_over.fetch_add(1, Ordering::Relaxed);
    // `work` catches its own panics. tokio's comes before the call, in a `LocalSet`, which it has no way to ask about.
    let ran = catch_unwind(AssertUnwindSafe(|| block_in_place(|| run_once(true))));
    blocking.end_hand_over();
    ran.unwrap_or_else(|_| run_once(false))
}

#[cfg(feature = "serve")]
use tokio::task::block_in_place;

/// Without a server, nothing is ever handed over.
#[cfg(not(feature = "serve"))]
fn block_in_place<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(test)]
mod tests {
    use std::{iter, sync::Arc};

    use super::*;
    use crate::util::sync::Wakes;

    #[test]
    fn waiting_tasks_are_woken_one_for_each_end_and_all_after_the_last_or_an_update() {
        let (blocking, wakes) = (Blocking::default(), Arc::<Wakes>::default());
        let wait = |count| blocking.policy.lock().waiting.extend(iter::repeat_n(wakes.clone().into(), count));
        let woken = || wakes.0.swap(0, Ordering::Relaxed);
        blocking.server_thread.set(thread::current().id()).unwrap();
        blocking.handed_over.store(2, Ordering::Relaxed);

        wait(5);
        blocking.end_hand_over();
        assert_eq!(woken(), 1);
        blocking.update(iter::empty(), false, 0);
        assert_eq!(woken(), 4);
        wait(3);
        blocking.end_hand_over();
        assert_eq!(woken(), 3);
    }
}
