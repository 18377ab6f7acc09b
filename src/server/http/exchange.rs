//! One request and its response on a connection, and the watchdog's way to answer it.

pub(super) mod upload;

use std::{
    ops::Deref,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    task::Waker,
};

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use hyper::body::{Body as _, Incoming};

use super::{
    closing::{Limits, Output, Subscription},
    conn_state::ConnState,
    response::render,
};
use crate::{
    request::{Responder, sink::Peer},
    util::{
        clock::{self, NEVER, Nanos},
        sync::{Mutex, SpinLock},
    },
};

pub(super) struct Exchange {
    conn: Arc<ConnState>,
    version: Version,
    is_head: bool,
    is_connect: bool,
    /// How many [`OpenExchange`]s there are: one for the response, and one for each of its unsent chunks.
    guards: AtomicUsize,
    /// Set while the handler runs, before its response is handed over.
    subscription: SpinLock<Subscription>,
    answer: Mutex<Answer>,
    stream: SpinLock<Option<StreamFuture>>,
    upload: Mutex<Option<Incoming>>,
    // Relaxed: these three guard no other memory, and a stale value is put right at the next look.
    /// Its detached handler has been polled, so it is in the table of requests.
    started: AtomicBool,
    /// hyper has dropped its HTTP/2 body, so each guard that is left is a chunk's.
    body_dropped: AtomicBool,
    /// Since when its chunks have been seen to wait for the client; [`NEVER`] if one has moved since.
    unread_since: AtomicU64,
}

/// The future by which hyper answers on an HTTP/2 stream.
pub(super) type StreamFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

enum Answer {
    Awaited(Option<Waker>),
    /// For the answering future to pick up.
    Left(Response<Body>),
    Begun,
    /// Begun on HTTP/2, and then broken off while its body blocked the task that would reset the stream.
    Broken,
    /// The exchange has ended.
    Unwanted,
}

/// The exchange counts as open on its connection while any of these exists.
pub(super) struct OpenExchange(Arc<Exchange>);

impl Exchange {
    #[inline]
    pub(super) fn begin<B>(conn: &Arc<ConnState>, request: &Request<B>) -> OpenExchange {
        let exchange = Arc::new(Self {
            conn: conn.clone(),
            version: request.version(),
            is_head: request.method() == Method::HEAD,
            is_connect: request.method() == Method::CONNECT,
            guards: AtomicUsize::new(1),
            subscription: SpinLock::default(),
            answer: Mutex::new(Answer::Awaited(None)),
            stream: SpinLock::new(None),
            upload: Mutex::new(None),
            started: AtomicBool::new(false),
            body_dropped: AtomicBool::new(false),
            unread_since: AtomicU64::new(NEVER),
        });
        conn.begin(&exchange);
        OpenExchange(exchange)
    }

    #[inline]
    pub(super) fn is_http2(&self) -> bool {
        self.version == Version::HTTP_2
    }

    /// Whether the handler runs apart from the future that answers, because the watchdog cannot write
    /// to this connection: it is HTTP/2, or wrapped.
    #[inline]
    pub(super) fn is_detached(&self) -> bool {
        self.is_http2() || self.conn.peer().secure
    }

    pub(super) fn is_open(&self) -> bool {
        self.guards.load(Ordering::Relaxed) > 0
    }

    pub(super) fn set_started(&self) {
        self.started.store(true, Ordering::Relaxed);
    }

    /// Whether it has been read, and no thread has been free to start its detached handler.
    pub(super) fn is_unstarted(&self) -> bool {
        !self.started.load(Ordering::Relaxed) && self.is_awaited()
    }

    /// The response if one has been left; otherwise `waker` is woken when one is.
    pub(super) fn left_response(&self, waker: &Waker) -> Option<Response<Body>> {
        let mut answer = self.answer.lock();
        match std::mem::replace(&mut *answer, Answer::Begun) {
            Answer::Left(response) => return Some(response),
            _ => *answer = Answer::Awaited(Some(waker.clone())),
        }
        None
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(*self.answer.lock(), Answer::Awaited(_))
    }

    /// Leaves `response` for the answering future, unless another came first. If that future is
    /// parked here it is returned, and the caller must poll it.
    pub(super) fn leave(&self, response: Response<Body>) -> Option<StreamFuture> {
        let mut answer = self.answer.lock();
        let mut waiting = None;
        if let Answer::Awaited(waker) = &mut *answer {
            waiting = waker.take();
            *answer = Answer::Left(response);
        }
        drop(answer);
        let stream = self.take_stream();
        if let Some(waker) = waiting.filter(|_| stream.is_none()) {
            waker.wake();
        }
        stream
    }

    pub(super) fn take_stream(&self) -> Option<StreamFuture> {
        self.stream.lock().take()
    }

    pub(super) fn park_stream(&self, stream: StreamFuture) {
        *self.stream.lock() = Some(stream);
    }

