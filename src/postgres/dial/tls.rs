//! Checks a server's certificate as far as the URL's `sslmode` asks, by libpq's rules.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

use super::DialError;
use crate::config::{ServerUrl, SslMode, SslNegotiation, TlsVersion};
use crate::postgres::net::Certificate;
use crate::postgres::net::tls;

/// Reads the URL's files anew, so that a renewed certificate serves from the next connection on.
pub(super) fn connector(url: &ServerUrl) -> Result<TlsConnector, DialError> {
    let provider = tls::provider();
    let check = Check {
        trust: Trust::of(url)?,
        name: url.ssl_mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let known = [(TlsVersion::V1_3, &rustls::version::TLS13), (TlsVersion::V1_2, &rustls::version::TLS12)];
    let allowed = known.into_iter().filter(|(name, _)| url.tls_versions.contains(name));
    let versions: Vec<_> = allowed.map(|(_, version)| version).collect();
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)
        .map_err(|error| DialError::Tls(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(check));
    let mut config = match (&url.ssl_cert, &url.ssl_key) {
        (Some(cert), Some(key)) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(tls::read_identity(cert, key)?))),
        _ => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![tls::ALPN.to_vec()];
    config.enable_sni = url.ssl_sni;
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

/// Tells a handshake that TLS refused from one that the network cut.
pub(super) fn explain(error: io::Error, negotiation: SslNegotiation) -> DialError {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
        Some(refused) => DialError::Tls(tls::describe(refused)),
        None => {
            let hint = match negotiation {
                SslNegotiation::Direct => "; sslnegotiation=direct needs PostgreSQL 17 or later",
                SslNegotiation::Postgres => "",
            };
            io::Error::new(error.kind(), format!("the TLS handshake was cut short: {error}{hint}")).into()
        }
    }
}

#[derive(Debug)]
struct Trust {
    roots: Arc<RootCertStore>,
    /// The certificates of `sslrootcert`; a self-signed server is named there itself.
    listed: Vec<CertificateDer<'static>>,
}

impl Trust {
    fn of(url: &ServerUrl) -> Result<Option<Self>, DialError> {
        static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(tls::system_certificates().iter().cloned());
            Arc::new(roots)
        });
        match (&url.ssl_root_cert, url.ssl_mode) {
            (Some(path), _) => {
                let listed = tls::read_certificates(path)?;
                Ok(Some(Self { roots: Arc::new(tls::trust(path, &listed)?), listed }))
            }
            (None, SslMode::VerifyFull) => Ok(Some(Self { roots: SYSTEM.clone(), listed: Vec::new() })),
            // Anyone can get a certificate from a public authority, so without the name that proves nothing.
            (None, SslMode::VerifyCa) => {
                Err(DialError::Unusable("sslmode=verify-ca needs sslrootcert".into()))
            }
            (None, _) => Ok(None),
        }
    }
}

#[derive(Debug)]
struct Check {
    trust: Option<Trust>,
    name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn decode(der: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::decode(der).ok_or(CertificateError::BadEncoding.into())
}

impl ServerCertVerifier for Check {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        if !trust.listed.contains(leaf) {
            let (parsed, algorithms) = (ParsedCertificate::try_from(leaf)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&parsed, &trust.roots, intermediates, now, algorithms)?;
        } else if !decode(leaf)?.is_valid_at(now) {
            return Err(CertificateError::Expired.into());
        }
        // A private authority may still put the host in the common name alone.
        let by_common_name = || decode(leaf).is_ok_and(|leaf| leaf.has_only_the_common_name(&name.to_str()));
        if self.name && (trust.listed.is_empty() || !by_common_name()) {
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    /// By the bare key, so that `sslmode=require` works with a version 1 certificate, which rustls will not parse.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match Certificate::decode(leaf).and_then(|leaf| leaf.public_key()) {
            Some(key) => {
                crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
            }
            None => crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
