//! What hyper calls for each of a connection's requests.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    sync::{Arc, LazyLock},
};

use axum::{Router, body::Body, extract::ConnectInfo};
use http::{Extensions, Request, Response};
use hyper::body::{Body as _, Incoming};
use tower_service::Service;

use crate::server::http::{
    conn_state::ConnState,
    exchange::{Exchange, upload::Upload},
    response::{Responding, Sending},
    routes::{ConnectionRoutes, Dispatch, Routes},
};

/// Empty, with room for ours and axum's. A clone keeps that room, which saves each request from growing its map.
static ROOMY: LazyLock<Extensions> = LazyLock::new(|| {
    let mut extensions = Extensions::new();
    let _ = (
        extensions.insert(0_u8),
        extensions.insert(0_u16),
        extensions.insert(0_u32),
        extensions.insert(0_u64),
    );
    extensions.clear();
    extensions
});

pub(super) struct Requests {
    /// A clone of the router for each connection, because calling it takes `&mut`.
    router: RefCell<Router>,
    routes: ConnectionRoutes,
    conn: Arc<ConnState>,
    has_served: Cell<bool>,
    #[cfg(feature = "grpc")]
    local_address: std::cell::OnceCell<Option<std::net::SocketAddr>>,
}

impl Requests {
    pub(super) fn new(router: Router, routes: Arc<Routes>, conn: Arc<ConnState>) -> Self {
        Self {
            router: RefCell::new(router),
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
    fn add_tonic_addresses(&self, request: &mut Request<Incoming>, remote_addr: std::net::SocketAddr) {
        use crate::request::reply::Protocol;

        if request.method() == http::Method::POST && Protocol::of_headers(request.headers()) != Protocol::Http
        {
            let ask = || rustix::net::getsockname(self.conn.socket().fd()?).ok()?.try_into().ok();
            let (local_addr, remote_addr) = (*self.local_address.get_or_init(ask), Some(remote_addr));
            request
                .extensions_mut()
                .insert(tonic::transport::server::TcpConnectInfo { local_addr, remote_addr });
        }
    }
}

impl hyper::service::Service<Request<Incoming>> for Requests {
    type Response = Response<Sending>;
    type Error = Infallible;
    type Future = Responding;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> Responding {
        let open = Exchange::begin(&self.conn, &request);
        self.has_served.set(true);
        if request.extensions().is_empty() {
            *request.extensions_mut() = ROOMY.clone();
        }
        if let Some(address) = self.conn.peer().address {
            request.extensions_mut().insert(ConnectInfo(address));
            #[cfg(feature = "grpc")]
            self.add_tonic_addresses(&mut request, address);
        }
        let responder = Arc::<Exchange>::clone(&open);
        request.extensions_mut().insert(Dispatch { routes: self.routes.clone(), responder });
        // An empty body needs no box, and on HTTP/2 no lock that the connection shares.
        let request = request.map(|body| {
            if body.is_end_stream() { Body::empty() } else { Body::new(Upload::new(&open, body)) }
        });
        Responding::new(self.router.borrow_mut().call(request), open)
    }
}
