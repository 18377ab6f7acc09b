//! Settings: their defaults, their builder methods and their environment variables.

mod parse;
#[cfg(test)]
mod tests;

use std::{env, ffi::OsString, path::PathBuf, time::Duration};

use crate::{Error, util::log};

const PREFIX: &str = "LASTWORDS_";
/// Tells a worker its role: `<control version>:<supervisor's pid>:<inode of the worker's socket>`.
pub(crate) const ROLE: &str = "__LASTWORDS_WORKER";
/// Set in every container of a pod.
const KUBERNETES: &str = "KUBERNETES_SERVICE_HOST";

/// A value of `max_memory`. A `u64` converts to [`Bytes`](Self::Bytes), and zero is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryLimit {
    /// No limit.
    Off,
    /// This many bytes.
    Bytes(u64),
    /// This share of the container's limit, up to 100.
    Percent(u8),
}

impl From<u64> for MemoryLimit {
    fn from(bytes: u64) -> Self {
        Self::Bytes(bytes)
    }
}

/// The one list of settings: documentation, name, kind (a module of [`parse`]) and default.
macro_rules! for_each_setting {
    ($make:ident) => {
        $make! {
            /// Where `run` listens: `host:port` or `unix:PATH`. A socket passed by systemd wins.
            /// Default: `127.0.0.1:3000`.
            listen(impl Into<String>): place = "127.0.0.1:3000".to_owned();
            /// Worker processes under a supervisor; 0 serves in this process. Default: 1.
            workers(usize): processes = 1;
            /// Runtime threads in each worker. Default: cores ÷ workers, at least 2.
            threads(usize): threads = None;
            /// The time a request has until its response head. Default: 15 s.
            service_timeout(impl Into<Option<Duration>>): switch = Some(Duration::from_secs(15));
            /// The worker retires on this many timeouts. Default: off.
            term_on_timeout(impl Into<Option<u64>>): count = None;
            /// Only timeouts within this long count toward `term_on_timeout`. Default: off.
            timeout_window(impl Into<Option<Duration>>): switch = None;
            /// A thread blocked this long past its deadline, or a worker silent this long, gets the
            /// worker replaced. Default: 5 s.
            stuck_timeout(impl Into<Option<Duration>>): switch = Some(Duration::from_secs(5));
            /// A request older than this gets its stack recorded, and runs on. Default: off.
            slow_after(impl Into<Option<Duration>>): switch = None;
            /// A response body that produces nothing for this long is cut. Default: off.
            stall_timeout(impl Into<Option<Duration>>): switch = None;
            /// Trusts `X-Request-Start`: refuses a request that queued this long, and shortens the
            /// others' budget to what is left. Default: off.
            wait_timeout(impl Into<Option<Duration>>): switch = None;
            /// Added to `wait_timeout` for a request with a body. Default: 60 s.
            wait_overtime(Duration): extra = Duration::from_secs(60);
            /// Queueing does not shorten the budget. Default: false.
            service_past_wait(bool): flag = false;
            /// The worker retires after this many requests, plus up to a tenth. Default: off.
            max_requests(impl Into<Option<u64>>): count = None;
            /// The worker retires once its anonymous resident memory passes this many bytes, or this share
            /// of the container's limit. Default: off.
            max_memory(impl Into<$crate::MemoryLimit>): memory = MemoryLimit::Off;
            /// A worker that is not ready by then has failed. Default: 60 s.
            boot_timeout(impl Into<Option<Duration>>): switch = Some(Duration::from_secs(60));
            /// How long serving goes on, with readiness failing, before the whole server drains.
            /// Default: none, and 5 s in Kubernetes.
            shutdown_delay(Duration): extra = default_shutdown_delay();
            /// The time that streams and watching clients have after the shutdown notice. Default: 3 s.
            notice_timeout(Duration): bound = Duration::from_secs(3);
            /// The most that a draining worker waits for requests and response bodies. Default: 60 s.
            drain_timeout(Duration): bound = Duration::from_secs(60);
            /// The time for the exit hooks, together. Default: 5 s.
            hook_timeout(Duration): bound = Duration::from_secs(5);
            /// The time for the telemetry flush. Default: 5 s.
            flush_timeout(Duration): bound = Duration::from_secs(5);
            /// The time from a stop signal until the last process is gone. Default: 28 s.
            stop_timeout(Duration): bound = Duration::from_secs(28);
            /// Where `/livez`, `/readyz`, `/status`, `/stacks` and `/notes` are served. Default: off.
            health_listen(impl Into<String>): optional_place = None;
            /// Gives `/status`, `/stacks` and `/notes` to any peer, not only to loopback. Default: false.
            status_public(bool): flag = false;
            /// The host names, with commas between them, under which those pages answer besides addresses,
            /// `localhost` and names without a dot; `*` for any. Default: none.
            status_hosts(impl Into<String>): hosts = Vec::new();
            /// Under `serve` and `run`, a request without an `X-Request-Id` header is given a UUID there, which
            /// its note and middleware such as `SetRequestIdLayer` then share. Default: true.
            generate_request_id(bool): flag = true;
            /// The time a client has to send a request's head. Default: 30 s.
            header_timeout(impl Into<Option<Duration>>): switch = Some(Duration::from_secs(30));
            /// A connection with no request for this long is closed. Default: 15 min.
            idle_timeout(impl Into<Option<Duration>>): switch = Some(Duration::from_secs(900));
            /// Bytes of shared memory in which each worker records its requests and spans; 0 switches
            /// the recorder off. Default: 24 MB.
            recorder_size(u64): size = 24_000_000;
            /// A folder in which recorders are files, so that the next start can deliver them; `off` for
            /// none. Default: under `/dev/shm` in Kubernetes, under systemd's runtime directory, else off.
            recorder_dir(impl Into<std::path::PathBuf>): path = default_recorder_dir(|name| env::var_os(name));
            /// A file that gets the reason when the server ends by itself, if it exists; `off` for none.
            /// Default: `/dev/termination-log` in Kubernetes, else off.
            termination_log(impl Into<std::path::PathBuf>): path = env::var_os(KUBERNETES).map(|_| "/dev/termination-log".into());
        }
    };
}
#[cfg(any(test, feature = "serve"))]
pub(crate) use for_each_setting;

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($argument:ty): $kind:ident = $default:expr;)*) => {
        /// Every setting of a worker and a server.
        ///
        /// Each has a builder method, and a variable `LASTWORDS_<NAME>` that [`with_env`](Self::with_env)
        /// reads. Where a setting can be off, `None` and zero both switch it off.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[must_use]
        pub struct Settings {
            $(pub(crate) $name: parse::$kind::Value,)*
            pub(crate) has_read_env: bool,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* has_read_env: false }
            }
        }

        impl Settings {
            $($(#[$doc])*
            pub fn $name(mut self, value: $argument) -> Self {
                self.$name = parse::$kind::given(value.into());
                self
            })*

            /// `None` if there is no setting of that name.
            fn assign(&mut self, name: &str, text: &str) -> Option<Result<(), String>> {
                match name {
                    $(stringify!($name) => Some(parse::$kind::read(text).map(|value| self.$name = value)),)*
                    _ => None,
                }
            }
        }
    };
}
for_each_setting!(settings);

