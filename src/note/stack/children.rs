//! How a stack goes on into the followed children that it waits for.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{Arc, Condvar},
    time::{Duration, Instant},
};

use tokio::task;

use super::{Position, described::Described, select::Branch, waiting::Children};
use crate::{
    note::WaitingOn,
    util::{
        clock::Nanos,
        sync::{self, Mutex},
    },
};

/// How long after they were asked the children of the last sample are waited for.
const ANSWER_WAIT: Duration = Duration::from_millis(50);

/// The samples that a request's descendants give when it is sampled, each from its own thread.
#[derive(Debug)]
pub(crate) struct ChildSamples {
    root: Parent,
    asked_at: Instant,
    answers: Mutex<Answers>,
    answered: Condvar,
}

#[derive(Debug, Default)]
struct Answers {
    /// By the child's id.
    samples: HashMap<usize, ChildSample>,
    /// The ids of those that have yet to answer, and whether each was spawned by us.
    expected: HashMap<usize, bool>,
}

#[derive(Clone, Debug)]
pub(crate) struct ChildSample {
    pub(crate) id: usize,
    pub(crate) parent: usize,
    pub(crate) started: Nanos,
    /// We gave it a task or a thread of its own.
    pub(crate) spawned: bool,
    /// The task that polls it, if the sample was taken in a poll.
    pub(crate) task: Option<task::Id>,
    pub(crate) wakes: u32,
    pub(crate) position: Arc<Position>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Parent {
    id: usize,
    task: Option<task::Id>,
}

impl ChildSamples {
    /// To be called in the task that polls the entry `root`.
    pub(crate) fn new(root: usize) -> Self {
        Self {
            root: Parent { id: root, task: task::try_id() },
            asked_at: Instant::now(),
            answers: Mutex::default(),
            answered: Condvar::new(),
        }
    }

    /// The child has been asked. Until it answers, whatever was added for it before stands.
    pub(crate) fn expect(&self, id: usize, spawned: bool) {
        self.answers.lock().expected.insert(id, spawned);
    }

    pub(crate) fn add(&self, answer: ChildSample) {
        let mut answers = self.answers.lock();
        answers.expected.remove(&answer.id);
        answers.samples.insert(answer.id, answer);
        self.answered.notify_all();
    }

    pub(super) fn collect(&self) -> Descendants {
        let deadline = self.asked_at + ANSWER_WAIT;
        let mut answers = self.answers.lock();
        while !answers.expected.is_empty() && Instant::now() < deadline {
            answers = sync::wait(&self.answered, answers, Some(deadline));
        }
        let mut samples: Vec<_> = answers.samples.values().cloned().collect();
        samples.sort_by_key(|sample| Reverse((sample.started, sample.id)));
        let unseen = answers.expected.iter().filter(|(id, _)| !answers.samples.contains_key(id));
        Descendants { root: self.root, samples, unseen: unseen.map(|(_, spawned)| *spawned).collect() }
    }
}

/// The answers to one sample.
#[derive(Default)]
pub(super) struct Descendants {
    root: Parent,
    /// The youngest first, because a task is most often awaited right after it is started.
    samples: Vec<ChildSample>,
    /// For each that has never given a sample, whether it was spawned by us.
    unseen: Vec<bool>,
}

/// Where one sample found the request, or one of its children.
pub(super) struct Found {
    pub(super) branch: Branch,
    pub(super) follow_with: Option<&'static str>,
    pub(super) in_child: bool,
    /// It looks like a loop in the background, beside a child that is more likely to be the one awaited.
    pub(super) unlikely: bool,
    /// `None` if it has several branches, which leaves open which of them woke it.
    pub(super) wakes: Option<u32>,
}

impl Descendants {
    pub(super) fn positions(&self) -> impl Iterator<Item = &Arc<Position>> {
        self.samples.iter().map(|sample| &sample.position)
    }

    /// The request's branches, continued into the children that they wait for.
    pub(super) fn expand(&self, branches: &[Branch], wakes: u32, described: &Described) -> Vec<Found> {
        self.expand_entry(self.root, branches, wakes, &self.samples, described)
    }

    /// An entry's children are `younger` than it is, which rules out a loop through an id that was used again.
    fn expand_entry(
        &self,
        parent: Parent,
        branches: &[Branch],
        wakes: u32,
        younger: &[ChildSample],
        described: &Described,
    ) -> Vec<Found> {
        let mut found = Vec::new();
        for branch in branches {
            let (awaited, is_guess) = awaited(parent, branch.children, younger);
            // `join!` and its like poll every child when one is woken, so a child's polls say nothing.
            let polls_all =
                branch.children == Some(Children::Direct) && (awaited.len() > 1 || branches.len() > 1);
            let mut inner = Vec::new();
            for index in awaited {
                let child = &younger[index];
                // Children that come and go have each been woken once or twice, and their parent for all.
                let wakes = if child.wakes == 0 || polls_all { 0 } else { child.wakes.max(wakes) };
                let (entry, branches) =
                    (Parent { id: child.id, task: child.task }, described.branches(&child.position));
                inner.extend(self.expand_entry(entry, branches, wakes, &younger[..index], described));
            }
            let follow_with = branch
                .children
                .filter(|kind| !self.unseen.contains(&(*kind == Children::Spawned)))
                .map(Children::follow_with);
            if inner.is_empty() {
                let wakes = (branches.len() == 1).then_some(wakes);
                found.push(Found {
                    branch: branch.clone(),
                    follow_with,
                    in_child: false,
                    unlikely: false,
                    wakes,
                });
            }

            let is_idle = |child: &Found| matches!(child.branch.on, WaitingOn::Timer | WaitingOn::Channel);
            let any_busy = !inner.iter().all(is_idle);
            for mut child in inner {
                child.in_child = true;
                child.unlikely |= any_busy && is_idle(&child);
                child.follow_with = child.follow_with.or(follow_with.filter(|_| is_guess));
                let frames = &mut child.branch.frames;
                if !frames.iter().any(|frame| frame.application) {
                    // A library's future, with no line of its own.
                    frames.drain(..frames.len().saturating_sub(1));
                }
                frames.extend(branch.frames.iter().filter(|frame| frame.application).cloned());
                frames.dedup();
                found.push(child);
            }
        }
        found
    }
}

/// The indices of the children that a wait of this `kind` can be for, and whether it may as well be for
/// children that are not followed.
fn awaited(parent: Parent, kind: Option<Children>, samples: &[ChildSample]) -> (Vec<usize>, bool) {
    let own = (0..samples.len()).filter(|index| samples[*index].parent == parent.id);
    let (in_own_task, elsewhere): (Vec<_>, Vec<_>) =
        own.partition(|index| !samples[*index].spawned && samples[*index].task == parent.task);
    match kind {
        None => (Vec::new(), false),
        Some(Children::Spawned | Children::Set) => (elsewhere, false),
        // A `FuturesUnordered` may hold join handles.
        Some(Children::Unordered) if in_own_task.is_empty() => (elsewhere, true),
        Some(Children::Unordered | Children::Direct) => (in_own_task, false),
    }
}
