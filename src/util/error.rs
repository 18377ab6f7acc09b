//! What can stop a server from starting.

use std::{fmt, io};

/// Any error that can cross threads; what a boot closure's `?` turns its errors into.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why start-up stopped, or a setting was refused.
///
/// `Debug` prints the same single line as `Display`, so returning it from `main` reads well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error("{name}={value:?}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The environment variable or setting.
        name: String,
        /// Its value, unless that is a secret.
        value: String,
        /// What is wrong with it, and what would be right.
        problem: String,
    },
    /// The operating system refused something, such as an address to listen on.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: String,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// No worker booted. Holds the worker's own error.
    #[error("the worker failed to boot: {0}")]
    Boot(String),
    /// The pieces were put together in a way that would lose telemetry.
    #[error("{0}")]
    Setup(String),
}

impl Error {
    pub(crate) fn setting(name: &str, value: &str, problem: impl fmt::Display) -> Self {
        Self::Setting { name: name.to_owned(), value: value.to_owned(), problem: problem.to_string() }
    }

    /// For `map_err`: names what was being done.
    #[cfg(any(unix, feature = "otel"))]
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: action.into(), cause }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
