//! The stacks that are taken now and then of what has become old. They give each line its share of a
//! request's time, show a note who else is there, and are the last known line after a kill.

use std::{
    sync::{Arc, LazyLock},
    task::Waker,
};

use tokio::task;

use super::{
    RequestHandle,
    entry::Entry,
    group::RequestGroup,
    state::{Action, Event},
    table,
    threads::OnePoll,
};
use crate::{
    note::{
        stack::{ChildSample, ChildSamples, Position, Sample},
        wait::MOST_CHILDREN,
    },
    util::{
        clock::{MILLISECOND, Nanos},
        sync::JobThread,
    },
};

/// The most samples that an entry keeps. It is above the twenty that its own timer asks for, because
/// other requests' notes ask too.
const MOST_KEPT: usize = 32;
/// The most entries that one refresh asks, and how old they must be.
const MOST_REFRESHED: usize = 100;
const YOUNGEST_REFRESHED: Nanos = 50 * MILLISECOND;

/// Takes the stacks of blocked threads, and looks through the table. Either is too slow for the watchdog.
pub(super) static SAMPLER: LazyLock<JobThread> = LazyLock::new(|| JobThread::start("sampler"));

#[derive(Debug)]
pub(super) struct Samples {
    history: Vec<Sample>,
    latest: Option<Arc<Position>>,
    /// The task whose poll gave the latest.
    task: Option<task::Id>,
    taken_at: Nanos,
    /// Where its next sample is to go as well, because an ancestor is being sampled.
    asked_by: Option<Arc<ChildSamples>>,
}

impl Samples {
    pub(super) fn new(started: Nanos) -> Self {
        Self { history: Vec::new(), latest: None, task: None, taken_at: started, asked_by: None }
    }

    pub(super) fn history(&self) -> &[Sample] {
        &self.history
    }

    pub(super) fn latest(&self) -> Option<&Arc<Position>> {
        self.latest.as_ref()
    }

    pub(super) fn taken_at(&self) -> Nanos {
        self.taken_at
    }

    /// When the history is full, the two neighbouring samples that stand for the least time become one.
    fn keep(&mut self, sample: Sample) {
        self.history.push(sample);
        let time = |later: &usize| self.history[later - 1].time + self.history[*later].time;
        if self.history.len() > MOST_KEPT
            && let Some(later) = (1..self.history.len()).min_by_key(time)
        {
            let earlier = self.history.remove(later - 1);
            let merged = &mut self.history[later - 1];
            merged.time += earlier.time;
            merged.wakes = merged.wakes.saturating_add(earlier.wakes);
        }
    }
}

/// Has the entry sampled at its next poll, and returns the waker that will cause one.
pub(super) fn ask(entry: &mut Entry) -> Option<Waker> {
    (entry.handle(Event::SampleWanted) == Action::Wake).then(|| entry.take_waker()).flatten()
}

/// Has the entry's descendants sampled too, before a poll with the waker `polling`. `None` if it has none.
pub(super) fn ask_children(parent: RequestHandle, polling: &Waker) -> Option<Arc<ChildSamples>> {
    let (tasks, group) = parent.with(|entry| {
        // The oldest are the likeliest to hang, and the newest the deepest.
        let mut live = entry.links().live_descendants();
        let mut tasks: Vec<_> = live.by_ref().take(MOST_CHILDREN / 2).collect();
        tasks.extend(live.rev().take(MOST_CHILDREN / 2));
        (!tasks.is_empty()).then(|| (tasks, entry.group().clone()))
    })??;
    group.caps().charge_samples(tasks.len());
    let children = Arc::new(ChildSamples::new(parent.id()));
    for task in tasks {
        let waker = task.with(|entry| {
            // Its last sample stands in until it answers, which it never does if a `JoinSet` aborts it first.
            if let Some(last) = child_sample(task, entry, entry.wakes()) {
                children.add(last);
            }
            if !is_stale(entry) && task.slot().runner().is_none() {
                return None;
            }
            children.expect(task.id(), entry.links().task()?.spawned);
            entry.samples_mut().asked_by = Some(children.clone());
            ask(entry)
        });
        // The coming poll reaches such a child. One more would look like progress.
        if let Some(waker) = waker.flatten().filter(|waker| !waker.will_wake(polling)) {
            waker.wake();
        }
    }
    Some(children)
}

