//! A connection's socket and bookkeeping, shared by hyper, its requests, the watchdog and the exit thread.
//!
//! Locks are taken in this order: an exchange's `answer`, then `socket`, then `usage`. An exchange's other
//! locks, and `detached`, are held alone.

pub(super) mod linger;
pub(super) mod socket;

use std::{
    fmt, io,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, MutexGuard, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
};

use arrayvec::ArrayVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use self::socket::Socket;
use super::{
    closing::{Decision, Drain, Limits, Stuck, Usage},
    exchange::Exchange,
};
use crate::{
    lifecycle::Holder,
    request::{group::RequestGroup, sink::Peer},
    util::{
        clock::{self, Nanos},
        socket::Stream,
        sync::{Mutex, SpinLock},
    },
};

/// Up to this many bytes are copied together and sent, which costs the kernel less than a `writev`.
const SMALL_WRITE: usize = 2048;

pub(super) struct ConnState {
    group: Arc<RequestGroup>,
    peer: Peer,
    socket: Mutex<Socket>,
    usage: SpinLock<Usage>,
    /// The exchanges whose handlers run outside the connection's task.
    detached: SpinLock<WeakList<Exchange>>,
    /// The connection's task.
    task: OnceLock<Waker>,
    /// Part of a response may be in a buffer above the socket, or half written. Relaxed: other threads
    /// read it under locks that are released after it is set.
    unflushed: AtomicBool,
    /// Bytes have come in since a request last began or ended, and `usage` does not know. Relaxed: it is
    /// set under the socket's lock and cleared under that of `usage`.
    bytes_read: AtomicBool,
    /// The body of the last HTTP/1 request has not been read to its end. Relaxed: a stale value only
    /// makes a close linger.
    uploading: AtomicBool,
    /// A request has shown that handlers run in the connection's own task. Relaxed: that task's alone.
    runs_handlers: AtomicBool,
    /// An HTTP/2 response has been found stuck. Relaxed: the task is woken after it is set.
    has_stuck: AtomicBool,
    /// Relaxed: set before the connection drops its requests.
    closed_by_drain: AtomicBool,
}

impl ConnState {
    pub(super) fn open(group: &Arc<RequestGroup>, stream: Box<dyn Stream>, peer: Peer) -> Connection {
        Connection(Arc::new(Self {
            group: group.clone(),
            peer,
            socket: Mutex::new(Socket::new(stream, group.lifecycle().hold(Holder::Connection))),
            usage: SpinLock::new(Usage::new(clock::now())),
            detached: SpinLock::default(),
            task: OnceLock::new(),
            unflushed: AtomicBool::new(false),
            bytes_read: AtomicBool::new(false),
            uploading: AtomicBool::new(false),
            runs_handlers: AtomicBool::new(false),
            has_stuck: AtomicBool::new(false),
            closed_by_drain: AtomicBool::new(false),
        }))
    }

    #[inline]
    pub(super) fn group(&self) -> &Arc<RequestGroup> {
        &self.group
    }