/// What the application has asked of a running server.
#[cfg(feature = "serve")]
#[derive(Clone, Debug, Default)]
pub(crate) struct Control {
    pub(crate) stop: bool,
    /// The latest value of each setting that was changed.
    pub(crate) settings: std::collections::BTreeMap<String, String>,
}

/// The settings that can change while a worker runs.
const LIVE: [&str; 8] = [
    "service_timeout",
    "term_on_timeout",
    "timeout_window",
    "slow_after",
    "stall_timeout",
    "wait_timeout",
    "wait_overtime",
    "service_past_wait",
];

/// The name of a `LASTWORDS_*` variable that is set.
#[cfg(feature = "serve")]
pub(crate) fn any_variable() -> Option<String> {
    let mut names = env::vars_os().map(|(name, _)| name.to_string_lossy().escape_debug().to_string());
    names.find(|name| name.starts_with(PREFIX))
}

fn default_shutdown_delay() -> Duration {
    Duration::from_secs(if env::var_os(KUBERNETES).is_some() { 5 } else { 0 })
}

fn default_recorder_dir(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    if variable(KUBERNETES).is_some() {
        // The containers of a pod share `/dev/shm`.
        let program = PathBuf::from(env::args_os().next().unwrap_or_default());
        return Some(
            format!("/dev/shm/lastwords-{}", program.file_name().unwrap_or_default().display()).into(),
        );
    }
    let first = env::split_paths(&variable("RUNTIME_DIRECTORY")?).find(|path| path.is_absolute())?;
    Some(first.join("lastwords"))
}

