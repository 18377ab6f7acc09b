//! What hyper calls for each of a connection's requests.

use std::{cell::Cell, convert::Infallible, sync::Arc};

use axum::body::Body;
use http::{Request, Response};
use hyper::body::{Body as _, Incoming};

use crate::server::http::{
    conn_state::ConnState,
    exchange::{Exchange, upload::Upload},
    response::{Responding, Sending},
    routes::{ConnectionRoutes, Routes},
};

pub(super) struct Requests {
    routes: ConnectionRoutes,
    conn: Arc<ConnState>,
    has_served: Cell<bool>,
    #[cfg(feature = "grpc")]
    local_address: std::cell::OnceCell<Option<std::net::SocketAddr>>,
}

impl Requests {
    pub(super) fn new(routes: Arc<Routes>, conn: Arc<ConnState>) -> Self {
        Self {
            routes: Arc::new(routes),
            conn,
            has_served: Cell::new(false),
            #[cfg(feature = "grpc")]
            local_address: std::cell::OnceCell::new(),
        }
    }

    pub(super) fn has_served(&self) -> bool {
        self.has_served.get()
    }

    /// Where tonic's `Request::remote_addr` and `local_addr` look.
    #[cfg(feature = "grpc")]
    fn with_tonic_addresses(&self, mut request: Request<Incoming>) -> Request<Incoming> {
        use crate::request::reply::Protocol;

        let remote_addr = self.conn.peer().address;
        if request.method() == http::Method::POST
            && remote_addr.is_some()
            && Protocol::of_headers(request.headers()) != Protocol::Http
        {
            let ask = || rustix::net::getsockname(self.conn.socket().fd()?).ok()?.try_into().ok();
            let local_addr = *self.local_address.get_or_init(ask);
            request
                .extensions_mut()
                .insert(tonic::transport::server::TcpConnectInfo { local_addr, remote_addr });
        }
        request
    }
}

impl hyper::service::Service<Request<Incoming>> for Requests {
    type Response = Response<Sending>;
    type Error = Infallible;
    type Future = Responding;

    #[inline]
    fn call(&self, request: Request<Incoming>) -> Responding {
        let open = Exchange::begin(&self.conn, &request);
        self.has_served.set(true);
        #[cfg(feature = "grpc")]
        let request = self.with_tonic_addresses(request);
        // An empty body needs no box, and on HTTP/2 no lock that the connection shares.
        let request = request.map(|body| {
            if body.is_end_stream() { Body::empty() } else { Body::new(Upload::new(&open, body)) }
        });
        Responding::new(request, self.routes.clone(), open)
    }
}
