//! One kept-alive connection to the collector.

use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};

use super::{
    config::{Config, Protocol},
    reply::Reply,
    request,
};
use crate::BoxError;

/// A client used for one request at a time. It connects when first used, and has no timer, so an
/// idle one wakes nobody.
pub(super) enum Connection {
    Plain(Client<HttpConnector, Full<Bytes>>),
    Tls(Client<HttpsConnector<HttpConnector>, Full<Bytes>>),
}

impl Connection {
    pub(super) fn new(config: &Config) -> Result<Self, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let mut client = Client::builder(TokioExecutor::new());
        client.http2_only(config.protocol == Protocol::Grpc);
        let Some(tls) = &config.tls else { return Ok(Self::Plain(client.build(tcp))) };

        tcp.enforce_http(false);
        let https = HttpsConnectorBuilder::new().with_tls_config(tls.client_config()?).https_only();
        Ok(Self::Tls(client.build(match config.protocol {
            Protocol::Http => https.enable_all_versions().wrap_connector(tcp),
            Protocol::Grpc => https.enable_http2().wrap_connector(tcp),
        })))
    }

    pub(super) async fn exchange(&self, config: &Config, payload: Bytes) -> Result<Reply, BoxError> {
        let request = request::build(config, payload);
        let response = match self {
            Self::Plain(client) => client.request(request),
            Self::Tls(client) => client.request(request),
        };
        Reply::read(response.await?, config.protocol).await
    }
}
