//! Followed tasks in the table, and how they are related to the request that started them.

use std::{
    panic::Location,
    sync::{Arc, Weak},
};

use super::{
    InFlight, RequestHandle,
    entry::Entry,
    group::RequestGroup,
    state::{Kind, Terms},
    table::{self, Usage},
};
use crate::{note::RequestInfo, util::sync::Mutex};

/// The group of the tasks that are started outside any request: that of the worker made last.
static DEFAULT_GROUP: Mutex<Weak<RequestGroup>> = Mutex::new(Weak::new());

/// How an entry is related to others.
#[derive(Debug, Default)]
pub(super) struct TaskLinks {
    /// `None` for a request or a job.
    task: Option<Task>,
    /// The tasks under an entry that is under no other, at any depth. Some may have ended.
    descendants: Vec<RequestHandle>,
}

#[derive(Clone, Debug)]
pub(super) struct Task {
    pub(super) started_at: &'static Location<'static>,
    /// It was spawned by us, and so is awaited through a `JoinHandle`.
    pub(super) spawned: bool,
    /// Its closure runs on a thread that is meant to block.
    pub(super) blocking: bool,
    /// The [`RequestHandle::id`] of the entry that started it.
    pub(super) parent: Option<usize>,
    /// Its furthest ancestor, and whether that is a request or a job.
    root: Option<(RequestHandle, bool)>,
    /// That request, once it has ended.
    origin: Option<Arc<RequestInfo>>,
}

impl TaskLinks {
    #[inline]
    pub(super) fn take(&mut self) -> Option<Self> {
        (self.task.is_some() || self.descendants.capacity() > 0).then(|| std::mem::take(self))
    }

    pub(super) fn task(&self) -> Option<&Task> {
        self.task.as_ref()
    }

    #[inline]
    pub(super) fn has_children(&self) -> bool {
        !self.descendants.is_empty()
    }

    /// The oldest first.
    pub(super) fn live_descendants(&self) -> impl DoubleEndedIterator<Item = RequestHandle> {
        self.descendants.iter().copied().filter(|task| task.is_live())
    }

    /// The request or job that a task works for.
    pub(super) fn request(&self) -> Option<RequestHandle> {
        self.task.as_ref()?.root.filter(|(_, is_request)| *is_request).map(|(root, _)| root)
    }

    /// The same, after its end.
    pub(super) fn origin(&self) -> Option<&Arc<RequestInfo>> {
        self.task.as_ref()?.origin.as_ref()
    }

    fn add(&mut self, task: RequestHandle) {
        // Only when the list would grow, so that each task pays a constant for it.
        if self.descendants.len() == self.descendants.capacity() {
            self.descendants.retain(|task| task.is_live());
            self.descendants.reserve(self.descendants.len());
        }
        self.descendants.push(task);
    }
}

pub(crate) fn set_default_group(group: &Arc<RequestGroup>) {
    *DEFAULT_GROUP.lock() = Arc::downgrade(group);
}

/// How a task came to be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Started {
    Followed,
    Spawned,
    SpawnedBlocking,
}

/// Enters a task in the table, as a child of whatever this thread is running. `None` where no worker exists.
pub(crate) fn start(how: Started, started_at: &'static Location<'static>) -> Option<InFlight> {
    let blocking = how == Started::SpawnedBlocking;
    let mut task = Task {
        started_at,
        spawned: how != Started::Followed,
        blocking,
        parent: None,
        root: None,
        origin: None,
    };
    let inherited = RequestHandle::innermost().and_then(|parent| {
        parent.with(|entry| {
            let (slot, above) = (table::take(Usage::Tasks), entry.links().task());
            let further_root = above.and_then(|above| above.root);
            task.parent = Some(parent.id());
            task.root = further_root.or(Some((parent, above.is_none())));
            task.origin = entry.links().origin().cloned();
            // Most parents are the root themselves, and are then locked only once.
            if further_root.is_none() {
                entry.links_mut().add(RequestHandle::of(slot));
            }
            (entry.group().clone(), slot, further_root)
        })
    });
    let (group, slot, further_root) = inherited.or_else(|| {
        let group = DEFAULT_GROUP.lock().upgrade()?;
        Some((group, table::take(Usage::Tasks), None))
    })?;

    let holds_drain = task.spawned && task.root.is_some_and(|(_, is_request)| is_request);
    let terms = Terms::unlimited(if holds_drain { Kind::Spawned } else { Kind::Task }, group.now());
    slot.with(|entry| {
        entry.start_task(&group, terms, TaskLinks { task: Some(task), descendants: Vec::new() })
    });
    if let Some((root, _)) = further_root {
        root.with(|entry| entry.links_mut().add(RequestHandle::of(slot)));
    }
    Some(InFlight::of_task(slot))
}

/// The tasks that outlive their request. A note about one must still say which request that was.
pub(super) struct RemainingTasks {
    origin: Arc<RequestInfo>,
    tasks: Vec<RequestHandle>,
}

impl RemainingTasks {
    pub(super) fn of(entry: &Entry) -> Option<Self> {
        let tasks: Vec<_> = entry.links().live_descendants().collect();
        if tasks.is_empty() {
            return None;
        }
        Some(Self { origin: Arc::new(entry.request()?), tasks })
    }

    pub(super) fn set_origin(self) {
        for handle in self.tasks {
            handle.with(|entry| {
                if let Some(task) = &mut entry.links_mut().task {
                    task.origin = Some(self.origin.clone());
                }
            });
        }
    }
}
