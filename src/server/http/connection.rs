//! A connection's task.

use std::{
    cell::RefCell,
    convert::Infallible,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use axum::{Router, body::Body, extract::ConnectInfo};
use http::{Extensions, Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper_util::{rt::TokioIo, server::conn::auto};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::unconstrained,
};
use tower_service::Service;

use super::{
    closing::{Decision, Drain, Limits},
    conn_state::{ConnState, Connection},
    detached::Streams,
    exchange::Exchange,
    response::{Responding, Sending},
    routes::{Handler, Lease, Routes},
};
use crate::{
    lifecycle::phase::Phase,
    request::{RequestHandle, group::RequestGroup, sink::Peer},
    util::{clock, clock::NEVER, socket::Stream},
};

/// The largest request head. A larger one is answered 431.
const LARGEST_HEAD: usize = 64 << 10;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The application's step between accepting a connection and serving it.
#[derive(Clone)]
pub(crate) struct Wrap(Arc<dyn Fn(Arc<Shared>, Connection) -> Task + Send + Sync>);

impl Wrap {
    pub(crate) fn new<F, S>(wrap: impl Fn(Connection) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let wrap = Arc::new(wrap);
        Self(Arc::new(move |shared, connection| {
            let (wrap, line) = (wrap.clone(), connection.0.clone());
            Box::pin(async move {
                let wrapped = drive(&line, shared.limits, pin!(wrap(connection)), |_| {}).await;
                if let Some(Ok(io)) = wrapped {
                    serve(shared, line, io).await;
                }
            })
        }))
    }
}

/// What all of a worker's connections use.
pub(super) struct Shared {
    worker: Arc<RequestGroup>,
    router: Router,
    routes: Arc<Routes>,
    wrap: Option<Wrap>,
    http: auto::Builder<Streams>,
    limits: Limits,
}

impl Shared {
    pub(super) fn new(worker: Arc<RequestGroup>, router: Router, routes: Routes, wrap: Option<Wrap>) -> Self {
        let mut http = auto::Builder::new(Streams);
        // hyper's own header timeout sets a timer for each request, and also closes idle connections.
        http.http1().header_read_timeout(None).max_buf_size(LARGEST_HEAD);
        http.http2().enable_connect_protocol().max_header_list_size(LARGEST_HEAD as u32);
        let limits = Limits {
            header: clock::limit(worker.settings().header_timeout),
            idle: clock::limit(worker.settings().idle_timeout),
        };
        Self { worker, router, routes: Arc::new(routes), wrap, http, limits }
    }
}

pub(super) fn start(shared: &Arc<Shared>, stream: Box<dyn Stream>, address: Option<SocketAddr>) {
    let connection = ConnState::open(
        &shared.worker,
        stream,
        Peer { address, secure: shared.wrap.is_some(), ..Peer::default() },
    );
    match &shared.wrap {
        Some(wrap) => tokio::spawn(wrap.0(shared.clone(), connection)),
        None => tokio::spawn(serve(shared.clone(), connection.0.clone(), connection)),
    };
}

async fn serve(
    shared: Arc<Shared>,
    line: Arc<ConnState>,
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let requests = Requests {
        router: RefCell::new(shared.router.clone()),
        routes: Arc::new(shared.routes.clone()),
        line: line.clone(),
        extensions: extensions(line.peer.address),
    };
    {
        let http = pin!(shared.http.serve_connection_with_upgrades(TokioIo::new(io), requests));
        drive(&line, shared.limits, http, |http| http.graceful_shutdown()).await;
    }
    line.leave_http();
}

/// Polls `work` until it ends, or the connection is to be closed. `wind` says that no more requests are taken.
async fn drive<F: Future>(
    line: &Arc<ConnState>,
    limits: Limits,
    mut work: Pin<&mut F>,
    wind: fn(Pin<&mut F>),
) -> Option<F::Output> {
    let mut timer = pin!(tokio::time::sleep(Duration::from_secs(3600)));
    // Unconstrained: a poll that tokio's budget turned away would not be repeated, and leave no waker.
    let mut draining = pin!(unconstrained(line.worker.lifecycle().reached(Phase::Draining)));
    let mut exiting = pin!(line.worker.lifecycle().reached(Phase::Exiting));
    let (mut drain, mut wound, mut relay) = (None, false, None);
    poll_fn(|cx| {
        let first = relay.is_none();
        let relay = relay.get_or_insert_with(|| {
            line.task.get_or_init(|| cx.waker().clone());
            Waker::from(Arc::new(Relay(cx.waker().clone())))
        });
        let direct = line.runs_handlers.load(Ordering::Relaxed);
        let mut relayed = Context::from_waker(if direct { cx.waker() } else { relay });
        if let Poll::Ready(output) = work.as_mut().poll(&mut relayed) {
            return Poll::Ready(Some(output));
        }
        line.note_heard();
        // A task's waker never changes, so the rest is polled only when it has something to say.
        if !(first || timer.is_elapsed() || line.worker.lifecycle().is_draining()) {
            return Poll::Pending;
        }
        let now = clock::now();
        if drain.is_none() && draining.as_mut().poll(cx).is_ready() {
            let left = line.worker.lifecycle().state().notice_left();
            drain = Some(Drain { since: now, notice_until: now + clock::nanos(left) });
        }
        if drain.is_some() && exiting.as_mut().poll(cx).is_ready() {
            return Poll::Ready(None);
        }
        let decision = line.usage.lock().decide(now, line.is_unflushed(), limits, drain);
        if !matches!(decision, Decision::Serve(_)) && !std::mem::replace(&mut wound, true) {
            wind(work.as_mut());
            if let Poll::Ready(output) = work.as_mut().poll(&mut relayed) {
                return Poll::Ready(Some(output));
            }
            // That poll may have read a request, so decide again.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let (Decision::Serve(again) | Decision::Wind(again)) = decision else { return Poll::Ready(None) };
        let wait = Duration::from_nanos(if again == NEVER { 3600 * clock::SECOND } else { again - now });
        timer.as_mut().reset(tokio::time::Instant::now() + wait);
        if pin!(unconstrained(timer.as_mut())).poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

/// Wakes a connection's task so that a handler in another task, which then blocks, cannot take it along.
struct Relay(Waker);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake_by_ref();
        // tokio keeps the task that was woken last where no other thread can take it (tokio#4941).
        // An empty one pushes ours out of there.
        if RequestHandle::current().is_some() {
            drop(tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(async {})));
        }
    }
}

struct Requests {
    /// A clone of the router for each connection, because calling it takes `&mut`.
    router: RefCell<Router>,
    routes: Lease,
    line: Arc<ConnState>,
    extensions: Extensions,
}

/// What each request of a connection starts with, in a map that has room for what axum adds.
fn extensions(peer: Option<SocketAddr>) -> Extensions {
    #[derive(Clone)]
    struct Room<const N: u8>;

    let mut extensions = Extensions::new();
    if let Some(address) = peer {
        extensions.insert(ConnectInfo(address));
        // A map has no other way to reserve, and growing it would cost each request more than the insert.
        let _ = (extensions.insert(Room::<0>), extensions.insert(Room::<1>), extensions.insert(Room::<2>));
        let _ =
            (extensions.remove::<Room<0>>(), extensions.remove::<Room<1>>(), extensions.remove::<Room<2>>());
    }
    extensions
}

/// hyper's limit for HTTP/1 lets through what arrives in the same read as the limit is passed.
fn is_too_large(request: &Request<Incoming>) -> bool {
    let fields = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
    fields.sum::<usize>() + request.uri().path_and_query().map_or(0, |it| it.as_str().len()) > LARGEST_HEAD
}

impl hyper::service::Service<Request<Incoming>> for Requests {
    type Response = Response<Sending>;
    type Error = Infallible;
    type Future = Responding;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> Responding {
        let token = Exchange::begin(&self.line, &request);
        self.line.runs_handlers.store(!token.0.is_apart(), Ordering::Relaxed);
        if !token.0.http2 && is_too_large(&request) {
            return Responding::refusal(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, token);
        }
        // The usual request has none of its own, and then this is a move.
        request.extensions_mut().extend(self.extensions.clone());
        // An empty body needs no box, and on HTTP/2 no lock that the connection shares.
        let has_body = !request.body().is_end_stream();
        let request = request.map(|body| if has_body { Body::new(body) } else { Body::empty() });
        let route = self.router.borrow_mut().call(request);
        Responding::new(Handler { route, start: Some((self.routes.clone(), token.0.clone())) }, token)
    }
}
