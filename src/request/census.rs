//! Everything that a worker has in flight, grouped by stack. Locks and pools keep no owner, but the
//! holder is nearly always among these.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{RequestHandle, entry::Entry, group::RequestGroup, state::Kind, table};
use crate::{
    note::{
        RequestInfo, TraceIds,
        stack::{Position, Sighted},
    },
    sys::snapshot::ThreadId,
    util::clock::{Nanos, SECOND},
};

/// A census is used again for this many times as long as it took, which bounds its share of a processor.
const REUSE: u32 = 100;

#[derive(Debug)]
pub(crate) struct Census {
    groups: Vec<Group>,
    /// The threads that the groups account for.
    threads: Vec<ThreadId>,
    fresh_until: Instant,
}

#[derive(Debug)]
struct Group {
    what: String,
    kind: Kind,
    position: Option<Arc<Position>>,
    /// The oldest first.
    members: Vec<Member>,
}

#[derive(Clone, Copy, Debug)]
struct Member {
    id: usize,
    /// The id of the request that a task works for.
    root: Option<usize>,
    started: Nanos,
    ids: Option<TraceIds>,
}

/// What is read of an entry under its lock.
struct Seen {
    kind: Kind,
    position: Option<Arc<Position>>,
    started: Nanos,
    request: Option<RequestInfo>,
    /// For a task whose request is still in flight.
    root: Option<RequestHandle>,
}

impl Seen {
    fn of(entry: &Entry) -> Self {
        let links = entry.links();
        Self {
            kind: entry.state().kind(),
            position: entry.samples().and_then(|samples| samples.latest().cloned()),
            started: entry.state().budget().started(),
            request: entry.request().or_else(|| links.origin().map(|origin| (**origin).clone())),
            root: links.request(),
        }
    }
}

impl Census {
    /// Of the entries that have a stack and the old bodies, or of `all`.
    pub(crate) fn take(group: &RequestGroup, all: bool) -> Self {
        let (began, mut threads) = (Instant::now(), Vec::new());
        let seen = table::survey(|slot, entry| {
            let runner = slot.runner().filter(|_| entry.is_of(group));
            let latest = entry.samples().and_then(|samples| samples.latest());
            // An entry that has ended gives no more samples, so only its thread can show where it blocks now.
            if entry.state().is_open() || latest.is_some_and(|it| matches!(**it, Position::Blocked { .. })) {
                threads.extend(runner.map(|runner| runner.thread()));
            }
            // One that has failed keeps all that it holds until its future is gone, which may block a thread.
            let lingers = entry.is_held() && entry.state().verdict().is_some();
            let present = entry.is_of(group) && (entry.state().is_open() || lingers || runner.is_some());
            // A body is not polled while its client does not read, so it has no stack, and may hold a connection.
            let unread = entry.state().kind() == Kind::Body && entry.state().elapsed(group.now()) >= SECOND;
            (present && (all || unread || latest.is_some()))
                .then(|| (RequestHandle::of(slot), Seen::of(entry)))
        });
        let mut groups: HashMap<_, Vec<Member>> = HashMap::new();
        for (handle, Seen { kind, position, started, request, root }) in seen {
            let request = request.or_else(|| root?.with(|entry| entry.request())?);
            let what = match (kind, request.as_ref().map(RequestInfo::name)) {
                (Kind::Body, Some(name)) => format!("body of {name}"),
                (Kind::Task | Kind::Spawned, Some(name)) => format!("task of {name}"),
                (_, name) => name.unwrap_or_else(|| "task".to_owned()),
            };
            let member = Member {
                id: handle.id(),
                root: root.map(RequestHandle::id),
                started,
                ids: request.and_then(|request| request.ids),
            };
            groups.entry((what, kind, position)).or_default().push(member);
        }
        let groups = groups.into_iter().map(|((what, kind, position), mut members)| {
            members.sort_unstable_by_key(|member| member.started);
            Group { what, kind, position, members }
        });
        let groups = groups.collect();
        Self { groups, threads, fresh_until: Instant::now() + began.elapsed() * REUSE }
    }

    pub(super) fn is_fresh(&self) -> bool {
        Instant::now() < self.fresh_until
    }

    /// The groups at the time `now`, without the entry whose id is `except`.
    pub(crate) fn sighted(&self, now: Nanos, except: Option<usize>) -> Vec<Sighted> {
        self.sighted_where(now, |member| Some(member.id) != except)
    }

    /// The same without its followed children either.
    pub(super) fn sighted_outside(&self, now: Nanos, request: usize) -> Vec<Sighted> {
        self.sighted_where(now, |member| member.id != request && member.root != Some(request))
    }

    fn sighted_where(&self, now: Nanos, wanted: impl Fn(&Member) -> bool) -> Vec<Sighted> {
        let sighted = self.groups.iter().filter_map(|group| {
            let members = || group.members.iter().filter(|member| wanted(member));
            Some(Sighted {
                what: group.what.clone(),
                long_lived: !matches!(group.kind, Kind::Request | Kind::Job),
                position: group.position.clone(),
                count: members().count(),
                age: Some(Duration::from_nanos(now.saturating_sub(members().next()?.started))),
                traces: members().filter_map(|member| member.ids).take(Sighted::MOST_TRACES).collect(),
            })
        });
        sighted.collect()
    }

    pub(crate) fn threads(&self) -> &[ThreadId] {
        &self.threads
    }
}
