//! A connection's socket and bookkeeping, shared by hyper, its requests and the watchdog.

use std::{
    fmt, io,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
};

use arrayvec::ArrayVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::closing::Usage;
use crate::{
    lifecycle::{Hold, Holder},
    request::{group::RequestGroup, sink::Peer},
    sys,
    util::{
        clock,
        socket::Stream,
        sync::{Mutex, SpinLock},
    },
};

/// Up to this many bytes are copied together and sent, which costs the kernel less than a `writev`.
const SMALL_WRITE: usize = 2048;

pub(super) struct ConnState {
    pub(super) group: Arc<RequestGroup>,
    pub(super) peer: Peer,
    pub(super) socket: Mutex<Socket>,
    pub(super) usage: SpinLock<Usage>,
    /// The connection's task.
    pub(super) task: OnceLock<Waker>,
    /// Part of a response may be in a buffer above the socket, or half written. Relaxed: the watchdog
    /// reads it under the two locks that are released after it is set.
    unflushed: AtomicBool,
    /// A request has shown that handlers run in the connection's own task. Relaxed: that task's alone.
    pub(super) runs_handlers: AtomicBool,
    /// Bytes have come in since a request last began or ended, and `usage` does not know. Relaxed: it
    /// matters only on HTTP/1, where that task alone uses it.
    pub(super) bytes_read: AtomicBool,
    /// An HTTP/2 response has been broken off. Relaxed: the task is woken after it is set.
    pub(super) has_broken: AtomicBool,
    /// Relaxed: set before the connection drops its requests.
    pub(super) closed_by_drain: AtomicBool,
}

/// Locked around each system call, which is how the watchdog's write cannot fall inside another.
pub(super) struct Socket {
    /// `None` once hyper has let go of it.
    stream: Option<Box<dyn Stream>>,
    /// The watchdog has had the last word.
    taken: bool,
    /// Keeps the drain waiting.
    pub(super) hold: Option<Hold>,
}

impl ConnState {
    pub(super) fn open(group: &Arc<RequestGroup>, stream: Box<dyn Stream>, peer: Peer) -> Connection {
        let socket = Socket {
            stream: Some(stream),
            taken: false,
            hold: Some(group.lifecycle().hold(Holder::Connection)),
        };
        let usage = SpinLock::new(Usage::new(clock::now()));
        Connection(Arc::new(Self {
            group: group.clone(),
            peer,
            socket: Mutex::new(socket),
            usage,
            task: OnceLock::new(),
            unflushed: AtomicBool::new(false),
            runs_handlers: AtomicBool::new(false),
            bytes_read: AtomicBool::new(false),
            has_broken: AtomicBool::new(false),
            closed_by_drain: AtomicBool::new(false),
        }))
    }

    /// Starts `header_timeout` if what was last read has not become a request.
    #[inline]
    pub(super) fn note_bytes_read(&self) {
        if self.bytes_read.load(Ordering::Relaxed) {
            self.bytes_read.store(false, Ordering::Relaxed);
            self.usage.lock().bytes_read(clock::now);
        }
    }

    #[inline]
    pub(super) fn set_unflushed(&self, unflushed: bool) {
        self.unflushed.store(unflushed, Ordering::Relaxed);
    }

    pub(super) fn is_unflushed(&self) -> bool {
        self.unflushed.load(Ordering::Relaxed)
    }

    /// If the socket outlives HTTP it has been upgraded, and is waited for as a subscriber is.
    pub(super) fn leave_http(&self) {
        let mut socket = self.socket.lock();
        let upgraded = socket.stream.is_some().then(|| self.group.lifecycle().hold(Holder::Subscriber));
        let _released = std::mem::replace(&mut socket.hold, upgraded);
        drop(socket);
    }
}

impl Socket {
    /// Writes `last`, if the socket takes it at once, and ends the connection for the client.
    pub(super) fn take(&mut self, last: &[u8]) {
        if let Some(stream) = self.stream.as_ref().filter(|_| !self.taken) {
            let _ = sys::process::write_now(stream.as_fd(), last);
            let _ = rustix::net::shutdown(stream.as_fd(), rustix::net::Shutdown::Write);
        }
        self.taken = true;
    }

    /// Closes the connection with a reset, for a body whose end only the connection's end would mark.
    pub(super) fn reset(&mut self) {
        if let Some(stream) = self.stream.take() {
            let _ = rustix::net::sockopt::set_socket_linger(stream.as_fd(), Some(std::time::Duration::ZERO));
        }
    }

    fn io<T>(
        &mut self,
        poll: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match self.stream.as_deref_mut().filter(|_| !self.taken) {
            Some(stream) => poll(Pin::new(stream)),
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }
}

/// A connection as it was accepted, for [`Server::wrap_connections`](crate::Server::wrap_connections).
pub struct Connection(pub(super) Arc<ConnState>);

impl Connection {
    /// The peer's address; `None` on a Unix socket.
    #[must_use]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer.address
    }

    fn write<T>(
        &self,
        poll: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut socket = self.0.socket.lock();
        self.0.set_unflushed(true);
        socket.io(poll)
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = self.0.socket.lock().io(|stream| stream.poll_read(cx, buffer));
        if buffer.filled().len() > before {
            self.0.bytes_read.store(true, Ordering::Relaxed);
        }
        polled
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
        self.0.socket.lock().io(|stream| stream.poll_shutdown(cx))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut socket = self.0.socket.lock();
        let _closed = (socket.stream.take(), socket.hold.take());
        drop(socket);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("peer", &self.peer_addr()).finish_non_exhaustive()
    }
}
