//! A reference to a request that may outlive it.

use super::{
    entry::{Entry, Overrides},
    head::Identity,
    state::Kind,
    table::Slot,
    threads,
};

/// Does nothing once its request is over, even if the slot has a new one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestHandle {
    slot: &'static Slot,
    generation: u64,
}

impl RequestHandle {
    /// For a slot that cannot be freed meanwhile.
    #[inline]
    pub(super) fn of(slot: &'static Slot) -> Self {
        Self { slot, generation: slot.generation() }
    }

    /// The request, job or task whose code this thread is running.
    #[inline]
    pub(crate) fn innermost() -> Option<Self> {
        threads::current().map(Self::of)
    }

    /// The request or job that this thread is working for, be it through a followed task.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        let innermost = Self::innermost()?;
        innermost.with(|entry| match entry.state().kind() {
            kind if kind.is_task() => entry.links().request(),
            _ => Some(innermost),
        })?
    }

    pub(crate) fn with<T>(self, access: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.slot.with(|entry| (self.is_live() && entry.is_in_use()).then(|| access(entry)))
    }

    /// Without the lock this is a hint, in which only false is certain.
    pub(super) fn is_live(self) -> bool {
        self.slot.generation() == self.generation
    }

    pub(super) fn slot(self) -> &'static Slot {
        self.slot
    }

    /// Tells entries apart for as long as they are in use.
    pub(super) fn id(self) -> usize {
        std::ptr::from_ref(self.slot).addr()
    }

    /// Whether a layer that sees this request sits on the same one as the layer that started `self`, and
    /// not on a client that the handler calls.
    pub(crate) fn is_same_request(self, identity: Identity, path: &str) -> bool {
        let same = |entry: &mut Entry| {
            entry.state().kind() == Kind::Request
                && identity.may_be_inside(entry.identity())
                && (identity.is_routed() || entry.record().is_some_and(|record| record.has_path(path)))
        };
        self.with(same).unwrap_or(false)
    }

    /// Applies a layer inside the one that started the request, which may see a route and an id that the
    /// outer one could not.
    pub(crate) fn join(self, overrides: Overrides, route: &str, id: &[u8]) {
        let learnt = self.with(|entry| {
            entry.apply(overrides);
            let (new_route, new_id) = entry.learn(route, id);
            entry.trace().filter(|_| new_route || new_id).map(|trace| (trace.clone(), new_route, new_id))
        });
        if let Some(Some((trace, new_route, new_id))) = learnt {
            if new_route {
                trace.set_route(route);
            }
            if new_id {
                trace.set_request_id(&String::from_utf8_lossy(id));
            }
        }
    }
}
