//! Whom an `https` endpoint trusts, and who it says it is.

use std::sync::{Arc, OnceLock};

use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::{BoxError, Error, otel::env::Var};

#[derive(Default)]
pub(super) struct Tls {
    /// The user's roots, or else the system's once the first export has needed them.
    roots: OnceLock<Arc<RootCertStore>>,
    identity: Option<Arc<SingleCertAndKey>>,
}

impl Tls {
    /// Reads the PEM files now, so that a mistake stops start-up.
    pub(super) fn new(
        provider: &CryptoProvider,
        trusted: Option<Var<'_>>,
        certificate: Option<Var<'_>>,
        key: Option<Var<'_>>,
    ) -> Result<Self, Error> {
        let roots = match trusted {
            Some(var) => OnceLock::from(Arc::new(roots(&var)?)),
            None => OnceLock::new(),
        };
        let identity = match (certificate, key) {
            (Some(certificate), Some(key)) => Some(Arc::new(identity(&certificate, &key, provider)?.into())),
            (Some(var), None) => return Err(refuse(&var, "needs OTEL_EXPORTER_OTLP_CLIENT_KEY too")),
            (None, Some(var)) => return Err(refuse(&var, "needs OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE too")),
            (None, None) => None,
        };
        Ok(Self { roots, identity })
    }

    pub(super) fn client_config(&self) -> Result<ClientConfig, BoxError> {
        let roots = match self.roots.get() {
            Some(roots) => roots,
            None => {
                let system = system_roots()?;
                self.roots.get_or_init(|| Arc::new(system))
            }
        };
        let builder = ClientConfig::builder_with_provider(provider()?)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(Arc::clone(roots));
        Ok(match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.clone()),
            None => builder.with_no_client_auth(),
        })
    }
}

/// The provider that the application has installed, or else ring. None is installed here, because the
/// application's own `install_default` would then fail.
pub(super) fn provider() -> Result<Arc<CryptoProvider>, &'static str> {
    let provider = CryptoProvider::get_default().cloned();
    #[cfg(feature = "otlp-ring")]
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc"
    )]
    let provider = provider.or_else(|| Some(Arc::new(rustls::crypto::ring::default_provider())));
    provider
        .ok_or("https needs lastwords' Cargo feature otlp-ring, or a rustls CryptoProvider installed first")
}

fn system_roots() -> Result<RootCertStore, &'static str> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(
            "this system has no root certificates; install them or set OTEL_EXPORTER_OTLP_CERTIFICATE",
        );
    }
    Ok(roots)
}

fn roots(var: &Var<'_>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(var)?);
    if roots.is_empty() { Err(refuse(var, "the file holds no usable certificate")) } else { Ok(roots) }
}

fn identity(certificate: &Var<'_>, key: &Var<'_>, provider: &CryptoProvider) -> Result<CertifiedKey, Error> {
    let chain = certificates(certificate)?;
    let der = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| refuse(key, "the file holds no unencrypted PEM private key"))?;
    CertifiedKey::from_der(chain, der, provider)
        .map_err(|error| refuse(key, &format!("cannot be used with {}: {error}", certificate.name)))
}

fn certificates(var: &Var<'_>) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(&read(var)?).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(|| refuse(var, "expected a file of PEM certificates"))
}

fn read(var: &Var<'_>) -> Result<Vec<u8>, Error> {
    std::fs::read(var.value).map_err(|error| refuse(var, &format!("cannot read the file: {error}")))
}

/// Shows the path, but not a key that was pasted in its place.
fn refuse(var: &Var<'_>, problem: &str) -> Error {
    if var.value.contains("-----") {
        return Error::setting(var.name, "***", "expected the path of a PEM file, not its content");
    }
    var.refuse(problem)
}
