//! HUP, and what systemd hears of it.
//!
//! `Type=notify-reload` has no message for a reload that has failed, and a unit that has sent `RELOADING=1`
//! stays in that state until `READY=1`, which counts as success. So both are sent at the end, and a reload
//! that fails runs into systemd's timeout, which fails `systemctl reload` and leaves the unit running.

use std::time::{Duration, Instant};

use super::Cluster;
use crate::{
    supervisor::policy::Event,
    util::{
        log,
        systemd::{self, NotifyState},
    },
};

/// Beyond `boot_timeout`, so that the supervisor finds a slow boot before systemd does.
const MARGIN: Duration = Duration::from_secs(10);

impl Cluster {
    pub(super) fn begin_reload(&mut self) {
        let path = self.install.path().display();
        let program = match self.install.open() {
            Ok(program) => program,
            Err(error) => {
                return self.fail_reload(format!("cannot open {path}, so nothing is replaced: {error}"));
            }
        };
        let is_unchanged = self.programs.values().all(|known| known.is_same_file(&program));
        let remark = if is_unchanged { ", which is the program that runs already" } else { "" };
        log::info(format!("reloading from {path}{remark}"));

        self.reloads += 1;
        self.programs.insert(self.reloads, program);
        self.is_reloading = true;
        self.policy.on(Event::Reload(self.reloads), Instant::now());
    }

    pub(super) fn fail_reload(&mut self, why: String) {
        self.is_reloading = false;
        systemd::notify(&[NotifyState::Status(&format!("reload failed: {}", why.escape_debug()))]);
        log::error(why);
    }

    /// To be called when a worker has booted.
    pub(super) fn advance_reload(&mut self) {
        if !self.is_reloading || self.ending.is_some() {
            return;
        }
        if !self.policy.serves_only(self.reloads) {
            let next_boot = self.settings.boot_timeout.unwrap_or_default() + MARGIN;
            let micros = u32::try_from(next_boot.as_micros()).unwrap_or(u32::MAX);
            return systemd::notify(&[NotifyState::ExtendTimeoutUsec(micros)]);
        }
        self.is_reloading = false;
        log::info("every worker has been reloaded".to_owned());
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            systemd::notify(&[NotifyState::Reloading, now]);
        }
        systemd::notify(&[NotifyState::Ready, NotifyState::Status("")]);
    }
}
