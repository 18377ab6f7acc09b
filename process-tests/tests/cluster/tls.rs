use std::{fs, sync::Arc};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{ClientConfig, RootCertStore, crypto::ring},
};

use crate::{rig::*, support::*};

struct Site {
    server: Server,
    roots: RootCertStore,
    _files: TempDir,
}

impl Site {
    fn start(threads: usize) -> Self {
        Self::start_with(|launch| launch.set("threads", threads))
    }

    fn start_with(settings: impl FnOnce(Launch) -> Launch) -> Self {
        let (files, made) =
            (TempDir::new().unwrap(), rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
        let (cert, key) = (files.path().join("cert.pem"), files.path().join("key.pem"));
        fs::write(&cert, made.cert.pem()).unwrap();
        fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let launch = Launch::example("tls").env("TLS_CERT", cert.display()).env("TLS_KEY", key.display());
        let launch = launch.set("service_timeout", 0.5).set("header_timeout", 2).set("stuck_timeout", 2);
        Self { server: settings(launch).spawn(), roots, _files: files }
    }

    async fn connect(&self, protocol: &str) -> TlsStream<TcpStream> {
        #[allow(deprecated, reason = "the example uses ring too")]
        let provider = Arc::new(ring::default_provider());
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(self.roots.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let stream = TcpStream::connect(self.server.address()).await.unwrap();
        TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), stream).await.unwrap()
    }

    /// Everything that comes back over HTTP/1.1.
    async fn get(&self, path: &str) -> String {
        let (mut stream, mut reply) = (self.connect("http/1.1").await, Vec::new());
        let head = format!("GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
        let ended = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut reply)).await;
        // Anything but TLS on the wire is `InvalidData`.
        assert!(!ended.unwrap().is_err_and(|error| error.kind() == std::io::ErrorKind::InvalidData));
        String::from_utf8(reply).unwrap()
    }
}

#[tokio::test]
async fn blocked_handler_is_answered_over_tls_with_its_line() {
    let site = Site::start(4);
    assert!(site.get("/").await.ends_with("hello"));
    assert!(site.get("/block").await.starts_with("HTTP/1.1 503"));
    let http2 = Http2::over(site.connect("h2").await).await;
    assert_eq!(http2.get("/block", &new_trace_id()).await.unwrap().0, 503);
    site.server.logged("examples/tls.rs:");
}

#[tokio::test]
async fn two_hundred_blocked_handlers_are_all_answered_over_tls_and_others_are_served() {
    let site = Site::start_with(|launch| launch.set("header_timeout", 30).set("stuck_timeout", 600));
    let replies = join_all((0..200).map(|_| site.get("/block"))).await;
    assert!(replies.iter().all(|reply| reply.starts_with("HTTP/1.1 503")), "{replies:?}");
    assert!(site.get("/").await.ends_with("hello"));
}

#[tokio::test]
async fn tls_request_that_blocks_the_only_thread_is_answered() {
    let site = Site::start(1);
    assert!(site.get("/block").await.ends_with("the request timed out\n"));
    site.server.logged("timeout: GET /block");
    assert!(site.get("/").await.ends_with("hello"));
}

#[tokio::test]
async fn stalled_or_garbled_handshake_is_closed_and_holds_up_nobody() {
    let site = Site::start(2);
    let (mut stalled, mut plain) = (site.server.connect(), site.server.connect());
    assert!(plain.get("/").is_err());
    assert!(site.get("/").await.ends_with("hello"));
    assert_eq!(stalled.read_rest(), "");
}
