use rcgen::{CertifiedKey, KeyPair};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use tempfile::TempDir;

use super::*;

/// A self-signed certificate, with its files.
struct Identity {
    pair: CertifiedKey<KeyPair>,
    certificate: String,
    key: String,
    _folder: TempDir,
}

fn identity() -> Identity {
    let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let folder = TempDir::new().unwrap();
    let write = |name, pem| {
        let path = folder.path().join(name);
        std::fs::write(&path, pem).unwrap();
        path.display().to_string()
    };
    let (certificate, key) = (write("cert", pair.cert.pem()), write("key", pair.signing_key.serialize_pem()));
    Identity { pair, certificate, key, _folder: folder }
}

fn collector(server: &Identity, client: Option<&Identity>, alpn: &str) -> Collector {
    let provider = crate::otel::otlp::tls::provider().unwrap();
    let verifier = client.map_or_else(WebPkiClientVerifier::no_client_auth, |client| {
        let mut roots = RootCertStore::empty();
        roots.add(client.pair.cert.der().clone()).unwrap();
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap()
    });
    let key = PrivateKeyDer::Pkcs8(server.pair.signing_key.serialize_der().into());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![server.pair.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec![alpn.into()];
    Collector::start(Some(Arc::new(config).into()), || {
        // An empty gRPC message, which over HTTP is a body to ignore.
        response(200, &[("content-type", "application/grpc")], &[0; 5][..])
    })
}

#[tokio::test]
async fn each_protocol_works_over_tls() {
    let server = identity();
    for (protocol, alpn) in [("http/protobuf", "http/1.1"), ("http/protobuf", "h2"), ("grpc", "h2")] {
        let collector = collector(&server, None, alpn);
        let endpoint =
            endpoint(&collector.url, &[("PROTOCOL", protocol), ("CERTIFICATE", &server.certificate)]);
        assert_eq!(endpoint.send(Payload::Spans(&SPANS)).await, ACCEPTED, "{protocol} over {alpn}");
    }
}

#[tokio::test]
async fn an_untrusted_collector_is_sent_nothing() {
    let (collector, other) = (collector(&identity(), None, "h2"), identity());
    for trusted in ["", &other.certificate] {
        let outcome =
            endpoint(&collector.url, &[("CERTIFICATE", trusted)]).send(Payload::Spans(&SPANS)).await;
        assert!(matches!(&outcome, Outcome::Retry { why, .. } if why.contains("certificate")), "{outcome:?}");
    }
    assert_eq!(collector.count(), 0);
}

#[tokio::test]
async fn the_client_certificate_is_presented() {
    let (server, client) = (identity(), identity());
    let collector = collector(&server, Some(&client), "http/1.1");
    let options = [
        ("CERTIFICATE", &*server.certificate),
        ("CLIENT_CERTIFICATE", &client.certificate),
        ("CLIENT_KEY", &client.key),
    ];
    assert_eq!(endpoint(&collector.url, &options).send(Payload::Spans(&SPANS)).await, ACCEPTED);
    assert_ne!(endpoint(&collector.url, &options[..1]).send(Payload::Spans(&SPANS)).await, ACCEPTED);
}

#[tokio::test]
async fn https_proxy_carries_both_protocols_unless_no_proxy_names_the_collector() {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
    };

    let server = identity();
    for (protocol, exempt) in [("http/protobuf", ""), ("grpc", ""), ("grpc", "127.0.0.1")] {
        let collector = collector(&server, None, "h2");
        let address = collector.url.trim_start_matches("https://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = format!("http://me:pw@{}", listener.local_addr().unwrap());
        let (seen, heads) = std::sync::mpsc::channel();
        let upstream = address.clone();
        tokio::spawn(async move {
            let (mut client, mut head) = (listener.accept().await.unwrap().0, Vec::new());
            while !head.ends_with(b"\r\n\r\n") {
                head.push(client.read_u8().await.unwrap());
            }
            seen.send(String::from_utf8(head).unwrap()).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let _ =
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(upstream).await.unwrap())
                    .await;
        });
        let vars = Vars::of(&[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", &server.certificate),
            ("HTTPS_PROXY", &proxy),
            ("no_proxy", exempt),
        ]);
        let endpoint = Endpoint::from_vars(Signal::Traces, &vars).unwrap().unwrap();
        assert_eq!(endpoint.send(Payload::Spans(&SPANS)).await, ACCEPTED);
        let tunnelled = heads.try_recv().is_ok_and(|head| {
            head.starts_with(&format!("CONNECT {address} ")) && head.contains("Basic bWU6cHc=")
        });
        assert_eq!(tunnelled, exempt.is_empty());
    }
}

#[test]
fn unusable_files_stop_start_up() {
    let (one, other) = (identity(), identity());
    let missing = format!("{}.missing", one.certificate);
    for (options, problem) in [
        (&[("CERTIFICATE", &*missing)][..], "cannot read"),
        (&[("CERTIFICATE", &one.key)], "PEM certificates"),
        (&[("CLIENT_CERTIFICATE", &one.certificate)], "CLIENT_KEY too"),
        (&[("CLIENT_CERTIFICATE", &one.certificate), ("CLIENT_KEY", &other.key)], "cannot be used with"),
    ] {
        let options = [&[("ENDPOINT", "https://a.test")], options].concat();
        let message = configure(Signal::Traces, &options).unwrap_err().to_string();
        assert!(message.contains(problem), "{message}");
    }
}
