//! A server's sockets, and what a worker serves on each.

use std::{
    collections::BTreeMap,
    os::fd::{IntoRawFd, OwnedFd},
};

use axum::Router;

use super::{Server, http::Endpoint};
use crate::{
    App, Error, Worker,
    util::{
        log,
        socket::{Bound, Listeners},
    },
};

/// The name of `health_listen`'s socket, for systemd and for [`Handle`](super::Handle).
pub(super) const HEALTH: &str = "health";

impl Worker {
    /// Serves `app` on the listener that [`Server::also_listen`] has named, from the end of the boot
    /// closure on. The boot fails if there is no such listener, or if it is given two applications.
    pub fn serve_on(&self, name: impl Into<String>, app: impl App) {
        let name = name.into();
        match &mut *self.named_routers().lock() {
            Some(routers) => routers.push((name, app.into_router())),
            None => {
                log::error(format!("serve_on({name:?}) has no effect outside the closure of serve or run"))
            }
        }
    }
}

impl Server {
    /// Binds whatever is not the `main` listener and not among the sockets that systemd has `passed`.
    /// Returns the workers' listeners and the probes'.
    pub(super) fn bind(
        &self,
        mut main: Option<Bound>,
        passed: Vec<(String, OwnedFd)>,
    ) -> Result<(Listeners, Option<Bound>), Error> {
        if self.addresses.len() > Listeners::MOST_NAMED || self.addresses.contains_key(HEALTH) {
            let most = Listeners::MOST_NAMED;
            return Err(Error::Setup(format!("also_listen takes up to {most} names, other than {HEALTH:?}")));
        }
        if let Some(name) = self.named_wraps.keys().find(|name| !self.addresses.contains_key(*name)) {
            return Err(Error::Setup(format!(
                "wrap_connections_on({name:?}) has no also_listen of that name"
            )));
        }
        let mut named = BTreeMap::new();
        for (name, socket) in passed {
            let adopt = |socket| Bound::from_fd(socket).map_err(Error::io("use a socket from systemd"));
            let is_named = name == HEALTH || self.addresses.contains_key(&name);
            if is_named && !named.contains_key(&name) {
                named.insert(name, adopt(socket)?);
            } else if !is_named && main.is_none() {
                main = Some(adopt(socket)?);
            } else {
                // It stays open, because the application may use it.
                let number = socket.into_raw_fd();
                log::warn(format!(
                    "socket {number} from systemd ({name:?}) is not served; give it a FileDescriptorName of its \
                     own, and that name to also_listen"
                ));
            }
        }

        let main = main.map_or_else(|| Bound::to("listen", &self.settings.listen), Ok)?;
        let probes = match (named.remove(HEALTH), &self.settings.health_listen) {
            (None, Some(address)) => Some(Bound::to("health_listen", address)?),
            (passed, _) => passed,
        };
        for (name, address) in &self.addresses {
            if !named.contains_key(name) {
                named.insert(name.clone(), Bound::to(&format!("also_listen {name}"), address)?);
            }
            log::info(format!("listener {name} on {}", named[name]));
        }
        if let Some(probes) = &probes {
            log::info(format!("probes on {probes}"));
        }
        let listeners = Listeners { main, named };
        self.handle.set_addresses(&listeners, probes.as_ref());
        Ok((listeners, probes))
    }

    /// Pairs each listener with its router, on the calling runtime. The error is why the boot has failed.
    pub(super) fn endpoints(
        &self,
        worker: &Worker,
        Listeners { main, mut named }: Listeners,
        app: Router,
        named_routers: Vec<(String, Router)>,
    ) -> Result<Vec<Endpoint>, String> {
        let endpoint = |bound: Bound, app, wrap: Option<&_>| {
            let listener = bound.register().map_err(|error| error.to_string())?;
            Ok::<_, String>(Endpoint { listener, app, wrap: wrap.cloned() })
        };
        if let Some(name) = self.addresses.keys().find(|name| !named.contains_key(*name)) {
            return Err(format!(
                "the supervisor has no listener {name:?}; restart the supervisor to add one"
            ));
        }
        let mut endpoints = vec![endpoint(main, app, self.wrap.as_ref())?];
        for (name, router) in named_routers {
            if !self.addresses.contains_key(&name) {
                return Err(format!("serve_on({name:?}) has no also_listen of that name"));
            }
            let bound = named.remove(&name).ok_or_else(|| format!("serve_on({name:?}) was called twice"))?;
            endpoints.push(endpoint(bound, router, self.named_wraps.get(&name))?);
        }
        // An application may well leave a listener to its first worker.
        if worker.index() == 0 {
            for name in named.keys() {
                log::warn(format!("nothing is served on the listener {name:?}; call worker.serve_on"));
            }
        }
        Ok(endpoints)
    }
}
