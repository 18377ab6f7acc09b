//! One request and its response on a connection, and the watchdog's way to answer it.

use std::{
    fmt::Write,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::Waker,
    time::SystemTime,
};

use axum::body::Body;
use bytes::Bytes;
use http::{Method, Request, Response, Version, header};

use super::conn_state::ConnState;
use crate::{
    request::{Responder, sink::Peer},
    util::{
        clock,
        clock::NEVER,
        sync::{Mutex, SpinLock},
    },
};

pub(super) struct Exchange {
    pub(super) conn: Arc<ConnState>,
    pub(super) http2: bool,
    is_http10: bool,
    is_head: bool,
    is_connect: bool,
    tokens: AtomicUsize,
    // Relaxed: both are set while the handler runs, before its response is handed over.
    subscribed: AtomicBool,
    watching: AtomicBool,
    answer: Mutex<Answer>,
    stream: SpinLock<Option<StreamFuture>>,
}

/// The future by which hyper answers on an HTTP/2 stream.
pub(super) type StreamFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

enum Answer {
    Awaited(Option<Waker>),
    /// For the answering future to pick up.
    Left(Response<Body>),
    Begun,
    /// Begun, and then broken off while its body blocked.
    Broken,
    /// The client left first.
    Unwanted,
}

/// The exchange counts as open on its connection while any of these exists.
pub(super) struct OpenExchange(pub(super) Arc<Exchange>);

impl Exchange {
    pub(super) fn begin<B>(conn: &Arc<ConnState>, request: &Request<B>) -> OpenExchange {
        let http2 = request.version() == Version::HTTP_2;
        let mut usage = conn.usage.lock();
        (usage.http2, usage.head_since, usage.listened) = (http2, NEVER, false);
        usage.open += 1;
        conn.bytes_read.store(false, Ordering::Relaxed);
        OpenExchange(Arc::new(Self {
            conn: conn.clone(),
            http2,
            is_http10: request.version() == Version::HTTP_10,
            is_head: request.method() == Method::HEAD,
            is_connect: request.method() == Method::CONNECT,
            tokens: AtomicUsize::new(1),
            subscribed: AtomicBool::new(false),
            watching: AtomicBool::new(false),
            answer: Mutex::new(Answer::Awaited(None)),
            stream: SpinLock::new(None),
        }))
    }