impl Settings {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the `LASTWORDS_*` variables, which override what was set before.
    ///
    /// # Errors
    /// If a value cannot be read. The message names the variable and the value.
    pub fn with_env(self) -> Result<Self, Error> {
        let (settings, unknown) = self.with_variables(env::vars_os())?;
        // A worker's supervisor has said it already.
        for variable in unknown.iter().filter(|_| env::var_os(ROLE).is_none()) {
            log::warn(format!("{variable} is not a setting, and is ignored"));
        }
        Ok(Self { has_read_env: true, ..settings })
    }

    /// Also returns the variables that name no setting.
    fn with_variables(
        mut self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<String>), Error> {
        let mut unknown = Vec::new();
        for (variable, value) in variables {
            let is_text = value.to_str().is_some();
            let (variable, value) = (variable.to_string_lossy(), value.to_string_lossy());
            let Some(name) = variable.strip_prefix(PREFIX).filter(|_| !value.trim().is_empty()) else {
                continue;
            };
            match self.assign(&name.to_ascii_lowercase(), value.trim()) {
                // A socket's path would be read with other bytes than it has.
                Some(_) if !is_text => return Err(Error::setting(&variable, &value, "expected UTF-8")),
                Some(read) => read.map_err(|problem| Error::setting(&variable, &value, problem))?,
                None => unknown.push(variable.escape_debug().to_string()),
            }
        }
        Ok((self, unknown))
    }

    /// Changes one of the [`LIVE`] settings.
    pub(crate) fn change(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let changed = LIVE.contains(&name).then(|| self.assign(name, value.trim())).flatten();
        changed
            .unwrap_or_else(|| Err(format!("only these change while running: {}", LIVE.join(", "))))
            .map_err(|problem| Error::setting(name, value, problem))
    }

    /// Says which settings defeat each other.
    pub(crate) fn conflicts(&self) -> impl Iterator<Item = &'static str> {
        let not_before = |a: Option<Duration>, b: Option<Duration>| a.zip(b).is_some_and(|(a, b)| a >= b);
        let counting = self.term_on_timeout.is_some();
        [
            (
                counting && !self.service_past_wait && not_before(self.service_timeout, self.wait_timeout),
                "wait_timeout is not longer than service_timeout, so it shortens every stamped request's \
                 budget and none of their timeouts counts toward term_on_timeout; lengthen it or set \
                 service_past_wait",
            ),
            (
                counting && self.service_timeout.is_none(),
                "term_on_timeout is on but service_timeout is off, so only routes with a budget of their own count",
            ),
            (
                !counting && self.timeout_window.is_some(),
                "timeout_window has no effect while term_on_timeout is off",
            ),
            (
                not_before(self.slow_after, self.service_timeout),
                "slow_after is not shorter than service_timeout, so requests time out before they are slow",
            ),
            (
                self.shutdown_delay + self.hook_timeout + self.flush_timeout >= self.stop_timeout,
                "shutdown_delay, hook_timeout and flush_timeout fill stop_timeout, so a stop may leave no \
                 time for the drain",
            ),
        ]
        .into_iter()
        .filter_map(|(holds, warning)| holds.then_some(warning))
    }
}
