//! Listening and connected sockets, TCP and Unix alike.

use std::{
    collections::BTreeMap,
    fmt, fs, io,
    net::{SocketAddr, TcpListener},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            fs::FileTypeExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Error,
    util::{
        address::{self, Address},
        log,
    },
};

/// The kernel cuts this to `somaxconn`. The queue holds new connections while no worker accepts.
const BACKLOG: i32 = 65_535;
/// The pause after `accept` has failed for want of descriptors or memory.
const BACKOFF: Duration = Duration::from_millis(50);

pub(crate) trait Stream: AsyncRead + AsyncWrite + AsFd + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + AsFd + Send + Unpin> Stream for S {}

/// A connection, and its peer's address if it is TCP.
pub(crate) type Accepted = (Box<dyn Stream>, Option<SocketAddr>);

/// The sockets that workers accept on.
#[derive(Debug)]
pub(crate) struct Listeners {
    pub(crate) main: Bound,
    pub(crate) named: BTreeMap<String, Bound>,
}

impl Listeners {
    /// They all go to a worker in one message.
    pub(crate) const MOST_NAMED: usize = 32;
}

/// A listening socket that belongs to no runtime yet.
#[derive(Debug)]
pub(crate) enum Bound {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Bound {
    /// Listens where `setting` says.
    pub(crate) fn to(setting: &str, address: &str) -> Result<Self, Error> {
        let bound =
            match address::address(address).map_err(|problem| Error::setting(setting, address, problem))? {
                Address::Tcp(address) => TcpListener::bind(address).map(Self::Tcp),
                Address::Unix(path) => bind_unix(path).map(Self::Unix),
            };
        let deepened = bound.and_then(|bound| Ok(rustix::net::listen(&bound, BACKLOG).map(|()| bound)?));
        deepened.map_err(Error::io(format!("listen on {address} ({setting})")))
    }

    /// Takes over a socket that listens already.
    pub(crate) fn from_fd(socket: OwnedFd) -> io::Result<Self> {
        let unix = rustix::net::getsockname(&socket)?.address_family() == rustix::net::AddressFamily::UNIX;
        Ok(if unix { Self::Unix(socket.into()) } else { Self::Tcp(socket.into()) })
    }

    pub(crate) fn tcp_address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr().ok(),
            Self::Unix(_) => None,
        }
    }

    /// Joins the calling runtime.
    pub(crate) fn register(self) -> Result<Listener, Error> {
        let registered =
            rustix::io::ioctl_fionbio(&self, true).map_err(io::Error::from).and_then(|()| match self {
                Self::Tcp(listener) => tokio::net::TcpListener::from_std(listener).map(Listener::Tcp),
                Self::Unix(listener) => tokio::net::UnixListener::from_std(listener).map(Listener::Unix),
            });
        registered.map_err(Error::io("use the listening socket"))
    }

    fn accept_now(&self) -> io::Result<Accepted> {
        match self {
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept()?;
                stream.set_nonblocking(true)?;
                Ok(tcp((tokio::net::TcpStream::from_std(stream)?, peer)))
            }
            Self::Unix(listener) => {
                let (stream, _) = listener.accept()?;
                stream.set_nonblocking(true)?;
                Ok((Box::new(tokio::net::UnixStream::from_std(stream)?), None))
            }
        }
    }
}

fn tcp((stream, peer): (tokio::net::TcpStream, SocketAddr)) -> Accepted {
    let _ = stream.set_nodelay(true);
    (Box::new(stream), Some(peer))
}

/// A socket file that nobody listens on is left from an earlier run.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

impl AsFd for Bound {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            Self::Unix(listener) => listener.as_fd(),
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = match self {
            Self::Tcp(_) => self.tcp_address().map(|address| address.to_string()),
            Self::Unix(listener) => listener
                .local_addr()
                .ok()
                .and_then(|it| Some(format!("unix:{}", it.as_pathname()?.display()))),
        };
        f.write_str(address.as_deref().unwrap_or("a socket with no name"))
    }
}

#[derive(Debug)]
pub(crate) enum Listener {
    Tcp(tokio::net::TcpListener),
    Unix(tokio::net::UnixListener),
}

impl Listener {
    /// The connections in the kernel's queue, whatever the runtime knows of the socket's readiness.
    pub(crate) fn into_waiting(self) -> impl Iterator<Item = Accepted> {
        let bound = match self {
            Self::Tcp(listener) => listener.into_std().map(Bound::Tcp),
            Self::Unix(listener) => listener.into_std().map(Bound::Unix),
        };
        std::iter::from_fn(move || bound.as_ref().ok()?.accept_now().ok())
    }

    /// Waits out every failure.
    pub(crate) async fn accept(&self) -> Accepted {
        let mut failures = 0u32;
        loop {
            let accepted = match self {
                Self::Tcp(listener) => listener.accept().await.map(tcp),
                Self::Unix(listener) => {
                    listener.accept().await.map(|(stream, _)| (Box::new(stream) as _, None))
                }
            };
            match accepted {
                Ok(accepted) => return accepted,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset
                    ) => {}
                Err(error) => {
                    // One that passes by itself is not worth a record.
                    failures += 1;
                    if failures % 200 == 2 {
                        log::warn(format!("cannot accept connections, and keeps trying: {error}"));
                    }
                    tokio::time::sleep(BACKOFF).await;
                }
            }
        }
    }
}
