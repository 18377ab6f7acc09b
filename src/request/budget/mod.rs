//! How much time a request has, and whose fault it is when that runs out.

pub(crate) mod headers;
#[cfg(test)]
mod tests;

use crate::util::clock::{NEVER, Nanos};

/// A timeout counts only if the upload took at most this fraction (1/n) of the budget. It cannot be
/// zero, because reading any body waits for a moment.
const UPLOAD_ALLOWANCE: Nanos = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budget {
    started: Nanos,
    /// What the server grants; [`NEVER`] for a request that is exempt.
    granted: Nanos,
    /// What the request's own headers leave of it.
    ceiling: Nanos,
    /// Time spent waiting for the body, without the wait that began at `waiting_since`; [`NEVER`]
    /// for a body whose reading cannot be watched.
    uploading: Nanos,
    waiting_since: Nanos,
}

/// Who ran out the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The handler had its whole budget. Only this counts toward `term_on_timeout`.
    Server,
    /// The client's headers or upload left the handler less.
    Shared,
    /// The client's upload.
    Upload,
}

impl Budget {
    #[inline]
    pub(crate) const fn new(started: Nanos, granted: Nanos, ceiling: Nanos) -> Self {
        Self { started, granted, ceiling, uploading: 0, waiting_since: NEVER }
    }

    #[inline]
    pub(crate) fn started(&self) -> Nanos {
        self.started
    }

    pub(crate) fn granted(&self) -> Nanos {
        self.granted
    }

    pub(crate) fn grant(&mut self, granted: Nanos) {
        self.granted = granted;
    }

    /// Whether the request's own headers leave it less than the server grants.
    pub(crate) fn is_shortened(&self) -> bool {
        self.allowed() < self.granted
    }

    /// The time allowed from the start. Headers do not cut a request that is exempt.
    #[inline]
    pub(crate) fn allowed(&self) -> Nanos {
        if self.granted == NEVER { NEVER } else { self.granted.min(self.ceiling) }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Nanos {
        self.started.saturating_add(self.allowed())
    }

    /// When the handler will have had all that the server grants, whatever the client did.
    pub(crate) fn full_deadline(&self, now: Nanos) -> Nanos {
        let uploading = if self.uploading == NEVER { self.allowed() } else { self.uploading(now) };
        self.started.saturating_add(self.granted).saturating_add(uploading)
    }

    pub(crate) fn set_waiting(&mut self, waiting: bool, now: Nanos) {
        self.uploading = self.uploading(now);
        self.waiting_since = if waiting { now } else { NEVER };
    }

    /// For a body whose reading cannot be watched: the client may have taken any part of the budget.
    pub(crate) fn suspect_upload(&mut self) {
        self.uploading = NEVER;
    }

    fn uploading(&self, now: Nanos) -> Nanos {
        self.uploading.saturating_add(now.saturating_sub(self.waiting_since))
    }

    pub(crate) fn fault(&self, now: Nanos) -> Fault {
        let (uploading, allowed) = (self.uploading(now), self.allowed());
        let charged = uploading > allowed / UPLOAD_ALLOWANCE;
        if self.uploading == NEVER {
            Fault::Shared
        } else if charged && (self.waiting_since != NEVER || uploading >= allowed / 2) {
            Fault::Upload
        } else if charged || self.ceiling < self.granted {
            Fault::Shared
        } else {
            Fault::Server
        }
    }
}
