//! A connection's task.

mod protocol;
pub(super) mod relay;
mod requests;
mod waiting;

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    os::fd::AsFd,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::unconstrained,
};

use self::{protocol::Http, requests::Requests, waiting::Connections};
use super::{
    closing::{Decision, Drain, Limits},
    conn_state::{ConnState, Connection, linger},
    routes::Routes,
    task,
};
use crate::{
    lifecycle::phase::Phase,
    request::{group::RequestGroup, sink::Peer},
    util::{
        clock,
        clock::NEVER,
        socket::{Listener, Stream},
    },
};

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
            let (wrap, conn) = (wrap.clone(), connection.state().clone());
            Box::pin(async move {
                let wrapped = drive(&conn, shared.limits, pin!(wrap(connection)), |_| {}).await;
                if let Some(Ok(io)) = wrapped {
                    serve(shared, conn, io).await;
                }
            })
        }))
    }
}

/// What all of a worker's connections use.
pub(super) struct Shared {
    group: Arc<RequestGroup>,
    routes: Arc<Routes>,
    wrap: Option<Wrap>,
    limits: Limits,
    connections: Arc<Connections>,
}

impl Shared {
    pub(super) fn new(group: Arc<RequestGroup>, routes: Routes, wrap: Option<Wrap>) -> Self {
        let limits = Limits {
            header: clock::limit(group.settings().header_timeout),
            idle: clock::limit(group.settings().idle_timeout),
        };
        linger::start();
        let connections = Connections::new(&group, wrap.is_some(), routes.layer().fixed_response());
        Self { group, routes: Arc::new(routes), wrap, limits, connections }
    }

    /// While the result is held, a drain that is cut also answers the requests in the backlog of `listener`.
    pub(super) fn answer_backlog_of(&self, listener: &Listener) -> impl Sized + use<> {
        self.connections.add_listener(match listener {
            Listener::Tcp(listener) => listener.as_fd(),
            Listener::Unix(listener) => listener.as_fd(),
        })
    }
}

pub(super) fn start(shared: &Arc<Shared>, stream: Box<dyn Stream>, address: Option<SocketAddr>) {
    let connection = ConnState::open(
        &shared.group,
        stream,
        Peer { address, secure: shared.wrap.is_some(), ..Peer::default() },
    );
    shared.connections.add(connection.state());
    match &shared.wrap {
        Some(wrap) => task::spawn(wrap.0(shared.clone(), connection)),
        None => task::spawn(serve(shared.clone(), connection.state().clone(), connection)),
    };
}

async fn serve(
    shared: Arc<Shared>,
    conn: Arc<ConnState>,
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    {
        let requests = Requests::new(shared.routes.clone(), conn.clone());
        drive(&conn, shared.limits, pin!(Http::new(io, requests)), Http::shut_down).await;
    }
    conn.leave_http();
}

/// Polls `work` until it ends, or the connection is to be closed. `shut_down` says that no more requests are taken.
async fn drive<F: Future>(
    conn: &Arc<ConnState>,
    limits: Limits,
    mut work: Pin<&mut F>,
    shut_down: fn(Pin<&mut F>),
) -> Option<F::Output> {
    let mut timer = pin!(tokio::time::sleep(Duration::from_secs(3600)));
    // Unconstrained: a poll that tokio's budget turned away would not be repeated, and leave no waker.
    let lifecycle = conn.group().lifecycle();
    let mut draining = pin!(unconstrained(lifecycle.reached(Phase::Draining)));
    let mut exiting = pin!(lifecycle.reached(Phase::Exiting));
    let (mut drain, mut shutting_down, mut relay) = (None, false, None);
    poll_fn(|cx| {
        let first = relay.is_none();
        let relay = relay.get_or_insert_with(|| {
            conn.set_task(cx.waker());
            relay::waker(cx.waker())
        });
        let mut relayed = Context::from_waker(if conn.runs_handlers() { cx.waker() } else { relay });
        if let Poll::Ready(output) = work.as_mut().poll(&mut relayed) {
            return Poll::Ready(Some(output));
        }
        conn.note_bytes_read();
        // A task's waker never changes, so the rest is polled only when it has something to say.
        let tick = timer.is_elapsed();
        if !(first || tick || conn.is_closing()) {
            return Poll::Pending;
        }
        let now = clock::now();
        if drain.is_none() && draining.as_mut().poll(cx).is_ready() {
            let left = lifecycle.state().notice_left();
            drain = Some(Drain { since: now, notice_until: now + clock::nanos(left) });
        }
        if drain.is_some() && exiting.as_mut().poll(cx).is_ready() {
            conn.set_closed_by_drain();
            return Poll::Ready(None);
        }
        let decision = conn.decide(now, tick, limits, drain);
        if decision == Decision::Close {
            // No response is left for a lingering close to save.
            conn.set_uploading(false);
        }
        if !matches!(decision, Decision::Serve(_)) && !std::mem::replace(&mut shutting_down, true) {
            shut_down(work.as_mut());
            if let Poll::Ready(output) = work.as_mut().poll(&mut relayed) {
                return Poll::Ready(Some(output));
            }
            // That poll may have read a request, so decide again.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let (Decision::Serve(again) | Decision::Shutdown(again)) = decision else {
            if drain.is_some() {
                conn.set_closed_by_drain();
            }
            return Poll::Ready(None);
        };
        let wait = Duration::from_nanos(if again == NEVER { 3600 * clock::SECOND } else { again - now });
        timer.as_mut().reset(tokio::time::Instant::now() + wait);
        if pin!(unconstrained(timer.as_mut())).poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}
