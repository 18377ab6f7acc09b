//! The body of `/stacks`. A worker passes its part to its supervisor as JSON, so fields can only be added.

use std::{cmp::Reverse, time::Duration};

use serde::{Deserialize, Serialize};

use super::status::seconds;
use crate::note::{self, Neighbours, stack::Sighted};

/// How long the page waits for a worker's part.
pub(crate) const WAIT: Duration = Duration::from_millis(900);
/// The most groups that are listed. The others are only counted.
const MOST_GROUPS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Stacks {
    pub(super) total: usize,
    /// Blocked threads first, then the largest.
    pub(super) groups: Vec<Group>,
    /// What the page lacks, in sentences.
    pub(super) gaps: Vec<String>,
}

/// Requests, bodies, jobs, tasks or threads that have the same name and are at the same line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Group {
    pub(super) count: usize,
    pub(super) what: String,
    /// `None` for a thread.
    pub(super) oldest_seconds: Option<f64>,
    /// When the oldest began, in seconds since 1970. Two workers' ages may be of different moments.
    oldest_since: Option<f64>,
    /// `None` if they have given no stack.
    pub(super) waiting_on: Option<String>,
    /// Innermost first.
    pub(super) frames: Vec<Frame>,
    /// Of the oldest few.
    pub(super) trace_ids: Vec<String>,
    pub(super) pids: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Frame {
    function: String,
    file: Option<String>,
    line: Option<u32>,
    application: bool,
}

impl Stacks {
    /// This process's part, with ages as they were `taken` after 1970.
    pub(super) fn of(groups: impl Iterator<Item = Neighbours>, taken: Duration) -> Self {
        let groups: Vec<_> = groups.map(|group| Group::of(group, taken)).collect();
        let mut stacks =
            Self { total: groups.iter().map(|group| group.count).sum(), groups, gaps: Vec::new() };
        stacks.sort();
        stacks
    }

    pub(crate) fn add_gap(&mut self, gap: String) {
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    /// Adds another worker's part.
    #[cfg(feature = "supervisor")]
    pub(crate) fn merge(&mut self, other: Self) {
        self.total += other.total;
        for gap in other.gaps {
            self.add_gap(gap);
        }
        for mut group in other.groups {
            let Some(same) = self.groups.iter_mut().find(|known| known.is_with(&group)) else {
                self.groups.push(group);
                continue;
            };
            if group.oldest_since < same.oldest_since {
                std::mem::swap(same, &mut group);
            }
            same.count += group.count;
            same.pids.extend(group.pids);
            same.pids.sort_unstable();
            same.trace_ids.extend(group.trace_ids);
            same.trace_ids.truncate(Sighted::MOST_TRACES);
        }
        self.sort();
    }

    fn sort(&mut self) {
        self.groups.sort_by_key(|group| (!group.holds_a_thread(), Reverse(group.count)));
        self.groups.truncate(MOST_GROUPS);
    }

    /// How many are in groups that are not listed.
    pub(super) fn left_out(&self) -> usize {
        self.total.saturating_sub(self.groups.iter().map(|group| group.count).sum())
    }
}

impl Group {
    fn of(group: Neighbours, taken: Duration) -> Self {
        let frame =
            |note::Frame { function, file, line, application }| Frame { function, file, line, application };
        Self {
            count: group.count,
            oldest_seconds: group.age.map(seconds),
            oldest_since: group.age.map(|age| seconds(taken.saturating_sub(age))),
            waiting_on: group.on.map(|on| on.as_str().to_owned()),
            trace_ids: group.trace_ids().take(Sighted::MOST_TRACES).collect(),
            pids: vec![std::process::id()],
            frames: group.frames.into_iter().map(frame).collect(),
            what: group.what,
        }
    }

    /// Whether it keeps a runtime's thread from other work. The application's own threads wait by design.
    pub(super) fn holds_a_thread(&self) -> bool {
        let is_on_runtime = self.oldest_seconds.is_some() || self.what.starts_with("thread tokio-");
        is_on_runtime && matches!(self.waiting_on.as_deref(), Some("thread" | "cpu"))
    }

    pub(super) fn frames(&self) -> impl Iterator<Item = note::Frame> {
        let frame =
            |Frame { function, file, line, application }| note::Frame { function, file, line, application };
        self.frames.iter().cloned().map(frame)
    }

    #[cfg(feature = "supervisor")]
    fn is_with(&self, other: &Self) -> bool {
        /// The application's frames, or all if it has none.
        fn place(frames: &[Frame]) -> impl Iterator<Item = &Frame> {
            let all = !frames.iter().any(|frame| frame.application);
            frames.iter().filter(move |frame| all || frame.application)
        }
        self.what == other.what
            && self.waiting_on == other.waiting_on
            && place(&self.frames).eq(place(&other.frames))
    }
}
