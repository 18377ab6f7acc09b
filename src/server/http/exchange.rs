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
    request::{Answerer, sink::Peer},
    util::{clock, clock::NEVER, sync::SpinLock},
};

pub(super) struct Exchange {
    pub(super) line: Arc<ConnState>,
    pub(super) http2: bool,
    is_head: bool,
    is_connect: bool,
    tokens: AtomicUsize,
    // Relaxed: both are set while the handler runs, before its response is handed over.
    subscribed: AtomicBool,
    watching: AtomicBool,
    answer: SpinLock<Answer>,
    stream: SpinLock<Option<StreamFuture>>,
}

/// The future by which hyper answers on an HTTP/2 stream.
pub(super) type StreamFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

enum Answer {
    Awaited(Option<Waker>),
    /// For the answering future to pick up.
    Left(Response<Body>),
    Begun,
    /// The client left first.
    Unwanted,
}

/// The exchange counts as open on its connection while any of these exists.
pub(super) struct Token(pub(super) Arc<Exchange>);

impl Exchange {
    pub(super) fn begin<B>(line: &Arc<ConnState>, request: &Request<B>) -> Token {
        let http2 = request.version() == Version::HTTP_2;
        let mut usage = line.usage.lock();
        (usage.http2, usage.head_since, usage.listened) = (http2, NEVER, false);
        usage.open += 1;
        line.heard.store(false, Ordering::Relaxed);
        Token(Arc::new(Self {
            line: line.clone(),
            http2,
            is_head: request.method() == Method::HEAD,
            is_connect: request.method() == Method::CONNECT,
            tokens: AtomicUsize::new(1),
            subscribed: AtomicBool::new(false),
            watching: AtomicBool::new(false),
            answer: SpinLock::new(Answer::Awaited(None)),
            stream: SpinLock::new(None),
        }))
    }

    /// Whether the handler runs apart from the future that answers, because the watchdog cannot write
    /// to this connection: it is HTTP/2, or wrapped.
    pub(super) fn is_apart(&self) -> bool {
        self.http2 || self.line.peer.secure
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
        waiting.filter(|_| stream.is_none()).into_iter().for_each(Waker::wake);
        stream
    }

    pub(super) fn take_stream(&self) -> Option<StreamFuture> {
        self.stream.lock().take()
    }

    pub(super) fn rest_stream(&self, stream: StreamFuture) {
        *self.stream.lock() = Some(stream);
    }

    /// A response is about to be given to hyper.
    pub(super) fn respond(&self, status: http::StatusCode) {
        *self.answer.lock() = Answer::Begun;
        let (subscribed, tunnel) =
            (self.subscribed.load(Ordering::Relaxed), self.is_connect && status.is_success());
        if subscribed || tunnel {
            let mut usage = self.line.usage.lock();
            usage.listening += usize::from(subscribed);
            usage.watchers += usize::from(self.watching.load(Ordering::Relaxed));
            usage.listened |= subscribed;
            usage.tunnels |= tunnel;
            drop(usage);
            self.tell_draining_connection();
        }
    }

    fn end(&self) {
        // An unsent response is dropped outside the lock.
        let answer = std::mem::replace(&mut *self.answer.lock(), Answer::Unwanted);
        let begun = matches!(answer, Answer::Begun);
        let mut usage = self.line.usage.lock();
        usage.open -= 1;
        self.line.heard.store(false, Ordering::Relaxed);
        usage.quiet_since = clock::now();
        if begun && self.subscribed.load(Ordering::Relaxed) {
            usage.listening -= 1;
            usage.watchers -= usize::from(
                self.watching.load(Ordering::Relaxed) && !self.line.worker.lifecycle().is_draining(),
            );
        }
        drop(usage);
        self.tell_draining_connection();
    }

    fn tell_draining_connection(&self) {
        self.line
            .task
            .get()
            .filter(|_| self.line.worker.lifecycle().is_draining())
            .into_iter()
            .for_each(Waker::wake_by_ref);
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

impl Answerer for Exchange {
    fn peer(&self) -> &Peer {
        &self.line.peer
    }

    fn answer(&self, mut response: Response<Bytes>) {
        if self.is_apart() {
            if self.is_head {
                response.body_mut().clear();
            }
            let stream = self.leave(response.map(Body::from));
            return stream
                .zip(self.line.worker.runtime())
                .into_iter()
                .for_each(|(stream, runtime)| drop(runtime.spawn(stream)));
        }
        // Held throughout, so that the handler's own response cannot begin meanwhile.
        let answer = self.answer.lock();
        // Behind an earlier response that is still going out, this one has to wait for the thread.
        let alone = self.line.usage.lock().open == 1;
        let mut wire = self.line.wire.lock();
        if matches!(*answer, Answer::Awaited(_)) && alone && !self.line.is_unflushed() {
            wire.take(&self.render(&response));
        }
    }

    fn close_if_unanswered(&self) {
        if matches!(*self.answer.lock(), Answer::Left(_)) {
            self.line.wire.lock().take(&[]);
        }
    }

    fn abandon(&self) {
        if !self.is_apart() {
            let mut wire = self.line.wire.lock();
            wire.take(&[]);
            let _released = wire.hold.take();
            drop(wire);
        }
    }

    fn subscribe(&self, watching: bool) {
        self.subscribed.store(true, Ordering::Relaxed);
        self.watching.fetch_or(watching, Ordering::Relaxed);
    }
}

impl Clone for Token {
    fn clone(&self) -> Self {
        // Relaxed here and AcqRel in `drop`, as for the count of an `Arc`.
        self.0.tokens.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        if self.0.tokens.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.end();
        }
    }
}
