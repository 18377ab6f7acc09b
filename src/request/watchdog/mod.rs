//! The one thread that keeps every deadline. It runs no code of the application's.

mod heartbeat;
#[cfg(all(test, lastwords_loom))]
mod model;
mod runtime;
mod sightings;
mod visit;

use std::{
    cell::Cell,
    sync::{Arc, LazyLock, Weak},
    thread,
    time::Duration,
};

#[cfg(feature = "serve")]
pub(crate) use self::sightings::ticks;
use self::{heartbeat::Heartbeat, sightings::Sightings};
use super::{
    RequestHandle,
    blocking::{self, RouteSet},
    group::RequestGroup,
    panic,
    sampling::SAMPLER,
    state::TICK,
    table,
};
use crate::{
    note::reporter,
    util::{
        clock::{self, MILLISECOND, NEVER, Nanos, SECOND},
        log,
        sync::{self, Mutex},
    },
};

/// The shortest sleep, so that deadlines close together are met in one round.
const GRAIN: Nanos = MILLISECOND / 4;
/// This many unanswered timeouts in one round are a crowd, for which rounds are further apart.
const CROWD: usize = 16;
const CROWDED_GRAIN: Nanos = MILLISECOND;
/// Waking later than planned by this much means that the process or the machine was paused.
const PAUSE: Nanos = SECOND / 2;

/// Groups that the watchdog has not seen yet.
static ARRIVALS: Mutex<Vec<Weak<RequestGroup>>> = Mutex::new(Vec::new());

/// Watches over `group` for as long as it exists. The first call starts every thread that a note needs,
/// because a process may have none to give later.
pub(crate) fn watch(group: &Arc<RequestGroup>) {
    // The model check plays the watchdog itself.
    if cfg!(all(test, lastwords_loom)) {
        return;
    }
    ARRIVALS.lock().push(Arc::downgrade(group));
    table::WATCHDOG.get_or_init(|| {
        panic::install_hook();
        log::start();
        reporter::start();
        LazyLock::force(&SAMPLER);
        sync::spawn("watchdog", run)
    });
    table::wake_watchdog();
}

/// What the watchdog knows in one round.
#[derive(Debug, Default)]
struct Round {
    now: Nanos,
    /// When the latest pause ended.
    awake_since: Nanos,
    sightings: Sightings,
    /// How many requests it has found out of time and not yet answered.
    unanswered: Cell<usize>,
}

fn run() {
    let mut round = Round::default();
    let mut heartbeats: Vec<Heartbeat> = Vec::new();
    let mut planned = NEVER;
    loop {
        round.now = clock::now();
        if round.now > planned.saturating_add(PAUSE) {
            round.awake_since = round.now;
        }
        let next_tick = round.sightings.look(round.now);
        heartbeats.extend(ARRIVALS.lock().drain(..).map(Heartbeat::new));
        heartbeats.retain_mut(|heartbeat| heartbeat.check(&round));
        blocking::set_active(
            heartbeats.iter().map(Heartbeat::handed_over).fold(RouteSet::default(), RouteSet::union),
        );
        let next = heartbeats.iter().map(Heartbeat::due).fold(next_tick, Nanos::min);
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

/// Stands in for the watchdog with a timer on tokio's clock, which a test can pause and move.
#[cold]
pub(super) fn on_tokio_clock(request: RequestHandle, group: Arc<RequestGroup>) {
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    // The timer must not keep the worker alive.
    let group = Arc::downgrade(&group);
    runtime.spawn(async move {
        while let Some(due) = request.with(|entry| entry.state().due()).filter(|due| *due != NEVER)
            && let Some(now) = group.upgrade().map(|group| group.now())
        {
            if due <= now {
                visit::visit(request.slot(), &Round { now, ..Round::default() });
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(Duration::from_nanos(due - now)).await;
            }
        }
    });
}
