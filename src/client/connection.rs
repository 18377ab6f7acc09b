//! Opening one HTTP/2 connection, and the handle by which requests get onto it.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use http::{
    Request, Uri, Version,
    request::Parts,
    uri::{Authority, PathAndQuery, Scheme},
};
use tokio::{net::TcpStream, sync::SetOnce, task::JoinHandle, time::timeout};

use super::{BoxFuture, Error, io::Io, watch::Watch};
use crate::BoxError;

// The protocol's default of 64 KiB would let one unread response stall every other, and the notice.
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;

/// How long a new connection is held back for the watch to be answered. Some other server may route
/// the path to a handler that never answers.
const WATCH_GRACE: Duration = Duration::from_secs(1);

pub(super) type Dial = Arc<dyn Fn() -> BoxFuture<Result<Io, BoxError>> + Send + Sync>;

pub(super) fn tcp(authority: &Authority) -> Dial {
    let address = format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(80));
    Arc::new(move || {
        let address = address.clone();
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(Io::new(stream))
        })
    })
}

/// The server, and how to reach it.
pub(super) struct Target {
    pub scheme: Scheme,
    pub authority: Authority,
    pub watch_path: PathAndQuery,
    pub dial: Dial,
    pub timeout: Duration,
}

pub(super) struct Connection {
    pub link: Link,
    pub watch: Watch,
    /// Ends with the connection, which `h2` closes once every [`Link`] and every stream is gone.
    pub task: JoinHandle<()>,
}

impl Target {
    pub async fn open(&self) -> Result<Connection, Error> {
        let (link, task) = timeout(self.timeout, self.handshake())
            .await
            .unwrap_or_else(|_| Err(format!("no answer within {:?}", self.timeout).into()))
            .map_err(|cause| Error::Connect { origin: self.to_string(), source: cause.into() })?;
        let mut watch = Watch::start(link.clone(), self.watch_path.clone());
        let _ = timeout(WATCH_GRACE, watch.answered()).await;
        Ok(Connection { link, watch, task })
    }

    async fn handshake(&self) -> Result<(Link, JoinHandle<()>), BoxError> {
        let io = (self.dial)().await?;
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .enable_push(false)
            .handshake(io)
            .await?;
        // The kernel completes a connection that no worker has accepted, and may yet reset it. A
        // request sent before the server has spoken would then be lost with no proof that it never ran.
        let mut pings = connection.ping_pong().expect("a new connection still has its ping handle");
        tokio::select! {
            pong = pings.ping(h2::Ping::opaque()) => { pong?; }
            end = &mut connection => {
                let cause = end.map_or_else(|error| error.to_string(), |()| "it hung up".to_owned());
                return Err(format!("the server did not speak HTTP/2: {cause}").into());
            }
        }
        let task = tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(%error, "the connection failed");
            }
        });
        let (scheme, authority) = (self.scheme.clone(), self.authority.clone());
        Ok((Link(Arc::new(Shared { sender, scheme, authority, spent: SetOnce::new() })), task))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority)
    }
}

/// Starts streams on a connection, and keeps it open.
#[derive(Clone, Debug)]
pub(super) struct Link(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    sender: SendRequest<Bytes>,
    scheme: Scheme,
    authority: Authority,
    /// `h2` reveals a GOAWAY only to a request, which passes it on to the driver through this.
    spent: SetOnce<()>,
}

type Stream = (ResponseFuture, h2::SendStream<Bytes>);

impl Link {
    /// Sends a request head. `None` if the connection takes no more streams, and nothing was sent.
    pub fn start(&self, mut head: Parts, end_of_stream: bool) -> Result<Option<Stream>, Error> {
        head.version = Version::HTTP_2;
        head.uri = Uri::builder()
            .scheme(self.0.scheme.clone())
            .authority(self.0.authority.clone())
            .path_and_query(head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")))
            .build()
            .map_err(Error::transport)?;
        // A fresh clone has no stream of its own waiting to open, so it needs no `poll_ready` first.
        match self.0.sender.clone().send_request(Request::from_parts(head, ()), end_of_stream) {
            Ok(stream) => Ok(Some(stream)),
            Err(error) if self.takes_streams() => Err(Error::transport(error)),
            Err(_) => {
                self.mark_spent();
                Ok(None)
            }
        }
    }

    /// False after a GOAWAY, an I/O error or the last stream id.
    fn takes_streams(&self) -> bool {
        let mut context = Context::from_waker(Waker::noop());
        !matches!(self.0.sender.clone().poll_ready(&mut context), Poll::Ready(Err(_)))
    }

    /// The server's limit on concurrent streams.
    pub fn max_streams(&self) -> usize {
        self.0.sender.current_max_send_streams()
    }

    fn mark_spent(&self) {
        let _ = self.0.spent.set(());
    }

    pub fn is_spent(&self) -> bool {
        self.0.spent.initialized()
    }

    pub async fn spent(&self) {
        self.0.spent.wait().await;
    }
}
