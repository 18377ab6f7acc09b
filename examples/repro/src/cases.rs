//! What is done to which server. What comes of it is for `trial` to observe.

use lastwords::BoxError;

use crate::{app, options::Options, ordinary, process, unicorn};

/// The handlers that block at once in the storm. A worker has four threads.
pub const STORM: u32 = 50;

#[derive(Clone, Copy, PartialEq)]
pub enum Stack {
    Ordinary,
    Lastwords,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// No timeout in the worker; it gets SIGKILL from outside when the time is up.
    Kill,
    /// The worker quits on this timeout.
    QuitOn(u32),
}

pub struct Case {
    pub name: &'static str,
    pub stack: Stack,
    pub description: String,
    pub route: &'static str,
    pub policy: Policy,
    /// Its requests are sent all at once, with healthy ones beside them.
    pub is_storm: bool,
}

pub fn selected(options: &Options) -> Result<Vec<Case>, BoxError> {
    use Policy::*;
    use Stack::*;
    let n = options.nth;
    let case = |name, stack, route, policy, description: &str| Case {
        name,
        stack,
        description: description.to_owned(),
        route,
        policy,
        is_storm: false,
    };
    let storm = |stack, description: &str| Case {
        is_storm: true,
        ..case("storm", stack, "/deadlock", QuitOn(1), description)
    };
    let mut cases = vec![
        case("kill", Ordinary, "/sleepy", Kill, "SIGKILL for the slow worker"),
        case("kill", Lastwords, "/sleepy", Kill, "the same SIGKILL"),
        case("first", Ordinary, "/sleepy", QuitOn(1), "exit at once on timeout 1"),
        case("first", Lastwords, "/sleepy", QuitOn(1), "retire and flush on timeout 1"),
        case("nth", Ordinary, "/sleepy", QuitOn(n), &format!("exit at once on timeout {n}")),
        case("nth", Lastwords, "/sleepy", QuitOn(n), &format!("retire and flush on timeout {n}")),
        case("blocked", Ordinary, "/block", QuitOn(1), "handler blocks its thread"),
        case("blocked", Lastwords, "/block", QuitOn(1), "the same handler"),
        case("deadlock", Ordinary, "/deadlock", QuitOn(1), "handler deadlocks on a mutex"),
        case("deadlock", Lastwords, "/deadlock", QuitOn(1), "the same handler"),
        storm(Ordinary, &format!("{STORM} handlers deadlock at once")),
        storm(Lastwords, &format!("the same {STORM} handlers")),
    ];
    if let Some(unknown) = options.cases.iter().find(|name| cases.iter().all(|case| case.name != *name)) {
        return Err(format!("no case is called {unknown:?}; try --help").into());
    }
    cases.retain(|case| options.cases.is_empty() || options.cases.iter().any(|name| name == case.name));
    Ok(cases)
}

impl Stack {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ordinary => "ordinary",
            Self::Lastwords => "lastwords",
        }
    }
}

impl Case {
    /// How many requests are sent in turn, outside a storm.
    pub fn requests(&self) -> u32 {
        match self.policy {
            Policy::Kill => 1,
            Policy::QuitOn(n) => n,
        }
    }

    /// The server's environment.
    pub fn settings(&self, options: &Options, receiver: &str) -> Vec<(&'static str, String)> {
        let ms = options.timeout.as_millis();
        let mut settings = vec![
            (app::HANG_MS, (ms * 3).to_string()),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.to_owned()),
            ("OTEL_SERVICE_NAME", format!("repro-{}-{}", self.name, self.stack.name())),
            ("OTEL_BSP_SCHEDULE_DELAY", options.batch_delay.as_millis().max(1).to_string()),
        ];
        settings.extend(match self.stack {
            Stack::Ordinary => vec![(process::ROLE, process::ORDINARY_SUPERVISOR.to_owned())],
            Stack::Lastwords => vec![
                (process::ROLE, process::LASTWORDS.to_owned()),
                ("LASTWORDS_LISTEN", "127.0.0.1:0".to_owned()),
                ("LASTWORDS_THREADS", "4".to_owned()),
            ],
        });
        settings.extend(match (self.stack, self.policy) {
            (Stack::Ordinary, Policy::Kill) => vec![(unicorn::KILL_AFTER_MS, ms.to_string())],
            (Stack::Ordinary, Policy::QuitOn(n)) => {
                vec![(ordinary::TIMEOUT_MS, ms.to_string()), (ordinary::EXIT_ON_TIMEOUT, n.to_string())]
            }
            (Stack::Lastwords, Policy::Kill) => vec![("LASTWORDS_SERVICE_TIMEOUT", "off".to_owned())],
            (Stack::Lastwords, Policy::QuitOn(n)) => vec![
                ("LASTWORDS_SERVICE_TIMEOUT", format!("{ms}ms")),
                ("LASTWORDS_TERM_ON_TIMEOUT", n.to_string()),
            ],
        });
        settings
    }
}