/// A task's latest sample, for its ancestor.
fn child_sample(handle: RequestHandle, entry: &Entry, wakes: u32) -> Option<ChildSample> {
    let (task, samples) = (entry.links().task()?, entry.samples()?);
    Some(ChildSample {
        id: handle.id(),
        parent: task.parent?,
        started: entry.state().budget().started(),
        spawned: task.spawned,
        task: samples.task,
        wakes,
        position: samples.latest.clone()?,
    })
}

/// Keeps what a sample has found.
pub(super) fn record(handle: RequestHandle, position: Position, children: Option<Arc<ChildSamples>>) {
    let position = Arc::new(position);
    let trace = handle.with(|entry| {
        if !entry.state().is_open() {
            return None;
        }
        let now = entry.group().now();
        let wakes = entry.take_wakes();
        if let Some(stack) = position.first_stack() {
            entry.record_stack(stack);
        }
        let is_task = entry.state().kind().is_task();
        let samples = entry.samples_mut();
        let time = now.saturating_sub(std::mem::replace(&mut samples.taken_at, now));
        if !is_task {
            samples.keep(Sample { time, wakes, position: position.clone(), children });
        }
        samples.latest = Some(position);
        samples.task = task::try_id().or(samples.task);
        if let Some(asker) = samples.asked_by.take()
            && let Some(sample) = child_sample(handle, entry, wakes)
        {
            asker.add(sample);
        }
        entry.trace().cloned()
    });
    if let Some(Some(trace)) = trace {
        trace.checkpoint();
    }
}

/// Samples an entry from the thread that is in its `poll`, or at its next poll if that one ends first.
pub(super) fn sample_thread(handle: RequestHandle, poll: OnePoll) {
    SAMPLER.run(move || {
        let position = if poll.goes_on() { Position::of_thread(poll.thread()) } else { None };
        if !poll.goes_on() {
            ask_and_wake(handle);
        } else if let Some(position) = position {
            record(handle, position, None);
        }
    });
}

/// Whether it may have moved since its last sample, or has had none.
pub(super) fn is_stale(entry: &Entry) -> bool {
    entry.wakes() > 0 || entry.samples().is_none_or(|samples| samples.latest.is_none())
}

impl RequestGroup {
    /// Brings the stacks of other entries up to date, because some request may soon need them in its note.
    pub(super) fn refresh_samples(self: Arc<Self>) {
        SAMPLER.run(move || {
            let mut stale = self.stale_entries(YOUNGEST_REFRESHED);
            stale.sort_unstable_by_key(|(sampled_at, _)| *sampled_at);
            for (_, handle) in stale.into_iter().take(MOST_REFRESHED) {
                if !self.caps().allows_sample(true) {
                    break;
                }
                ask_and_wake(handle);
            }
        });
    }

    /// Each with the time of its last sample.
    fn stale_entries(&self, youngest: Nanos) -> Vec<(Nanos, RequestHandle)> {
        let now = self.now();
        let stale = table::survey(|slot, entry| {
            let wanted =
                entry.is_of(self) && entry.state().is_open() && entry.state().elapsed(now) >= youngest;
            let sampled_at = entry.samples().map_or(0, Samples::taken_at);
            (wanted && (is_stale(entry) || slot.runner().is_some()))
                .then(|| (sampled_at, RequestHandle::of(slot)))
        });
        stale.collect()
    }
}

fn ask_and_wake(handle: RequestHandle) {
    if let Some(Some(waker)) = handle.with(ask) {
        waker.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_history_loses_no_time_and_no_wakes_and_stays_spread_out() {
        let mut samples = Samples::new(0);
        for _ in 0..500 {
            let position = Arc::new(Position::Awaiting(Vec::new()));
            samples.keep(Sample { time: 10, wakes: 2, position, children: None });
        }
        let kept = samples.history();
        assert_eq!(kept.len(), MOST_KEPT);
        assert_eq!(kept.iter().map(|sample| sample.time).sum::<Nanos>(), 5000);
        assert_eq!(kept.iter().map(|sample| sample.wakes).sum::<u32>(), 1000);
        assert!(kept.iter().all(|sample| sample.time <= 500), "{kept:?}");
    }
}
