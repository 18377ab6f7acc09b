//! HTTPS with rustls, for HTTP/1.1 and HTTP/2. Each new worker reads the files again, so HUP renews them.
//!
//! ```sh
//! openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -out cert.pem -keyout key.pem
//! TLS_CERT=cert.pem TLS_KEY=key.pem LASTWORDS_SERVICE_TIMEOUT=1 cargo run --example tls
//! curl -ik https://localhost:3000/block
//! ```

use std::{env, process::ExitCode, sync::Arc, time::Duration};

use axum::{Router, routing::get};
use lastwords::BoxError;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

fn main() -> Result<ExitCode, BoxError> {
    let tls = acceptor()?;
    let server =
        lastwords::Server::new().with_env()?.wrap_connections(move |connection| tls.accept(connection));
    Ok(server.run(async |_worker| {
        Ok(Router::new()
            .route("/", get(async || "hello"))
            .route("/block", get(async || std::thread::sleep(Duration::from_secs(600)))))
    })?)
}

fn acceptor() -> Result<TlsAcceptor, BoxError> {
    let file = |variable| env::var_os(variable).ok_or(format!("set {variable} to a PEM file"));
    let chain = CertificateDer::pem_file_iter(file("TLS_CERT")?)?.collect::<Result<_, _>>()?;
    #[allow(deprecated, reason = "ring builds quickly; for post-quantum key exchange, use aws_lc_rs")]
    let provider = Arc::new(ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(file("TLS_KEY")?)?)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
