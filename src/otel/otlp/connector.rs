//! How both protocols reach the collector: TCP, a tunnel through `HTTPS_PROXY`, and TLS.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::Uri;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::legacy::connect::{HttpConnector, proxy::Tunnel},
    rt::TokioIo,
};
use tokio::net::TcpStream;
use tower_service::Service;

use super::config::{Config, Protocol};
use crate::BoxError;

/// Well under the default `flush_timeout`, so that a flush has time for a second try.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Connecting = Pin<Box<dyn Future<Output = Result<Stream, BoxError>> + Send>>;

#[derive(Clone)]
pub(super) struct Connector(Arc<Config>);

impl Connector {
    pub(super) fn new(config: &Arc<Config>) -> Self {
        Self(config.clone())
    }

    async fn connect(self, uri: Uri) -> Result<Stream, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.enforce_http(false);
        if uri.scheme_str() != Some("https") {
            return Ok(MaybeHttpsStream::Http(tcp.call(uri).await?));
        }
        let tls = HttpsConnectorBuilder::new().with_tls_config(self.0.tls.client_config()?).https_only();
        let tls = match self.0.protocol {
            Protocol::Http(_) => tls.enable_all_versions(),
            #[cfg(feature = "otlp-grpc")]
            Protocol::Grpc => tls.enable_http2(),
        };
        let Some(proxy) = self.0.proxies.intercept(&uri) else {
            return tls.wrap_connector(tcp).call(uri).await;
        };
        if proxy.uri().scheme_str() != Some("http") {
            return Err("HTTPS_PROXY must be an http:// address; NO_PROXY can exempt the collector".into());
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        tls.wrap_connector(tunnel).call(uri).await
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = Connecting;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    /// gRPC has one address, whatever it is called with: see `grpc::Client::new`.
    fn call(&mut self, uri: Uri) -> Connecting {
        let uri = match self.0.protocol {
            Protocol::Http(_) => uri,
            #[cfg(feature = "otlp-grpc")]
            Protocol::Grpc => self.0.uri.clone(),
        };
        Box::pin(self.clone().connect(uri))
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connector").field(&self.0.shown).finish()
    }
}
