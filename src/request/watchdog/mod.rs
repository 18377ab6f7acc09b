//! The one thread that keeps every deadline. It runs no code of the application's, and never logs.

mod heartbeat;
#[cfg(all(test, lastwords_loom))]
mod model;
mod starvation;
mod threads;
mod visit;

use std::{
    cell::Cell,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use self::{heartbeat::Heartbeat, threads::Threads};
use crate::{
    request::{group::RequestGroup, reporter, table},
    util::{
        clock,
        clock::{MILLISECOND, NEVER, Nanos, SECOND},
        sync,
        sync::Mutex,
    },
};

/// How often the threads are looked at while there is traffic. A poll that outlasts a tick blocks.
const TICK: Nanos = 5 * MILLISECOND;
/// The shortest sleep, so that deadlines close together are met in one round.
const GRAIN: Nanos = MILLISECOND / 4;
/// This many unanswered timeouts in one round are a crowd, for which rounds are further apart.
const CROWD: usize = 16;
const CROWDED_GRAIN: Nanos = MILLISECOND;
/// Waking later than planned by this much means that the process or the machine was paused.
const PAUSE: Nanos = SECOND / 2;

/// Workers that the watchdog has not seen yet.
static ARRIVALS: Mutex<Vec<Weak<RequestGroup>>> = Mutex::new(Vec::new());

/// Watches over `worker` for as long as it exists.
pub(crate) fn watch(worker: &Arc<RequestGroup>) {
    super::panic::watch(|| super::RequestHandle::current().is_some());
    ARRIVALS.lock().push(Arc::downgrade(worker));
    table::WATCHDOG.get_or_init(|| sync::spawn("watchdog", run)).unpark();
}

/// What the watchdog knows in one round.
#[derive(Debug, Default)]
struct Round {
    now: Nanos,
    /// When the latest pause ended. Nothing is called stuck for time that it could not use.
    awake_since: Nanos,
    threads: Threads,
    /// How many requests it has found out of time and not yet answered.
    unanswered: Cell<usize>,
}

fn run() {
    let mut round = Round::default();
    let mut pulses: Vec<Heartbeat> = Vec::new();
    let mut planned = NEVER;
    loop {
        round.now = clock::now();
        if round.now > planned.saturating_add(PAUSE) {
            round.awake_since = round.now;
        }
        let mut next = round.threads.look(round.now);
        pulses.extend(ARRIVALS.lock().drain(..).map(Heartbeat::new));
        pulses.retain_mut(|pulse| pulse.take(&round).inspect(|due| next = next.min(*due)).is_some());
        planned = table::visit_due(round.now, next, |slot| visit::visit(slot, &round));
        let crowded = round.unanswered.take() >= CROWD;
        if crowded {
            reporter::give_way(round.now + 2 * TICK);
        }
        let grain = if crowded { CROWDED_GRAIN } else { GRAIN };
        match planned {
            NEVER => thread::park(),
            _ => thread::park_timeout(Duration::from_nanos(planned.saturating_sub(clock::now()).max(grain))),
        }
    }
}
