//! TLS towards clients: our certificate, and the authority that signs theirs.

use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::BytesMut;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{NamedGroup, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::config::Tls;
use crate::postgres::net::Certificate;
use crate::postgres::net::tls::{self, FileError};

pub(crate) struct Acceptor {
    any: TlsAcceptor,
    /// The same, each with one key exchange only.
    by_group: Vec<(NamedGroup, TlsAcceptor)>,
    /// What SCRAM-SHA-256-PLUS binds to. It goes with the certificate, so a renewal cannot split the two.
    pub(crate) binding: Option<Vec<u8>>,
}

impl Acceptor {
    pub(super) fn load(settings: &Tls) -> Result<Self, FileError> {
        let identity = tls::read_identity(&settings.cert, &settings.key)?;
        let binding = identity.cert.first().and_then(|leaf| Certificate::decode(leaf)?.end_point_hash());
        let clients = match &settings.client_ca {
            Some(authority) => client_verifier(authority, settings)?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let identity = Arc::new(SingleCertAndKey::from(identity));
        let with_groups = |kx_groups| {
            let provider = CryptoProvider { kx_groups, ..CryptoProvider::clone(&tls::provider()) };
            let mut config = ServerConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()
                .map_err(|error| FileError::new(&settings.cert, error))?
                .with_client_cert_verifier(clients.clone())
                .with_cert_resolver(identity.clone());
            config.alpn_protocols = vec![tls::ALPN.to_vec()];
            // As in PostgreSQL, sessions are never resumed: every connection shows its certificate anew.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok::<TlsAcceptor, FileError>(Arc::new(config).into())
        };
        let groups = tls::provider().kx_groups.clone();
        let by_group = groups.iter().map(|&group| Ok((group.name(), with_groups(vec![group])?)));
        Ok(Self { by_group: by_group.collect::<Result<_, FileError>>()?, any: with_groups(groups)?, binding })
    }

    /// Takes the key exchange that the client lists first, for which it has sent its share. Left to itself
    /// rustls asks again for P-384, which costs a round trip and most of a login's processor time.
    fn preferred_by(&self, mut hello: &[u8]) -> Option<&TlsAcceptor> {
        let mut reader = rustls::server::Acceptor::default();
        reader.read_tls(&mut hello).ok()?;
        let accepted = reader.accept().ok()??;
        let ours = |wanted: &NamedGroup| self.by_group.iter().find(|(group, _)| group == wanted);
        accepted.client_hello().named_groups()?.iter().find_map(ours).map(|(_, acceptor)| acceptor)
    }

    /// Completes a handshake whose first bytes, `hello`, have been read already.
    pub(crate) async fn accept(
        &self,
        socket: TcpStream,
        hello: BytesMut,
    ) -> io::Result<TlsStream<TcpStream>> {
        let mut fed = Ok(());
        let handshake = self.preferred_by(&hello).unwrap_or(&self.any).accept_with(socket, |connection| {
            let mut rest = &hello[..];
            while fed.is_ok() && !rest.is_empty() {
                fed = match connection.read_tls(&mut rest) {
                    Ok(1..) => connection.process_new_packets().map(drop).map_err(io::Error::other),
                    _ => Err(io::ErrorKind::InvalidData.into()),
                };
            }
        });
        drop(hello);
        match fed {
            Ok(()) => handshake.await,
            Err(error) => {
                // One poll sends the alert that tells the client why.
                futures_util::FutureExt::now_or_never(handshake);
                Err(error)
            }
        }
    }
}

/// A certificate is optional by default, since other users have passwords; one that is shown must be good.
fn client_verifier(authority: &Path, settings: &Tls) -> Result<Arc<dyn ClientCertVerifier>, FileError> {
    let revoked = settings.client_crl.as_deref();
    let roots = tls::trust(authority, &tls::read_certificates(authority)?)?;
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
        .with_crls(revoked.map(read_revocations).transpose()?.unwrap_or_default())
        .only_check_end_entity_revocation();
    if settings.client_cert_required { verifier } else { verifier.allow_unauthenticated() }
        .build()
        .map_err(|error| FileError::new(revoked.unwrap_or(authority), error))
}

fn read_revocations(path: &Path) -> Result<Vec<CertificateRevocationListDer<'static>>, FileError> {
    let text = tls::read_text(path)?;
    match CertificateRevocationListDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(lists) if !lists.is_empty() => Ok(lists),
        _ => Err(FileError::new(path, "expected PEM blocks that start with -----BEGIN X509 CRL-----")),
    }
}