    /// Whether the handler runs apart from the future that answers, because the watchdog cannot write
    /// to this connection: it is HTTP/2, or wrapped.
    pub(super) fn is_detached(&self) -> bool {
        self.http2 || self.conn.peer.secure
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
    /// resting here it is returned, and the caller must poll it.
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

    /// A response is about to be given to hyper.
    pub(super) fn respond(&self, status: http::StatusCode) {
        *self.answer.lock() = Answer::Begun;
        let (subscribed, tunnel) =
            (self.subscribed.load(Ordering::Relaxed), self.is_connect && status.is_success());
        if subscribed || tunnel {
            let mut usage = self.conn.usage.lock();
            usage.listening += usize::from(subscribed);
            usage.watchers += usize::from(self.watching.load(Ordering::Relaxed));
            usage.listened |= subscribed;
            usage.tunnels |= tunnel;
            drop(usage);
            self.tell_closing_connection();
        }
    }

    fn end(&self) {
        // An unsent response is dropped outside the lock.
        let answer = std::mem::replace(&mut *self.answer.lock(), Answer::Unwanted);
        let begun = matches!(answer, Answer::Begun | Answer::Broken);
        let mut usage = self.conn.usage.lock();
        usage.open -= 1;
        usage.broken -= usize::from(matches!(answer, Answer::Broken));
        self.conn.bytes_read.store(false, Ordering::Relaxed);
        usage.quiet_since = clock::now();
        if begun && self.subscribed.load(Ordering::Relaxed) {
            usage.listening -= 1;
            usage.watchers -= usize::from(
                self.watching.load(Ordering::Relaxed) && !self.conn.group.lifecycle().is_draining(),
            );
        }
        drop(usage);
        self.tell_closing_connection();
    }

    fn tell_closing_connection(&self) {
        let closing =
            self.conn.group.lifecycle().is_draining() || self.conn.has_broken.load(Ordering::Relaxed);
        if let Some(task) = self.conn.task.get().filter(|_| closing) {
            task.wake_by_ref();
        }
    }

    /// The response's body has given an error.
    pub(super) fn body_failed(&self) {
        if self.is_http10 {
            self.conn.socket.lock().reset();
        }
    }

    fn render(&self, response: &Response<Bytes>) -> Vec<u8> {
        let mut head = format!("HTTP/1.1 {}\r\n", response.status());
        let date = httpdate::fmt_http_date(SystemTime::now());
        let _ = write!(
            head,
            "connection: close\r\ncontent-length: {}\r\ndate: {date}\r\n",
            response.body().len()
        );
        let mut bytes = head.into_bytes();
        for (name, value) in
            response.headers().iter().filter(|(name, _)| ![header::CONNECTION, header::DATE].contains(name))
        {
            bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        bytes.extend(b"\r\n");
        bytes.extend(response.body().iter().filter(|_| !self.is_head));
        bytes
    }
}

impl Responder for Exchange {
    fn peer(&self) -> &Peer {
        &self.conn.peer
    }

    fn answer(&self, mut response: Response<Bytes>) {
        if self.is_detached() {
            if self.is_head {
                response.body_mut().clear();
            }
            if let Some((stream, runtime)) =
                self.leave(response.map(Body::from)).zip(self.conn.group.runtime())
            {
                runtime.spawn(stream);
            }
            return;
        }
        // Held throughout, so that the handler's own response cannot begin meanwhile.
        let answer = self.answer.lock();
        // Behind an earlier response that is still going out, this one has to wait for the thread.
        let alone = self.conn.usage.lock().open == 1;
        let mut socket = self.conn.socket.lock();
        if matches!(*answer, Answer::Awaited(_)) && alone && !self.conn.is_unflushed() {
            socket.take(&self.render(&response));
        }
    }

    fn close_if_unanswered(&self) {
        if matches!(*self.answer.lock(), Answer::Left(_)) {
            self.conn.socket.lock().take(&[]);
        }
    }

    fn break_off(&self) {
        if self.is_http10 {
            return self.conn.socket.lock().reset();
        } else if !self.http2 {
            return self.conn.socket.lock().take(&[]);
        }
        let mut answer = self.answer.lock();
        if matches!(*answer, Answer::Begun) {
            *answer = Answer::Broken;
            self.conn.usage.lock().broken += 1;
            self.conn.has_broken.store(true, Ordering::Relaxed);
        }
        drop(answer);
        self.tell_closing_connection();
    }

    fn is_closed_by_drain(&self) -> bool {
        self.conn.closed_by_drain.load(Ordering::Relaxed)
    }

    fn abandon(&self) {
        // A body is polled by the connection's own task, wherever its handler was.
        let in_body = !self.http2 && matches!(*self.answer.lock(), Answer::Begun);
        if in_body || !self.is_detached() {
            let mut socket = self.conn.socket.lock();
            socket.take(&[]);
            let _released = socket.hold.take();
            drop(socket);
        }
    }

    fn subscribe(&self, watching: bool) {
        self.subscribed.store(true, Ordering::Relaxed);
        self.watching.fetch_or(watching, Ordering::Relaxed);
    }
}

impl Clone for OpenExchange {
    fn clone(&self) -> Self {
        // Relaxed here and AcqRel in `drop`, as for the count of an `Arc`.
        self.0.tokens.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for OpenExchange {
    fn drop(&mut self) {
        if self.0.tokens.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.end();
        }
    }
}
