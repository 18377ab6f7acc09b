//! A worker's phases, and its reasons to quit.

use std::{fmt, time::Duration};

use crate::config::Settings;

/// Where a worker is in its life. Phases only go forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// It is not serving yet.
    #[default]
    Booting,
    /// It serves.
    Serving,
    /// It has asked to be replaced, or was told to stop, and still serves.
    Retiring,
    /// It takes no new connections, and finishes what it has.
    Draining,
    /// It runs its hooks, and flushes.
    Exiting,
    /// Nothing is left to do but end the process.
    Exited,
}

impl Phase {
    pub(crate) const ALL: [Self; 6] =
        [Self::Booting, Self::Serving, Self::Retiring, Self::Draining, Self::Exiting, Self::Exited];

    /// The name that the log and `/status` use.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Booting => "booting",
            Self::Serving => "serving",
            Self::Retiring => "retiring",
            Self::Draining => "draining",
            Self::Exiting => "exiting",
            Self::Exited => "exited",
        }
    }
}

/// A signal that lastwords acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Signal {
    /// Stop, after `shutdown_delay`.
    Term,
    /// Stop.
    Quit,
    /// Stop; a second one skips to the flush.
    Int,
    /// Replace every worker, from the binary now on disk.
    Hup,
    /// Add a worker.
    Ttin,
    /// Remove a worker.
    Ttou,
}

impl Signal {
    #[cfg(any(unix, feature = "supervisor"))]
    pub(crate) const ALL: [Self; 6] = [Self::Term, Self::Quit, Self::Int, Self::Hup, Self::Ttin, Self::Ttou];

    /// Its name, such as `SIGTERM`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Term => "SIGTERM",
            Self::Quit => "SIGQUIT",
            Self::Int => "SIGINT",
            Self::Hup => "SIGHUP",
            Self::Ttin => "SIGTTIN",
            Self::Ttou => "SIGTTOU",
        }
    }
}

/// Why a worker quits, or a supervisor stops. The first reason is the one that is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// It reached `term_on_timeout`.
    Threshold,
    /// A thread or the whole runtime did not come back within `stuck_timeout`.
    Stuck,
    /// It or its supervisor got a signal.
    Signal(Signal),
    /// It reached `max_requests`.
    RequestLimit,
    /// The application asked.
    Application,
    /// Its supervisor died.
    SupervisorGone,
    /// It failed to boot; for a supervisor, no worker ever booted.
    BootFailed,
    /// It outgrew `max_memory`.
    Memory,
}

impl Reason {
    /// One word, as metrics and the shutdown notice have it.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Threshold => "threshold",
            Self::Stuck => "stuck",
            Self::Signal(_) => "signal",
            Self::RequestLimit => "request_limit",
            Self::Application => "application",
            Self::SupervisorGone => "supervisor_gone",
            Self::BootFailed => "boot_failed",
            Self::Memory => "memory",
        }
    }

    /// How long a whole server that stops for this reason first serves on.
    pub(crate) fn delay(self, settings: &Settings) -> Duration {
        match self {
            Self::Signal(Signal::Quit | Signal::Int) | Self::SupervisorGone | Self::BootFailed => {
                Duration::ZERO
            }
            _ => settings.shutdown_delay,
        }
    }
}

impl fmt::Display for Reason {
    /// The signal's name for a signal, else [`as_str`](Self::as_str).
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Signal(signal) => signal.as_str(),
            other => other.as_str(),
        })
    }
}
