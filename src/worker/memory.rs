//! Watches the worker's memory: for the note of its death, for `max_memory`, and to take stacks before
//! the OOM killer comes.

use std::{
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use crate::{
    config::MemoryLimit,
    lifecycle::Event,
    recorder::{self, MemoryUse},
    request::group::RequestGroup,
    sys::cgroup::{Cgroup, Resident, Usage},
    util::{log, sync},
};

/// The share of the container's limit from which it counts as near.
const NEAR_PERCENT: u64 = 80;
/// The pause between two looks is the time in which this growth would use up the room that is left.
const BYTES_A_MILLISECOND: u64 = 2_000_000;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Near the limit, stacks are taken whenever half of the room has gone, and at least this often.
const SAMPLE_GAP: Duration = Duration::from_secs(5);
/// How long the requests' stacks may keep this thread from its next reading.
const SAMPLING_TIME: Duration = Duration::from_millis(250);

/// Starts the thread, if the recorder or `max_memory` needs it.
pub(super) fn watch(group: &Arc<RequestGroup>) {
    if recorder::is_on() || group.settings().max_memory != MemoryLimit::Off {
        let group = Arc::downgrade(group);
        sync::spawn("memory", move || _ = run(&group));
    }
}

/// Returns once the worker is gone.
fn run(group: &Weak<RequestGroup>) -> Option<()> {
    let cgroup = Cgroup::own();
    let (mut bound, mut sampled) = (None, None::<(Instant, u64)>);
    loop {
        let group = group.upgrade()?;
        let (resident, usage) = (Resident::now(), cgroup.as_ref().and_then(Cgroup::usage));
        let mut room = usage.map_or(u64::MAX, |usage| usage.limit.saturating_sub(usage.used));
        let near_limit = usage.is_some_and(|usage| usage.used >= usage.limit / 100 * NEAR_PERCENT);
        if near_limit && sampled.is_none_or(|(at, then)| room < then / 2 || at.elapsed() > SAMPLE_GAP) {
            sampled = Some((Instant::now(), room));
            group.sample_until(Instant::now() + SAMPLING_TIME);
        }
        // A failed read, as when descriptors have run out, leaves what was last seen.
        if let Some(resident) = resident {
            let (cgroup, oom_kills) = cgroup.as_ref().and_then(Cgroup::oom_kills).unwrap_or_default();
            recorder::set_memory(MemoryUse { resident: resident.all, near_limit, cgroup, oom_kills });
            if bound.is_none() && group.lifecycle().state().has_booted() {
                bound = Some(Bound::new(&group, resident.anonymous, usage));
            }
            if let Some(Some(current)) = bound {
                room = room.min(current.most.saturating_sub(resident.anonymous));
                if let Some(why) = current.exceeded(resident.anonymous, usage) {
                    log::warn(format!(
                        "worker {} has grown to {}, {why}",
                        group.index(),
                        megabytes(resident.anonymous)
                    ));
                    group.lifecycle().handle(Event::Oversized);
                    bound = Some(None);
                }
            }
        }
        // The size at boot is wanted before the first requests add to it.
        let room = if bound.is_none() && group.settings().max_memory != MemoryLimit::Off { 0 } else { room };
        drop(group);
        thread::sleep(Duration::from_millis(room / BYTES_A_MILLISECOND).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes / 1_000_000)
}

/// `max_memory` for one worker, in anonymous resident bytes.
#[derive(Clone, Copy, Debug)]
struct Bound {
    most: u64,
    /// Its size when it had booted, which is what a successor needs beside it.
    at_boot: u64,
}

impl Bound {
    fn new(group: &RequestGroup, at_boot: u64, usage: Option<Usage>) -> Option<Self> {
        let most = match (group.settings().max_memory, usage) {
            (MemoryLimit::Off, _) => return None,
            (MemoryLimit::Bytes(bytes), _) => bytes,
            (MemoryLimit::Percent(percent), Some(usage)) => usage.limit / 100 * u64::from(percent),
            (MemoryLimit::Percent(_), None) => {
                log::warn(
                    "max_memory is a share of the container's limit and there is none, so it is off"
                        .to_owned(),
                );
                return None;
            }
        };
        if at_boot < most {
            return Some(Self { most, at_boot });
        }
        log::warn(format!(
            "this worker has {} after its boot, so no successor would be under max_memory; it retires at twice that",
            megabytes(at_boot)
        ));
        Some(Self { most: 2 * at_boot, at_boot })
    }

    /// Why a worker of this size is to be replaced, if it is.
    fn exceeded(self, size: u64, usage: Option<Usage>) -> Option<&'static str> {
        // A tenth of the limit is for what it gains while the successor boots. Replacing helps only if
        // this worker's growth is a good part of the trouble.
        let crowded = usage.is_some_and(|Usage { used, limit }| {
            used + self.at_boot + limit / 10 > limit && size > self.at_boot + (self.most - self.at_boot) / 2
        });
        if size > self.most {
            Some("which is over max_memory")
        } else {
            crowded.then_some("and the container will soon have no room for its successor")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn worker_that_has_grown_retires_while_its_successor_still_fits() {
        let bound = Bound { most: 700, at_boot: 300 };
        let exceeded = |size, used| bound.exceeded(size, Some(Usage { used, limit: 1000 })).is_some();
        assert_eq!([exceeded(590, 590), exceeded(610, 610)], [false, true]);
        assert!(!exceeded(320, 990), "the memory is another process's");
        assert_eq!([700, 701].map(|size| bound.exceeded(size, None).is_some()), [false, true]);
    }
}
