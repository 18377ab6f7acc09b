//! A worker's way out, from retiring to the last log line. It has a thread of its own, so every
//! bound holds whatever the request runtime does.

use std::{
    process, thread,
    time::{Duration, Instant},
};

use super::{
    Shared,
    schedule::{CLOSING, Schedule},
};
use crate::{
    lifecycle::{
        Event, Holder,
        phase::{Phase, Reason},
    },
    request::{entry::Entry, group::RequestGroup, refusal::Unserved, sink},
    util::log,
};

/// How often the table is looked at while it is all that is waited for. Requests do not announce
/// their end, which would cost each of them a lock that all threads share.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The least time that a drain gives to notes that are still being written.
const NOTES_WAIT: Duration = Duration::from_secs(5);

/// Waits until the worker retires, and takes it through the remaining phases.
pub(super) fn run(worker: &Shared) {
    let (group, lifecycle) = (&*worker.group, worker.group.lifecycle());
    if !lifecycle.wait_for(Phase::Retiring) {
        return;
    }
    let name = format!("worker {} (pid {})", group.index(), process::id());
    let reason = lifecycle.state().reason().unwrap_or(Reason::Application);
    log::info(format!("{name} retires: {reason}"));

    let since = Instant::now();
    lifecycle.wait_until(|state| schedule(worker).drain_at(state, since));

    lifecycle.handle(Event::BeginDrain(group.settings().notice_timeout));
    let is_clean = drain(worker);
    if !is_clean {
        cut(group, &name);
    }

    lifecycle.handle(Event::BeginHooks);
    let since = Instant::now();
    worker.hooks.run(reason, || schedule(worker).hooks_end_at(&lifecycle.state(), since));

    if !is_clean {
        // The backlog has filled while the hooks ran.
        log_unserved(&name, refuse_waiting(group));
    }

    lifecycle.handle(Event::BeginFlush);
    let delivery = flush(worker, reason, schedule(worker).flush_ends_at(&lifecycle.state(), Instant::now()));
    group.caps().log_left_out();
    log::info(format!("{name} exits: {reason}; {delivery}"));
    super::termination::report_worker(group, reason);
    log::flush();

    end(worker);
}

fn schedule(worker: &Shared) -> Schedule<'_> {
    Schedule {
        settings: worker.group.settings(),
        supervised: worker.group.is_supervised(),
        own_server: worker.own_server,
        has_hooks: !worker.hooks.is_empty(),
        has_sink: worker.group.sink().is_some(),
    }
}

/// Waits for the server, its connections, the subscribers and then the requests. False if the time ran out.
fn drain(worker: &Shared) -> bool {
    let (lifecycle, since) = (worker.group.lifecycle(), Instant::now());
    let mut clean = false;
    lifecycle.wait_until(|state| {
        let cut_at = schedule(worker).cut_at(state, since);
        let server_done_at = schedule(worker).server_done_at(state, since);
        let Some(mut idle_at) = server_done_at.filter(|_| lifecycle.holders(Holder::Connection) == 0) else {
            return Some(cut_at);
        };
        if lifecycle.holders(Holder::Subscriber) > 0 {
            idle_at = idle_at.max(state.notice_until().unwrap_or(since));
        }
        if idle_at > Instant::now() {
            return Some(idle_at.min(cut_at));
        }
        clean = worker.group.count(Entry::holds_drain) == 0;
        // The first note may need seconds for its symbols, which are better spent here than in the flush.
        let notes_by = since + worker.group.settings().flush_timeout.max(NOTES_WAIT);
        let done = clean && (worker.group.pending_notes() == 0 || Instant::now() >= notes_by);
        Some(if done { since } else { cut_at.min(Instant::now() + POLL_INTERVAL) })
    });
    clean
}

fn is_unanswered(entry: &Entry) -> bool {
    entry.holds_drain() && entry.state().is_open()
}

fn poll_until(deadline: Instant, done: impl Fn() -> bool) {
    while !done() && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
    }
}

