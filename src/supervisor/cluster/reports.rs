//! What the workers report, and what the supervisor passes on to them and to its probes.

use std::time::{Duration, Instant};

use super::Cluster;
use crate::{
    request::group::RECENT_NOTES,
    supervisor::{
        policy::{Event, Id},
        protocol::{self, Report},
    },
    util::{
        log,
        systemd::{self, NotifyState},
    },
    worker::probes::{
        Page, Source,
        status::{self, NoteStatus, Status, WorkerStatus},
    },
};

/// Readiness holds this long with no worker serving; the kernel keeps the connections meanwhile.
const VACANCY: Duration = Duration::from_secs(5);

impl Cluster {
    pub(in crate::supervisor) fn remember(&mut self, notes: impl Iterator<Item = NoteStatus>) {
        self.notes.extend(notes);
        self.notes.drain(..self.notes.len().saturating_sub(RECENT_NOTES));
    }

    pub(in crate::supervisor) fn on_report(&mut self, id: Id, report: Option<Box<Report>>) {
        let (Some(child), now) = (self.children.get_mut(&id), Instant::now()) else { return };
        let Some(mut report) = report else { return child.silent = true };
        let (changes, notes) = (std::mem::take(&mut report.changes), std::mem::take(&mut report.notes));
        self.status.history.lock().merge(std::mem::take(&mut report.history));
        if let Some(stacks) = report.stacks.take() {
            self.status
                .latest
                .send_modify(|latest| drop(latest.stacks.insert(child.id(), (now, stacks.into()))));
        }
        let before = std::mem::replace(&mut child.report, *report);
        let report = &child.report;

        let has_just_booted = report.booted && !before.booted;
        if has_just_booted {
            log::info(format!("{} is ready", child.name()));
        }
        let events = [
            report.booted.then_some(Event::Ready(id)),
            (report.beats != before.beats).then_some(Event::Heard(id)),
            report.reason.as_deref().map(|reason| Event::Retiring(id, protocol::reason(reason))),
            report.urgent.then_some(Event::Urgent(id)),
            report.draining.then_some(Event::Draining(id)),
        ];
        for event in events.into_iter().flatten() {
            self.policy.on(event, now);
        }
        if let Some(flush_by) = self
            .ending
            .as_mut()
            .and_then(|it| it.flush_by.as_mut())
            .filter(|_| report.flushing && !before.flushing)
        {
            *flush_by = now + self.settings.flush_timeout;
        }
        if report.status_wanted != before.status_wanted {
            let (source, directives, wanted) =
                (self.status.clone(), child.directives.clone(), report.status_wanted);
            tokio::spawn(async move {
                let status = source.status().await;
                directives.send_modify(|directives| directives.status = (wanted, status));
            });
        }
        for page in
            Page::ALL.into_iter().filter(|page| report.pages_wanted.iter().any(|it| it == page.name()))
        {
            let (source, pages) = (self.status.clone(), child.pages.clone());
            tokio::spawn(async move { pages.try_send((page.name().to_owned(), page.json(&source).await)) });
        }
        if report.wants_stop || !changes.is_empty() {
            self.control.send_modify(|control| {
                control.stop |= report.wants_stop;
                control.settings.extend(changes);
            });
        }
        self.remember(notes.into_iter());
        if has_just_booted {
            self.failed_boots = None;
            self.advance_reload();
        }
    }

    /// Brings the workers' directives and the probes up to date.
    pub(super) fn publish(&mut self) {
        let (control, polls) = (self.control.borrow().clone(), *self.status.polls.borrow());
        for child in self.children.values() {
            child.directives.send_if_modified(|directives| {
                let stale = directives.settings != control.settings
                    || directives.poll != polls.figures
                    || directives.stacks_poll != polls.stacks;
                if stale {
                    directives.settings.clone_from(&control.settings);
                    directives.poll = polls.figures;
                    directives.stacks_poll = polls.stacks;
                }
                stale
            });
        }
        let serving = || {
            self.children
                .iter()
                .filter(|(id, _)| self.policy.is_serving(**id))
                .map(|(_, child)| &child.report)
        };
        if serving().next().is_some()
            && self.served.replace((Instant::now(), serving().any(|report| !report.unready))).is_none()
        {
            systemd::notify(&[NotifyState::Ready]);
        }
        let workers = self.children.values().map(|child| WorkerStatus {
            index: child.index,
            pid: child.id(),
            phase: Some(child.report.phase.clone())
                .filter(|phase| !phase.is_empty())
                .unwrap_or_else(|| "booting".to_owned()),
            age_seconds: status::seconds(child.born.elapsed()),
            in_flight: child.report.in_flight,
            timeouts: child.report.timeouts,
        });
        let ready =
            self.ending.is_none() && self.served.is_some_and(|(at, ready)| ready && at.elapsed() < VACANCY);
        let answered =
            self.children.values().filter(|child| child.report.booted).map(|child| child.report.poll).min();
        let (failed_boots, boot_error) = self.failed_boots.clone().unzip();
        let status = Status {
            ready,
            workers: workers.collect(),
            failed_boots: failed_boots.unwrap_or(0),
            boot_error,
            notes: self.notes.iter().cloned().collect(),
        };
        self.status.latest.send_modify(|latest| {
            latest.status = status;
            latest.answered = answered.unwrap_or(polls.figures);
        });
    }
}
