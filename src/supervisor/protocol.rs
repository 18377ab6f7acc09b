//! What passes between a supervisor and a worker, which after a HUP may be a newer program.
//!
//! A worker's stdin is a Unix socket. On it the supervisor sends one byte that carries the main
//! listener, the recorder if there is one and the named listeners, and then [`Directives`]; the worker sends
//! [`Report`]s. Each is a line of JSON with its sender's whole state, so only the latest needs sending
//! and nobody queues behind a slow reader. Fields can be added freely. Any other change needs a new
//! [`VERSION`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Reason, Signal,
    note::history::History,
    util::socket::Listeners,
    worker::probes::{stacks::Stacks, status::NoteStatus},
};

pub(super) const VERSION: u32 = 1;
pub(super) const MOST_DESCRIPTORS: usize = 2 + Listeners::MOST_NAMED;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Directives {
    pub(super) index: usize,
    /// The layout of the recorder that the supervisor can read.
    pub(super) layout: u8,
    /// Whether the supervisor exports the spans that it finds there.
    #[serde(rename = "heir")]
    pub(super) recovers_spans: bool,
    /// The names of the last descriptors.
    pub(super) listeners: Vec<String>,
    /// Whether the supervisor keeps `/stacks` and `/notes`.
    pub(super) has_pages: bool,
    /// Why the worker is to drain now.
    pub(super) relieved: Option<String>,
    pub(super) stop: Option<Stop>,
    pub(super) hurried: bool,
    pub(super) settings: BTreeMap<String, String>,
    /// Goes up when fresh figures are wanted.
    pub(super) poll: u64,
    /// Goes up when [`Report::stacks`] are wanted.
    pub(super) stacks_poll: u64,
    /// The answer to [`Report::status_wanted`], with the number that it answers.
    pub(super) status: (u64, String),
    /// An answer to [`Report::pages_wanted`], with its name. It is sent once, because it can be large.
    pub(super) page: Option<(String, String)>,
}

/// In milliseconds from when it is first read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Stop {
    pub(super) reason: String,
    pub(super) delay: u64,
    pub(super) within: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    pub(super) booted: bool,
    pub(super) boot_error: Option<String>,
    pub(super) phase: String,
    pub(super) reason: Option<String>,
    pub(super) draining: bool,
    pub(super) flushing: bool,
    pub(super) unready: bool,
    /// It has a blocked thread or too much memory, so its replacement is not to be held back.
    pub(super) urgent: bool,
    /// Goes up while the worker's watchdog is alive.
    pub(super) beats: u64,
    pub(super) wants_stop: bool,
    pub(super) status_wanted: u64,
    /// The [`Directives::poll`] that `in_flight` answers.
    pub(super) poll: u64,
    pub(super) in_flight: usize,
    pub(super) timeouts: u64,
    /// This and the fields below have what is new since the last report.
    pub(super) changes: BTreeMap<String, String>,
    pub(super) notes: Vec<NoteStatus>,
    pub(super) history: History,
    pub(super) stacks: Option<Stacks>,
    pub(super) pages_wanted: Vec<String>,
}

pub(super) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("a message is plain data");
    line.push(b'\n');
    line
}

/// The reason that `Display` wrote as `text`. One that only a newer program knows is the application's.
pub(super) fn reason(text: &str) -> Reason {
    let others = [
        Reason::Threshold,
        Reason::Stuck,
        Reason::RequestLimit,
        Reason::SupervisorGone,
        Reason::BootFailed,
        Reason::Memory,
    ];
    let mut known = Signal::ALL.map(Reason::Signal).into_iter().chain(others);
    known.find(|reason| reason.to_string() == text).unwrap_or(Reason::Application)
}
