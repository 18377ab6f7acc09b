//! The stacks that are taken now and then of what has become old. They give each line its share of a
//! request's time, show a note who else is there, and are the last known line after a kill.

use std::{
    sync::{Arc, LazyLock},
    task::Waker,
};

use super::{
    RequestHandle,
    entry::Entry,
    group::RequestGroup,
    state::{Action, Event},
    table,
    threads::OnePoll,
};
use crate::{
    note::stack::{ChildSample, ChildSamples, Position, Sample},
    util::{
        clock::{MILLISECOND, Nanos},
        sync::JobThread,
    },
};

/// The most samples that an entry keeps. It is above the twenty that its own timer asks for, because
/// other requests' notes ask too.
const MOST_KEPT: usize = 32;
/// The most children whose stacks go into one sample.
const MOST_CHILDREN: usize = 64;
/// The most entries that one refresh asks, and how old they must be.
const MOST_REFRESHED: usize = 100;
const YOUNGEST_REFRESHED: Nanos = 50 * MILLISECOND;

/// Takes the stacks of blocked threads, and looks through the table. Either is too slow for the watchdog.
pub(super) static SAMPLER: LazyLock<JobThread> = LazyLock::new(|| JobThread::start("sampler"));

#[derive(Debug)]
pub(super) struct Samples {
    history: Vec<Sample>,
    latest: Option<Arc<Position>>,
    taken_at: Nanos,
    /// Where its next sample is to go as well, because an ancestor is being sampled.
    asked_by: Option<Arc<ChildSamples>>,
}

impl Samples {
    pub(super) fn new(started: Nanos) -> Self {
        Self { history: Vec::new(), latest: None, taken_at: started, asked_by: None }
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
}

/// Has the entry sampled at its next poll, and returns the waker that will cause one.
pub(super) fn ask(entry: &mut Entry) -> Option<Waker> {
    (entry.handle(Event::SampleWanted) == Action::Wake).then(|| entry.take_waker()).flatten()
}

/// Has the entry's descendants sampled too. `None` if it has none.
pub(super) fn ask_children(parent: RequestHandle) -> Option<Arc<ChildSamples>> {
    let (tasks, group) = parent.with(|entry| {
        let family = entry.family();
        // The oldest are the likeliest to hang, and the newest the deepest.
        let mut live = family.live_descendants();
        let mut tasks: Vec<_> = live.by_ref().take(MOST_CHILDREN / 2).collect();
        tasks.extend(live.rev().take(MOST_CHILDREN / 2));
        (!tasks.is_empty()).then(|| (tasks, entry.group().clone()))
    })??;
    group.caps().charge_samples(tasks.len());
    let children = Arc::new(ChildSamples::new(parent.id(), tasks.len()));
    for task in tasks {
        let waker = task.with(|entry| {
            entry.samples_mut().asked_by = Some(children.clone());
            ask(entry)
        });
        if let Some(Some(waker)) = waker {
            waker.wake();
        }
    }
    Some(children)
}

/// Keeps what a sample has found.
pub(super) fn record(handle: RequestHandle, position: Position, children: Option<Arc<ChildSamples>>) {
    let position = Arc::new(position);
    let recorded = handle.with(|entry| {
        if !entry.state().is_open() {
            return (None, None);
        }
        let (now, started) = (entry.group().now(), entry.state().budget().started());
        let wakes = entry.take_wakes();
        if let Some(stack) = position.first_stack() {
            entry.record_stack(stack);
        }
        let task = entry.family().task().map(|task| (task.parent, task.spawned));
        let samples = entry.samples_mut();
        let time = now.saturating_sub(std::mem::replace(&mut samples.taken_at, now));
        let sample = Sample { time, wakes, position: position.clone(), children };
        let answer = match (samples.asked_by.take(), task) {
            (Some(asker), Some((Some(parent), spawned))) => Some((
                asker,
                ChildSample { id: handle.id(), parent, started, spawned, sample: sample.clone() },
            )),
            _ => None,
        };
        if task.is_none() && samples.history.len() < MOST_KEPT {
            samples.history.push(sample);
        }
        samples.latest = Some(position);
        (answer, entry.trace().cloned())
    });
    let (answer, trace) = recorded.unwrap_or_default();
    if let Some((asker, sample)) = answer {
        asker.add(sample);
    }
    if let Some(trace) = trace {
        trace.checkpoint();
    }
}

/// Samples an entry whose thread is blocked in `poll`.
pub(super) fn sample_thread(handle: RequestHandle, poll: OnePoll) {
    SAMPLER.run(move || {
        if let Some(position) = Position::of_thread(poll.thread()).filter(|_| poll.goes_on()) {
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
            let allowed =
                stale.into_iter().take(MOST_REFRESHED).take_while(|_| self.caps().allows_sample(true));
            allowed.for_each(|(_, handle)| ask_and_wake(handle));
        });
    }

    /// Makes everything in flight record its stack, whatever the caps say.
    pub(crate) fn sample_now(&self) {
        for (_, handle) in self.stale_entries(0) {
            ask_and_wake(handle);
        }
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
