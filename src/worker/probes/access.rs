//! Who may read `/status`, `/stacks` and `/notes`.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{ConnectInfo, Request};
use http::{HeaderValue, Uri, header, uri::Authority};

use crate::config::Settings;

/// Marks a request on a Unix socket of the probes' own, whose peer is on this machine.
#[derive(Clone, Copy)]
pub(super) struct Local;

#[derive(Debug)]
pub(super) struct Access {
    public: bool,
    /// Without ports.
    hosts: Vec<String>,
}

impl Access {
    pub(super) fn new(settings: &Settings) -> Self {
        let own = settings.health_listen.iter().filter_map(|address| address.parse::<Authority>().ok());
        let hosts = settings.status_hosts.iter().cloned().chain(own.map(|own| own.host().to_owned()));
        Self { public: settings.status_public, hosts: hosts.collect() }
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), &'static str> {
        if !self.public && !is_local(request) {
            return Err("this page is for loopback peers, unless status_public is on\n");
        }
        // Any site can point its name at this machine, and a browser then lets that site's scripts read the
        // answer. A CORS layer of the application's would let them do so under our own name.
        let all = |name| request.headers().get_all(name).into_iter().map(HeaderValue::as_bytes);
        let is_ours = |authority: Option<&Authority>| authority.is_some_and(|it| self.is_ours(it.host()));
        let allowed = request.uri().host().is_none_or(|host| self.is_ours(host))
            && all(header::HOST)
                .all(|host| host.is_empty() || is_ours(Authority::try_from(host).ok().as_ref()))
            && all(header::ORIGIN).all(|origin| {
                Uri::try_from(origin).is_ok_and(|uri| uri.scheme().is_some() && is_ours(uri.authority()))
            });
        if allowed {
            Ok(())
        } else {
            Err("this page is not served under that host name or origin, unless status_hosts names it\n")
        }
    }

    /// Nobody outside can register an address, a name without a dot, or one under `localhost`.
    fn is_ours(&self, host: &str) -> bool {
        let name = host.trim_end_matches('.').to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || !host.contains('.')
            || name.rsplit('.').next() == Some("localhost")
            || self
                .hosts
                .iter()
                .any(|ours| ours == "*" || ours.trim_end_matches('.').eq_ignore_ascii_case(&name))
    }
}

/// A proxy on this machine makes every client look local, and says so in a header.
fn is_local(request: &Request) -> bool {
    let forwarded = ["forwarded", "x-forwarded-for", "x-real-ip", "via"]
        .iter()
        .any(|name| request.headers().contains_key(*name));
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let loopback = peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback());
    !forwarded && (loopback || request.extensions().get::<Local>().is_some())
}
