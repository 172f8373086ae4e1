//! What both sides of TLS share: the crypto provider, and certificates and keys read from PEM files.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustix::io::Errno;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::Certificate;

/// The application protocol that direct TLS must name, so that no HTTPS client is taken for a database's.
pub(crate) const ALPN: &[u8] = b"postgresql";

/// A file of certificates or keys that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub(crate) struct FileError {
    path: PathBuf,
    cause: String,
    /// The process had no descriptor to open it with, which says nothing about the file.
    pub(crate) is_transient: bool,
}

impl FileError {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string(), is_transient: false }
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is the one provider that our other crates share"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
    PROVIDER.clone()
}

pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    crate::config::read_text(path).map_err(|error| {
        let is_transient = matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE));
        FileError { is_transient, ..FileError::new(path, error) }
    })
}

/// Every certificate in the file, in order; there is at least one.
pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    match found {
        Ok(chain) if !chain.is_empty() => Ok(chain),
        _ => Err(FileError::new(path, "expected PEM blocks that start with -----BEGIN CERTIFICATE-----")),
    }
}

/// A chain of ours and its key. They are matched here, because rustls will not parse the version 1
/// certificates that OpenSSL makes by default before 3.2, and peers accept.
pub(crate) fn read_identity(cert: &Path, key: &Path) -> Result<CertifiedKey, FileError> {
    let chain = read_certificates(cert)?;
    let der = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes())
        .map_err(|_| FileError::new(key, "expected a PEM private key with no passphrase"))?;
    let signer = provider().key_provider.load_private_key(der).map_err(|_| {
        FileError::new(key, "the key must be RSA of 2,048 to 4,096 bits, P-256, P-384 or Ed25519")
    })?;
    let public = chain.first().and_then(|leaf| Certificate::decode(leaf)?.public_key());
    let identity = CertifiedKey::new(chain, signer);
    if identity.keys_match().is_err() && (public.is_none() || identity.key.public_key() != public) {
        return Err(FileError::new(cert, "the certificate and the private key do not belong together"));
    }
    Ok(identity)
}

pub(crate) fn trust(
    path: &Path,
    certificates: &[CertificateDer<'static>],
) -> Result<RootCertStore, FileError> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates.iter().cloned()) {
        (0, _) => Err(FileError::new(path, "none of its certificates can serve as an authority")),
        _ => Ok(roots),
    }
}

/// The authorities that the operating system trusts, read once.
pub(crate) fn system_certificates() -> &'static [CertificateDer<'static>] {
    static FOUND: LazyLock<Vec<CertificateDer<'static>>> =
        LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
    &FOUND
}

/// A TLS error in words, with the fix for one that a usual way of making certificates leads to.
pub(crate) fn describe(error: &rustls::Error) -> String {
    let text = error.to_string();
    if text.contains("UnsupportedCertVersion") {
        "the certificate is X.509 version 1; issue it again with an extension, such as subjectAltName".into()
    } else {
        text
    }
}
