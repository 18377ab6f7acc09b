//! A worker's way out, from retiring to the last log line. It has a thread of its own, so every
//! bound holds whatever the request runtime does.

use std::{
    process,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    hooks::Hooks,
    schedule::{CLOSING, Schedule},
};
use crate::{
    lifecycle::{
        life::Life,
        phase::{Phase, Reason},
    },
    request::{
        entry::Stage,
        group::{Holder, WorkerState},
        sink, table,
    },
    util::log,
};

/// How often the table is looked at while it is all that is waited for. Requests do not announce
/// their end, which would cost each of them a lock that all threads share.
const GLANCE: Duration = Duration::from_millis(2);

pub(super) fn run(worker: &Arc<WorkerState>, hooks: &Hooks) {
    let name = format!("worker {} (pid {})", worker.index.unwrap_or(0), process::id());
    let reason = worker.read(|life| life.status.reason).unwrap_or(Reason::Application);
    let schedule = || Schedule {
        settings: &worker.settings,
        supervised: worker.index.is_some(),
        has_hooks: !hooks.is_empty(),
        has_sink: worker.sink.get().is_some(),
    };
    log::info(format!("{name} retires: {reason}"));

    let since = Instant::now();
    wait(worker, |life| if life.drained { Some(since) } else { schedule().drain_at(life, since) });

    let since = Instant::now();
    let notice_until = since + worker.settings.notice_timeout;
    worker.update(|life| {
        life.notice_until = Some(notice_until);
        life.advance(Phase::Draining);
    });
    let mut clean = false;
    wait(worker, |life| {
        let (now, cut_at) = (Instant::now(), schedule().cut_at(life, since));
        let server_at = if life.drained { Some(since) } else { schedule().give_up_on_server_at(life, since) };
        let subscribers_at = if worker.holders(Holder::Subscriber) > 0 { notice_until } else { since };
        let free_at =
            server_at.filter(|_| worker.holders(Holder::Server) == 0).map(|at| at.max(subscribers_at));
        if free_at.is_none_or(|at| at > now) {
            return Some(free_at.map_or(cut_at, |at| at.min(cut_at)));
        }
        clean = table::count(worker, |_, entry| !matches!(entry.stage, Stage::Abandoned(_))) == 0;
        Some(if clean { since } else { cut_at.min(Instant::now() + GLANCE) })
    });
    if !clean {
        cut(worker, &name);
    }

    worker.update(|life| life.advance(Phase::Exiting));
    let since = Instant::now();
    hooks.run(reason, || worker.read(|life| schedule().hooks_end_at(life, since)));

    let since = Instant::now();
    let deadline = worker.update(|life| {
        life.flush_started = Some(since);
        schedule().flush_ends_at(life, since)
    });
    let delivery = flush(worker, reason, deadline);
    worker.caps.log_left_out();
    log::info(format!("{name} exits: {reason}; {delivery}"));
    log::flush();

    end(worker);
}

/// Waits until the time that `until` gives, which is asked again after every change. `None` is no time.
fn wait(worker: &WorkerState, mut until: impl FnMut(&Life) -> Option<Instant>) {
    let mut life = worker.read(Life::clone);
    loop {
        let now = Instant::now();
        match until(&life) {
            Some(deadline) if deadline <= now => return,
            deadline => life = worker.wait_for_change(life.revision, deadline),
        }
    }
}

fn glance_until(deadline: Instant, done: impl Fn() -> bool) {
    while !done() && Instant::now() < deadline {
        thread::sleep(GLANCE);
    }
}

/// Gives what still runs its note and its answer.
fn cut(worker: &Arc<WorkerState>, name: &str) {
    let (requests, connections) =
        (table::count(worker, |_, entry| entry.is_open()), worker.holders(Holder::Server));
    log::warn(format!(
        "{name} cuts its drain, with {requests} requests unanswered and {connections} connections open"
    ));
    table::cut(worker);
    if requests > 0 {
        let answered = || table::count(worker, |_, entry| entry.is_open()) == 0;
        let sent = || worker.holders(Holder::Server) == 0 && worker.read(|life| life.drained);
        let deadline = Instant::now() + CLOSING / 2;
        glance_until(deadline, || answered() && sent());
    }
}

/// Says what became of the spans.
fn flush(worker: &Arc<WorkerState>, reason: Reason, deadline: Instant) -> String {
    // The notes come first, but may not take all the time. A server of the application's may have
    // started requests since the cut.
    table::cut(worker);
    let unreported = || table::count(worker, |_, entry| entry.verdict().is_none() || entry.cases > 0);
    let now = Instant::now();
    glance_until(now + deadline.saturating_duration_since(now) / 2, || unreported() == 0);
    if let late @ 1.. = unreported() {
        log::warn(format!(
            "the notes of {late} requests are not ready, and the flush goes ahead without them"
        ));
    }

    // Without a supervisor, nobody else counts this exit.
    worker
        .sink
        .get()
        .filter(|_| worker.index.is_none())
        .into_iter()
        .for_each(|sink| sink.count_exit(reason.as_str()));
    sink::flush(worker.sink.get().cloned(), deadline, worker.read(|life| life.has_heir))
}

/// Hands the process back to the application, or ends it if the application cannot.
fn end(worker: &Arc<WorkerState>) {
    let life = worker.read(Life::clone);
    // Dropping a runtime waits for its blocked threads.
    let blocked = life.wedged || table::count(worker, |slot, _| slot.lane().is_some()) > 0;
    if life.owns_process && (blocked || !life.drained) {
        end_process(status(&life));
    }
    worker.update(|life| life.advance(Phase::Exited));
    let by_signal = matches!(life.status.reason, Some(Reason::Signal(_) | Reason::SupervisorGone));
    if let Some(stop) = life.stop.filter(|_| life.owns_process && by_signal) {
        thread::sleep(stop.end_by.saturating_duration_since(Instant::now()));
        end_process(status(&life));
    }
}

fn end_process(status: u8) -> ! {
    // `exit` flushes stdout and runs C handlers, and either may block.
    #[cfg(unix)]
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(CLOSING / 8);
        signal_hook::low_level::exit(status.into());
    });
    process::exit(status.into())
}

/// A worker that nobody stopped and nobody replaces fails, so that it is started again.
pub(crate) fn status(life: &Life) -> u8 {
    u8::from(life.boot_error.is_some() || !(life.stop.is_some() || life.relieved))
}
