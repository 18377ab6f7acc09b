//! The fixture with its collector, and a client for each protocol.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use process_tests::{CALLER_SPAN, Collector, Launch, PATIENCE, Server, new_trace_id};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    One,
    Two,
}

pub const BOTH: [Http; 2] = [Http::One, Http::Two];

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Site {
    pub server: Server,
    pub collector: Collector,
    tls: Option<TlsConnector>,
}

impl Site {
    /// `host` is one of the fixture's, or `tls` for `run` with a certificate.
    pub fn start(host: &str, configure: impl FnOnce(Launch) -> Launch) -> Self {
        let (collector, mut launch, mut tls) = (Collector::start(), crate::fixture(host), None);
        if host == "tls" {
            let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
            launch = crate::fixture("run")
                .env("TLS_CERT", made.cert.pem())
                .env("TLS_KEY", made.signing_key.serialize_pem());
            let mut roots = RootCertStore::empty();
            roots.add(made.cert.der().clone()).unwrap();
            #[allow(deprecated, reason = "ring is the only provider in this build")]
            let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
            tls = Some(Arc::new(config).into());
        }
        let launch = launch.exporting(&collector).env("OTEL_BSP_SCHEDULE_DELAY", 20);
        // On a busy machine, the symbols of a note at the exit take longer than the default allows.
        let launch = launch.set("flush_timeout", 20).set("stop_timeout", 60);
        Self { server: configure(launch).spawn(), collector, tls }
    }

    pub async fn stream(&self) -> Box<dyn Io> {
        let stream = TcpStream::connect(self.server.address()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        match &self.tls {
            Some(tls) => Box::new(tls.connect("localhost".try_into().unwrap(), stream).await.unwrap()),
            None => Box::new(stream),
        }
    }

    pub async fn connect(&self, http: Http) -> Connection {
        let io = TokioIo::new(self.stream().await);
        match http {
            Http::One => {
                let (sender, connection) = http1::handshake(io).await.unwrap();
                tokio::spawn(connection);
                Connection::One(sender)
            }
            Http::Two => {
                let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
                tokio::spawn(connection);
                Connection::Two(sender)
            }
        }
    }

    /// The response's head on a new connection, and its trace.
    pub async fn get(&self, http: Http, path: &str) -> (Response<Incoming>, String) {
        self.connect(http).await.get(path).await
    }

    /// With `h2` itself, which opens no window unless it is told to. The task ends with the connection.
    pub async fn h2(
        &self,
    ) -> (h2::client::SendRequest<Bytes>, tokio::task::JoinHandle<Result<(), h2::Error>>) {
        let mut builder = h2::client::Builder::new();
        let (sender, connection) =
            builder.initial_connection_window_size(1 << 24).handshake(self.stream().await).await.unwrap();
        (sender, tokio::spawn(connection))
    }
}

pub enum Connection {
    One(http1::SendRequest<Full<Bytes>>),
    Two(http2::SendRequest<Full<Bytes>>),
}

impl Connection {
    pub async fn send(&mut self, request: http::request::Builder) -> hyper::Result<Response<Incoming>> {
        let request = request.body(Full::default()).unwrap();
        match self {
            Self::One(sender) => {
                sender.ready().await.unwrap();
                patiently(sender.send_request(request)).await
            }
            Self::Two(sender) => patiently(sender.send_request(request)).await,
        }
    }

    /// A response that breaks may take its head along.
    pub async fn breaks(&mut self, request: http::request::Builder) -> bool {
        match self.send(request).await {
            Ok(response) => text(response).await.is_none(),
            Err(_) => true,
        }
    }

    pub async fn get(&mut self, path: &str) -> (Response<Incoming>, String) {
        let (request, trace) = traced("GET", path);
        (self.send(request).await.unwrap(), trace)
    }
}

pub fn traced(method: &str, path: &str) -> (http::request::Builder, String) {
    let trace = new_trace_id();
    let request = Request::builder().method(method).uri(format!("http://localhost{path}"));
    (request.header("traceparent", format!("00-{trace}-{CALLER_SPAN}-01")), trace)
}

pub async fn patiently<F: Future>(future: F) -> F::Output {
    tokio::time::timeout(PATIENCE, future).await.expect("it never ended")
}

/// The body, unless it breaks.
pub async fn text(response: Response<Incoming>) -> Option<String> {
    let bytes = patiently(response.collect()).await.ok()?.to_bytes();
    Some(String::from_utf8(bytes.into()).unwrap())
}
