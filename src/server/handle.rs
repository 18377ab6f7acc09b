use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use tokio::sync::watch;

use super::listeners::HEALTH;
use crate::{
    Error, Settings, Worker,
    config::Control,
    util::{
        socket::{Bound, Listeners},
        sync::Mutex,
    },
};

/// Stops a [`Server`](super::Server), changes its settings or tells where it listens, from any thread of
/// any of its processes.
///
/// No call waits for anything.
#[derive(Clone, Debug, Default)]
pub struct Handle(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    /// This process's worker, once it has one.
    worker: Mutex<Option<Worker>>,
    /// What has been asked for until then, and in the supervisor.
    control: watch::Sender<Control>,
    addresses: Mutex<Addresses>,
}

#[derive(Debug, Default)]
struct Addresses {
    main: Option<SocketAddr>,
    named: BTreeMap<String, SocketAddr>,
}

impl Handle {
    /// Stops the whole server as TERM would.
    pub fn stop(&self) {
        match &*self.0.worker.lock() {
            Some(worker) => worker.stop_server(),
            None => self.0.control.send_modify(|control| control.stop = true),
        }
    }

    /// See [`Worker::set`].
    ///
    /// # Errors
    /// If the value cannot be read, or the setting cannot change while running.
    pub fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        if let Some(worker) = &*self.0.worker.lock() {
            return worker.set(name, value);
        }
        Settings::new().change(name, value)?;
        self.0.control.send_modify(|control| {
            control.settings.insert(name.to_owned(), value.to_owned());
        });
        Ok(())
    }

    /// Where the server listens, with the port that the kernel chose for port 0. It is known before the
    /// boot closure runs. `None` until then, and for a Unix socket.
    #[must_use]
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.addresses.lock().main
    }

    /// The same for a listener of [`also_listen`](super::Server::also_listen), or for `"health"` in the
    /// process that serves `health_listen`.
    #[must_use]
    pub fn local_addr_of(&self, name: &str) -> Option<SocketAddr> {
        self.0.addresses.lock().named.get(name).copied()
    }

    pub(super) fn set_addresses(&self, listeners: &Listeners, probes: Option<&Bound>) {
        let named = listeners.named.iter().map(|(name, bound)| (name.as_str(), bound));
        let all = named.chain(probes.map(|probes| (HEALTH, probes)));
        let named = all.filter_map(|(name, bound)| Some((name.to_owned(), bound.tcp_address()?))).collect();
        *self.0.addresses.lock() = Addresses { main: listeners.main.tcp_address(), named };
    }

    pub(super) fn attach(&self, worker: &Worker) {
        *self.0.worker.lock() = Some(worker.clone());
        // A supervisor has what was asked for before `run` too, and that may have been changed since.
        if !worker.group().is_supervised() {
            let control = self.0.control.borrow().clone();
            for (name, value) in &control.settings {
                let _ = worker.set(name, value);
            }
            if control.stop {
                worker.stop_server();
            }
        }
    }

    #[cfg(feature = "supervisor")]
    pub(super) fn control(&self) -> watch::Sender<Control> {
        self.0.control.clone()
    }
}
