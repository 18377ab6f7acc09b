//! A connection's socket, and the ways in which it can end.

use std::{
    io,
    os::fd::BorrowedFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use rustix::net::{Shutdown, sockopt};
use tokio::io::ReadBuf;

use super::linger;
use crate::{
    lifecycle::{Hold, Holder, Lifecycle},
    server::http::closing::Output,
    sys,
    util::socket::Stream,
};

/// Locked around each system call, which is how the watchdog's write cannot fall inside another.
pub(in crate::server::http) struct Socket {
    /// `None` once hyper has let go of it, and once it has been reset.
    stream: Option<Box<dyn Stream>>,
    stage: Stage,
    /// Keeps the drain waiting.
    hold: Option<Hold>,
    /// Only the connection's end marks the end of the response, so any other end must be a reset.
    resets_on_close: bool,
    has_read: bool,
    written: u64,
    /// How many of those had reached the client at the last call of `output`.
    delivered: u64,
    /// The last write found the socket full.
    is_full: bool,
    /// Some write did, since the last call of `output`.
    was_full: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// hyper has written all that it will.
    ShutDown,
    /// One of our threads has ended it for the client, and hyper can no longer use it.
    Taken,
}

impl Socket {
    pub(super) fn new(stream: Box<dyn Stream>, hold: Hold) -> Self {
        Self {
            stream: Some(stream),
            stage: Stage::Open,
            hold: Some(hold),
            resets_on_close: false,
            has_read: false,
            written: 0,
            delivered: 0,
            is_full: false,
            was_full: false,
        }
    }

    /// `None` once it has been ended.
    pub(in crate::server::http) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.stream.as_ref().filter(|_| self.stage != Stage::Taken).map(|stream| stream.as_fd())
    }

    pub(in crate::server::http) fn has_read(&self) -> bool {
        self.has_read
    }

    fn usable(&mut self) -> io::Result<Pin<&mut dyn Stream>> {
        match self.stream.as_deref_mut() {
            Some(stream) if self.stage != Stage::Taken => Ok(Pin::new(stream)),
            _ => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    /// Says whether any bytes came.
    #[inline]
    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<bool>> {
        let before = buffer.filled().len();
        std::task::ready!(self.usable()?.poll_read(cx, buffer))?;
        let any = buffer.filled().len() > before;
        self.has_read |= any;
        Poll::Ready(Ok(any))
    }

    #[inline]
    pub(super) fn poll_write(
        &mut self,
        write: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let polled = write(self.usable()?);
        self.is_full = polled.is_pending();
        self.was_full |= self.is_full;
        if let Poll::Ready(Ok(count)) = polled {
            self.written += count as u64;
        }
        polled
    }

    pub(super) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        std::task::ready!(self.usable()?.poll_shutdown(cx))?;
        self.stage = Stage::ShutDown;
        self.set_resets_on_close(false);
        Poll::Ready(Ok(()))
    }

    /// How the output has fared since the last call.
    pub(super) fn output(&mut self) -> Output {
        if !std::mem::replace(&mut self.was_full, self.is_full) {
            return Output::Unhindered;
        }
        // A writer is woken only when much of the kernel's buffer is free, which a slow reader takes long over.
        let delivered = self.written.wrapping_sub(self.fd().map_or(0, sys::process::unsent_bytes));
        let moved = std::mem::replace(&mut self.delivered, delivered) != delivered;
        if moved || !self.is_full { Output::Moving } else { Output::Blocked }
    }

    /// The kernel keeps to this also if the process is killed.
    pub(super) fn set_resets_on_close(&mut self, resets: bool) {
        if let Some(socket) = self.fd().filter(|_| resets != self.resets_on_close) {
            let _ = sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
            self.resets_on_close = resets;
        }
    }

    /// Writes `last`, if the socket takes it at once, and ends the connection for the client.
    pub(in crate::server::http) fn take(&mut self, last: &[u8], uploading: bool, lifecycle: &Arc<Lifecycle>) {
        if self.resets_on_close {
            self.stream = None;
        } else if let Some(socket) = self.fd() {
            finish(socket, last, uploading, lifecycle);
        }
        self.stage = Stage::Taken;
    }

    /// Takes the hold, to be dropped outside the lock.
    pub(in crate::server::http) fn release(&mut self) -> Option<Hold> {
        self.hold.take()
    }

    /// If the socket outlives HTTP it has been upgraded, and is waited for as a subscriber is.
    pub(super) fn leave_http(&mut self, lifecycle: &Arc<Lifecycle>) -> Option<Hold> {
        let upgraded = self.stream.is_some().then(|| lifecycle.hold(Holder::Subscriber));
        std::mem::replace(&mut self.hold, upgraded)
    }

    pub(super) fn close(&mut self, uploading: bool, lifecycle: &Arc<Lifecycle>) {
        if let Some(stream) = self.stream.take()
            && self.stage == Stage::ShutDown
            && (uploading || has_unread_bytes(stream.as_fd()))
        {
            linger::close(stream.as_fd(), lifecycle);
        }
    }
}

pub(in crate::server::http) fn has_unread_bytes(socket: BorrowedFd<'_>) -> bool {
    rustix::io::ioctl_fionread(socket).is_ok_and(|count| count > 0)
}

/// Writes `last`, if the socket takes it at once, and nothing more. If the client is `uploading`, or has
/// sent bytes that were not read, it gets the time to finish and read that.
pub(in crate::server::http) fn finish(
    socket: BorrowedFd<'_>,
    last: &[u8],
    uploading: bool,
    lifecycle: &Arc<Lifecycle>,
) {
    let _ = sys::process::write_now(socket, last);
    let _ = rustix::net::shutdown(socket, Shutdown::Write);
    if !last.is_empty() && (uploading || has_unread_bytes(socket)) {
        linger::close(socket, lifecycle);
    }
}