    /// `response` is about to be given to hyper.
    #[inline]
    pub(super) fn respond(&self, response: &mut Response<Body>) {
        *self.answer.lock() = Answer::Begun;
        let (status, subscription) = (response.status(), *self.subscription.lock());
        let tunnel = self.is_connect && status.is_success();
        if subscription != Subscription::None || tunnel {
            self.conn.change_usage(|usage| usage.response_began(subscription, tunnel));
        }
        if self.is_http2() || status == StatusCode::SWITCHING_PROTOCOLS {
            return;
        }
        if self.conn.group().lifecycle().is_draining() || status == StatusCode::REQUEST_TIMEOUT {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        if self.version == Version::HTTP_10
            && !tunnel
            && !self.is_head
            && response.body().size_hint().exact().is_none()
            && !response.headers().contains_key(header::CONTENT_LENGTH)
        {
            self.conn.reset_unless_shut_down();
        }
    }

    /// hyper has the end of the response in its buffer, or is about to.
    #[inline]
    pub(super) fn body_dropped(&self) {
        if self.is_http2() {
            self.body_dropped.store(true, Ordering::Relaxed);
        } else {
            self.conn.set_unflushed(true);
        }
    }

    #[inline]
    pub(super) fn chunk_moved(&self) {
        self.unread_since.store(NEVER, Ordering::Relaxed);
    }

    /// Whether only closing its HTTP/2 connection can end it: its body blocks, or its client has not
    /// read for `idle_timeout`.
    pub(super) fn is_stuck(&self, now: Nanos, output: Output, limits: Limits) -> bool {
        let has_chunks =
            self.guards.load(Ordering::Relaxed) > usize::from(!self.body_dropped.load(Ordering::Relaxed));
        // While the socket is what holds the chunks back, the connection is judged as a whole.
        if !has_chunks || output != Output::Unhindered {
            self.chunk_moved();
        } else if now.saturating_sub(self.unread_since.fetch_min(now, Ordering::Relaxed)) >= limits.idle {
            return true;
        }
        matches!(*self.answer.lock(), Answer::Broken)
    }

    fn end(&self) {
        // An unsent response is dropped outside the lock.
        let answer = std::mem::replace(&mut *self.answer.lock(), Answer::Unwanted);
        let begun = matches!(answer, Answer::Begun | Answer::Broken);
        let subscription = if begun { *self.subscription.lock() } else { Subscription::None };
        let draining = self.conn.group().lifecycle().is_draining();
        self.conn.count_request(|usage| usage.request_ended(subscription, draining, clock::now()));
        self.conn.wake_if_closing();
    }

    fn answer_detached(&self, mut response: Response<Bytes>) {
        if self.is_head {
            response.body_mut().clear();
        }
        let stream = self.leave(response.map(Body::from));
        self.drop_upload();
        if let Some((stream, runtime)) = stream.zip(self.conn.group().runtime()) {
            runtime.spawn(stream);
        }
    }
}

impl Responder for Exchange {
    fn peer(&self) -> &Peer {
        self.conn.peer()
    }

    fn answer(&self, response: Response<Bytes>) {
        if self.is_detached() {
            return self.answer_detached(response);
        }
        // Held throughout, so that the handler's own response cannot begin meanwhile.
        let answer = self.answer.lock();
        let mut socket = self.conn.socket();
        // Behind an earlier response that is still going out, this one has to wait for the thread.
        if matches!(*answer, Answer::Awaited(_)) && self.conn.usage().open() == 1 && !self.conn.is_unflushed()
        {
            socket.take(
                &render(&response, self.is_head),
                self.conn.is_uploading(),
                self.conn.group().lifecycle(),
            );
        }
    }

    fn found_long_poll(&self) {
        if self.is_http2() {
            self.conn.wake();
        }
    }

    fn close_if_unanswered(&self) {
        if matches!(*self.answer.lock(), Answer::Left(_)) {
            self.conn.take(&[]);
        }
    }

    fn break_off(&self) {
        if !self.is_http2() {
            return self.conn.take(&[]);
        }
        let mut answer = self.answer.lock();
        if matches!(*answer, Answer::Begun) {
            *answer = Answer::Broken;
            drop(answer);
            self.conn.found_stuck();
        }
    }

    fn is_closed_by_drain(&self) -> bool {
        self.conn.is_closed_by_drain()
    }

    fn abandon(&self) {
        // A body is polled by the connection's own task, wherever its handler was.
        let in_body = !self.is_http2() && matches!(*self.answer.lock(), Answer::Begun);
        if in_body || !self.is_detached() {
            self.conn.take(&[]);
            let _released = self.conn.socket().release();
        }
    }

    fn subscribe(&self, watching: bool) {
        let mut subscription = self.subscription.lock();
        *subscription =
            (*subscription).max(if watching { Subscription::Connection } else { Subscription::Response });
    }
}

impl Deref for OpenExchange {
    type Target = Arc<Exchange>;

    #[inline]
    fn deref(&self) -> &Arc<Exchange> {
        &self.0
    }
}

impl Clone for OpenExchange {
    #[inline]
    fn clone(&self) -> Self {
        // Relaxed here and AcqRel in `drop`, as for the count of an `Arc`.
        self.0.guards.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for OpenExchange {
    #[inline]
    fn drop(&mut self) {
        if self.0.guards.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.end();
        }
    }
}
