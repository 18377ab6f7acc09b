//! The small server behind `health_listen`.

use std::{collections::VecDeque, time::Duration};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::task::JoinHandle;
use tower_service::Service;

use super::access::Local;
use crate::util::{log, socket::Bound};

/// Past this many connections to the probes the oldest is closed, so that clients cannot use up the
/// descriptors that a supervisor needs to start workers.
const MOST_CONNECTIONS: usize = 64;

/// Serves `routes` on the calling runtime, for ever.
pub(crate) async fn serve(probes: Option<Bound>, routes: Router) {
    let listener = match probes.map(Bound::register) {
        Some(Ok(listener)) => listener,
        Some(Err(error)) => return log::error(format!("the probes are not served: {error}")),
        None => return,
    };
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        connections.retain(|connection| !connection.is_finished());
        if connections.len() > MOST_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            // It may be one of a burst, with its request not read yet.
            tokio::task::yield_now().await;
            oldest.abort();
            let _ = oldest.await;
        }
        let (stream, peer) = listener.accept().await;
        let routes = routes.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            if let Some(peer) = peer {
                request.extensions_mut().insert(ConnectInfo(peer));
            } else {
                request.extensions_mut().insert(Local);
            }
            routes.clone().call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(10)).max_buf_size(16 << 10);
        connections.push_back(tokio::spawn(http.serve_connection(TokioIo::new(stream), service)));
    }
}