/// Gives what still runs its note and its answer, and so the requests that nothing has read.
fn cut(group: &RequestGroup, name: &str) {
    let (lifecycle, deadline) = (group.lifecycle(), Instant::now() + CLOSING / 2);
    let open = || group.count(is_unanswered);
    let (running, connections) = (open(), lifecycle.holders(Holder::Connection));
    let subscribers = lifecycle.holders(Holder::Subscriber);
    group.cut();
    let unserved = refuse_waiting(group);
    let requests = match (running + unserved.refused, unserved.unanswerable) {
        (0, 1..) => "an unknown number of".to_owned(),
        (count, 1..) => format!("at least {count}"),
        (count, 0) => count.to_string(),
    };
    log::warn(format!(
        "{name} cuts its drain, with {requests} requests unanswered and {connections} connections open"
    ));
    log_unserved(name, unserved);
    if running > 0 {
        let sent = || lifecycle.holders(Holder::Connection) == 0 && lifecycle.state().is_drained();
        poll_until(deadline, || open() == 0 && sent());
    }
    // A connection that lingers after one of these answers counts as a subscriber.
    poll_until(deadline, || lifecycle.holders(Holder::Subscriber) <= subscribers);
}

fn refuse_waiting(group: &RequestGroup) -> Unserved {
    let state = group.lifecycle().state();
    let has_successor = state.is_relieved() || (group.is_supervised() && state.stop().is_none());
    group.intakes().iter().map(|intake| intake.refuse_waiting(!has_successor)).sum()
}

fn log_unserved(name: &str, unserved: Unserved) {
    if unserved != Unserved::default() {
        let Unserved { refused, unanswerable } = unserved;
        log::warn(format!(
            "{name} refused {refused} requests that no thread had read, and could not answer {unanswerable} \
             connections with unread input (HTTP/2, TLS or part of a request)"
        ));
    }
}

/// Says what became of the spans.
fn flush(worker: &Shared, reason: Reason, deadline: Instant) -> String {
    let group = &worker.group;
    // The notes come first, but may not take all the time. A server of the application's may have
    // started requests since the cut.
    group.cut();
    let unreported = || group.count(is_unanswered) + group.pending_notes();
    let now = Instant::now();
    poll_until(now + deadline.saturating_duration_since(now) / 2, || unreported() == 0);
    if let late @ 1.. = unreported() {
        log::warn(format!(
            "the notes of {late} requests are not ready, and the flush goes ahead without them"
        ));
    }

    // Without a supervisor, nobody else counts this exit.
    if let Some(sink) = group.sink().filter(|_| !group.is_supervised()) {
        sink.count_exit(reason.as_str());
    }
    let flush = || sink::flush(group.sink().cloned(), deadline, worker.mailbox.supervisor_recovers());
    #[cfg(unix)]
    if let Some(Some(recorder)) = worker.recorder.get() {
        return recorder.close(deadline, group.lifecycle().state().exit_status() == 0, flush);
    }
    flush()
}

/// Hands the process back to the application, or ends it if the application cannot.
fn end(worker: &Shared) {
    let lifecycle = worker.group.lifecycle();
    let state = lifecycle.state();
    // Dropping a runtime waits for its blocked threads.
    let blocked = state.stuck_since().is_some() || worker.group.is_running();
    if worker.owns_process() && (blocked || !state.is_drained()) {
        end_process(state.exit_status());
    }
    lifecycle.handle(Event::Exit);
    let by_signal = matches!(state.reason(), Some(Reason::Signal(_) | Reason::SupervisorGone));
    if let Some(stop) = state.stop().filter(|_| worker.owns_process() && by_signal) {
        thread::sleep(stop.end_by.saturating_duration_since(Instant::now()));
        end_process(state.exit_status());
    }
}

fn end_process(status: u8) -> ! {
    #[cfg(unix)]
    crate::sys::children::kill(process::id());
    // `exit` flushes stdout and runs C handlers, and either may block.
    #[cfg(unix)]
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(CLOSING / 8);
        signal_hook::low_level::exit(status.into());
    });
    process::exit(status.into())
}
