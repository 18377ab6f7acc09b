//! Small tools that know nothing of requests or workers.

pub(crate) mod address;
pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod log;
pub(crate) mod pool;
#[cfg(feature = "serve")]
pub(crate) mod socket;
pub(crate) mod sync;
#[cfg(feature = "serve")]
pub(crate) mod systemd;
