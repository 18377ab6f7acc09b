//! The byte stream under a connection.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

/// The bound for a transport whose reading half outlives its writing half. TCP's ends at once.
const LINGER: Duration = Duration::from_secs(1);

trait Duplex: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

/// Holds back a write error until all that the server sent has been read.
///
/// A draining server closes right after its last responses and its last GOAWAY. `h2` gives up at the
/// first write that fails, which would lose those answers, and the proof of which requests never ran.
pub(super) struct Io {
    inner: Pin<Box<dyn Duplex>>,
    broken: Option<(io::ErrorKind, Pin<Box<Sleep>>)>,
}

impl Io {
    pub fn new(inner: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        Self { inner: Box::pin(inner), broken: None }
    }

    fn write<T>(
        &mut self,
        cx: &mut Context<'_>,
        discarded: T,
        write: impl FnOnce(Pin<&mut dyn Duplex>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.broken.is_none() {
            match ready!(write(self.inner.as_mut(), cx)) {
                Ok(written) => return Poll::Ready(Ok(written)),
                Err(error) => self.broken = Some((error.kind(), Box::pin(sleep(LINGER)))),
            }
            // The next read starts the timer.
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(discarded))
    }
}

impl AsyncRead for Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match (self.inner.as_mut().poll_read(cx, buf), &mut self.broken) {
            (Poll::Pending, Some((kind, linger))) => linger.as_mut().poll(cx).map(|()| Err((*kind).into())),
            (read, _) => read,
        }
    }
}

impl AsyncWrite for Io {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.write(cx, buf.len(), |inner, cx| inner.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, bufs.iter().map(|buf| buf.len()).sum(), |inner, cx| {
            inner.poll_write_vectored(cx, bufs)
        })
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, (), |inner, cx| inner.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, (), |inner, cx| inner.poll_shutdown(cx))
    }
}