    #[inline]
    pub(super) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// While this is held, hyper can neither read nor write.
    pub(super) fn socket(&self) -> MutexGuard<'_, Socket> {
        self.socket.lock()
    }

    pub(super) fn set_task(&self, task: &Waker) {
        self.task.get_or_init(|| task.clone());
    }

    /// Tells `usage` that a request has begun or ended, which accounts for all that has been read.
    #[inline]
    pub(super) fn count_request(&self, change: impl FnOnce(&mut Usage)) {
        let mut usage = self.usage.lock();
        change(&mut usage);
        self.bytes_read.store(false, Ordering::Relaxed);
    }

    /// Starts `header_timeout` if what was last read has not become a request.
    #[inline]
    pub(super) fn note_bytes_read(&self) {
        if self.bytes_read.load(Ordering::Relaxed) {
            self.count_request(|usage| usage.bytes_read(clock::now));
        }
    }

    /// A copy, as it will be once the connection's task has accounted for what it has read.
    pub(super) fn usage(&self) -> Usage {
        let locked = self.usage.lock();
        let mut usage = *locked;
        if self.bytes_read.load(Ordering::Relaxed) {
            usage.bytes_read(clock::now);
        }
        usage
    }

    pub(super) fn change_usage(&self, change: impl FnOnce(&mut Usage)) {
        change(&mut self.usage.lock());
        self.wake_if_closing();
    }

    #[inline]
    pub(super) fn begin(&self, exchange: &Arc<Exchange>) {
        self.count_request(|usage| usage.request_began(exchange.is_http2()));
        self.set_uploading(false);
        self.runs_handlers.store(!exchange.is_detached(), Ordering::Relaxed);
        if exchange.is_detached() {
            self.detached.lock().push(exchange);
        }
    }

    #[inline]
    pub(super) fn runs_handlers(&self) -> bool {
        self.runs_handlers.load(Ordering::Relaxed)
    }

    pub(super) fn detached(&self) -> Vec<Arc<Exchange>> {
        self.detached.lock().alive()
    }

    #[inline]
    pub(super) fn set_unflushed(&self, unflushed: bool) {
        self.unflushed.store(unflushed, Ordering::Relaxed);
    }

    pub(super) fn is_unflushed(&self) -> bool {
        self.unflushed.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn set_uploading(&self, uploading: bool) {
        self.uploading.store(uploading, Ordering::Relaxed);
    }

    pub(super) fn is_uploading(&self) -> bool {
        self.uploading.load(Ordering::Relaxed)
    }

    pub(super) fn found_stuck(&self) {
        self.has_stuck.store(true, Ordering::Relaxed);
        self.wake_if_closing();
    }

    /// Whether any change may be the one after which the connection is closed.
    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.group.lifecycle().is_draining() || self.has_stuck.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn wake_if_closing(&self) {
        if self.is_closing() {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        if let Some(task) = self.task.get() {
            task.wake_by_ref();
        }
    }

    /// For the connection's task, which is the only one that begins exchanges. `tick` is whether its timer has fired.
    pub(super) fn decide(&self, now: Nanos, tick: bool, limits: Limits, drain: Option<Drain>) -> Decision {
        let output = self.socket.lock().output();
        let mut stuck = Stuck::None;
        if tick || self.has_stuck.load(Ordering::Relaxed) {
            let open = self.detached().into_iter().filter(|exchange| exchange.is_open());
            stuck = Stuck::of(open.map(|exchange| exchange.is_stuck(now, output, limits)));
            self.has_stuck.fetch_or(stuck != Stuck::None, Ordering::Relaxed);
        }
        let mut usage = self.usage.lock();
        usage.observe(output, now);
        usage.decide(now, self.is_unflushed(), stuck, limits, drain)
    }

    /// Writes `last`, if the socket takes it at once, and ends the connection for the client.
    pub(super) fn take(&self, last: &[u8]) {
        self.socket.lock().take(last, self.is_uploading(), self.group.lifecycle());
    }

    /// For a response that has no other end than the connection's.
    pub(super) fn reset_unless_shut_down(&self) {
        self.socket.lock().set_resets_on_close(true);
    }

    pub(super) fn leave_http(&self) {
        self.usage.lock().leave_http();
        let _released = self.socket.lock().leave_http(self.group.lifecycle());
    }

    pub(super) fn set_closed_by_drain(&self) {
        self.closed_by_drain.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_closed_by_drain(&self) -> bool {
        self.closed_by_drain.load(Ordering::Relaxed)
    }
}

/// Values that need not say when they are gone.
pub(super) struct WeakList<T>(Vec<Weak<T>>);

impl<T> Default for WeakList<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> WeakList<T> {
    pub(super) fn push(&mut self, value: &Arc<T>) {
        // Only when the list would grow, so that each value pays a constant for it.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|value| value.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(value));
    }

    pub(super) fn alive(&self) -> Vec<Arc<T>> {
        self.0.iter().filter_map(Weak::upgrade).collect()
    }
}

/// A connection as it was accepted, for [`Server::wrap_connections`](crate::Server::wrap_connections).
pub struct Connection(Arc<ConnState>);

impl Connection {
    /// The peer's address; `None` on a Unix socket.
    #[must_use]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer.address
    }

    pub(super) fn state(&self) -> &Arc<ConnState> {
        &self.0
    }

    fn write(
        &self,
        write: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let mut socket = self.0.socket.lock();
        self.0.set_unflushed(true);
        socket.poll_write(write)
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut socket = self.0.socket.lock();
        if std::task::ready!(socket.poll_read(cx, buffer))? {
            self.0.bytes_read.store(true, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.write(|stream| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut joined = ArrayVec::<u8, SMALL_WRITE>::new();
        match parts.iter().try_for_each(|part| joined.try_extend_from_slice(part)) {
            Ok(()) => self.write(|stream| stream.poll_write(cx, &joined)),
            Err(_) => self.write(|stream| stream.poll_write_vectored(cx, parts)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// The layers above flush this only once their own buffers are empty, and a socket has none.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.set_unflushed(false);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.socket.lock().poll_shutdown(cx)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut socket = self.0.socket.lock();
        socket.close(self.0.is_uploading(), self.0.group.lifecycle());
        let _released = socket.release();
        drop(socket);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("peer", &self.peer_addr()).finish_non_exhaustive()
    }
}
