//! What a stack waits on, as the library frames inside the application's innermost one tell.

use super::select::{self, RUNTIME};
use crate::note::{Frame, WaitingOn};

/// Parts of module paths, by priority: tokio's mutex and bounded channel are both built on its semaphore.
const PRIMITIVES: [(WaitingOn, &[&str]); 7] = [
    (WaitingOn::Lock, &["::mutex", "::rwlock", "::once_cell"]),
    (WaitingOn::Channel, &["::mpsc", "::oneshot", "::broadcast", "::watch", "channel", "flume::"]),
    (WaitingOn::Semaphore, &["semaphore"]),
    (WaitingOn::Socket, &["tokio::runtime::io::", "tokio::net::", "async_io::"]),
    (WaitingOn::Timer, &["tokio::time::sleep", "tokio::time::interval", "futures_timer::"]),
    (
        WaitingOn::Task,
        &["tokio::runtime::task::join", "::join_set", "::idle_notified_set", "::futures_unordered"],
    ),
    (WaitingOn::Cpu, &["tokio::task::yield_now"]),
];

/// Clients whose connection has a task of its own, so that a call waits for the network on a channel.
const NETWORK_CLIENTS: [&str; 8] =
    ["hyper::", "hyper_util::", "h2::", "reqwest::", "tonic::", "tokio_postgres::", "redis::", "mongodb::"];

/// In the name of the frame by which a followed child tells its parent where it is awaited.
const FOLLOWED: &str = "awaits_followed_child";

/// Which children a wait on a task can be for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Children {
    /// Behind a `JoinHandle`.
    Spawned,
    /// In a `JoinSet`.
    Set,
    /// In a `FuturesUnordered`, which polls only those that were woken.
    Unordered,
    /// Followed, and polled with the parent's own waker.
    Direct,
}

impl Children {
    pub(super) fn follow_with(self) -> &'static str {
        match self {
            Self::Spawned => "lastwords::spawn or lastwords::spawn_blocking",
            Self::Set | Self::Unordered | Self::Direct => "lastwords::follow",
        }
    }
}

/// `library` is innermost first.
pub(super) fn classify(library: &[Frame]) -> (WaitingOn, Option<Children>) {
    if library.iter().any(|frame| frame.function.contains(FOLLOWED)) {
        return (WaitingOn::Task, Some(Children::Direct));
    }
    let modules: Vec<_> = library
        .iter()
        .filter(|frame| !select::is_glue(frame))
        .map(select::module_of)
        .filter(|module| module.contains("::"))
        .collect();
    // Further out, a library may hold any primitive for a purpose of its own.
    let leaf_crate = modules.first().map(|module| crate_name(module));
    let is_near =
        |module: &&String| RUNTIME.contains(&crate_name(module)) || Some(crate_name(module)) == leaf_crate;
    let near = |parts: &[&str]| {
        modules.iter().take_while(is_near).any(|module| parts.iter().any(|part| module.contains(part)))
    };
    let on = PRIMITIVES.iter().find(|(_, parts)| near(parts)).map_or(WaitingOn::Other, |(on, _)| *on);
    let through_client =
        modules.iter().any(|module| NETWORK_CLIENTS.iter().any(|name| module.starts_with(name)));
    match on {
        WaitingOn::Channel | WaitingOn::Other | WaitingOn::Task if through_client => {
            (WaitingOn::Socket, None)
        }
        // These wait for a task of tokio's own, which no call could follow.
        WaitingOn::Task if near(&["tokio::fs::", "tokio::io::blocking"]) => (WaitingOn::Thread, None),
        WaitingOn::Task if near(&["::futures_unordered"]) => (on, Some(Children::Unordered)),
        WaitingOn::Task if near(&["::join_set"]) => (on, Some(Children::Set)),
        WaitingOn::Task => (on, Some(Children::Spawned)),
        _ => (on, None),
    }
}

/// The frame that shows what is waited on: the innermost of a library that is not the runtime, and not
/// that library's own wrapper around a primitive. A pool's `acquire` says more than the helpers inside it.
pub(super) fn telling_frame(library: &[Frame]) -> Option<&Frame> {
    let mut telling = library.iter().filter(|frame| {
        let module = select::module_of(frame);
        let wrapper = ["::sync", "::rt"].iter().any(|name| module.contains(name))
            || frame.function.starts_with("<alloc::");
        module.contains("::")
            && !RUNTIME.contains(&crate_name(&module))
            && !wrapper
            && !select::is_glue(frame)
    });
    telling.clone().find(|frame| frame.function.contains("acquire")).or_else(|| telling.next())
}

fn crate_name(module: &str) -> &str {
    module.split("::").next().unwrap_or(module)
}
