//! Throwaway certificate authorities, and clients that speak TLS.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{fs, io};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{Outcome, Pooler, pg_tool, run};

pub const SSL_REQUEST: &[u8] = &[0, 0, 0, 8, 4, 210, 22, 47];

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Identity {
    pub cert: String,
    pub key: String,
}

/// What a certificate says: its common name, and the hosts among its alternative names.
pub fn subject(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<String> = hosts.iter().map(|host| host.to_string()).collect();
    let mut subject = CertificateParams::new(hosts).unwrap();
    subject.distinguished_name.push(DnType::CommonName, common_name);
    subject.use_authority_key_identifier_extension = true;
    subject
}

#[expect(deprecated, reason = "it is the provider that the product uses")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // In OpenSSL's order.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }.into()
}

impl Authority {
    pub fn new(name: &str) -> Authority {
        let mut params = subject(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Authority(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// The authority's own certificate and key.
    pub fn identity(&self) -> Identity {
        Identity { cert: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    pub fn issue(&self, subject: &CertificateParams) -> Identity {
        let key = KeyPair::generate().unwrap();
        Identity { cert: subject.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    /// For `localhost` and 127.0.0.1.
    pub fn server(&self) -> Identity {
        self.issue(&subject("server", &["localhost", "127.0.0.1"]))
    }

    /// A revocation list, in PEM.
    pub fn revoke(&self, serial_number: u64) -> String {
        let (past, future) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2120, 1, 1));
        let list = rcgen::CertificateRevocationListParams {
            this_update: past,
            next_update: future,
            crl_number: 1.into(),
            issuing_distribution_point: None,
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
            revoked_certs: vec![rcgen::RevokedCertParams {
                serial_number: serial_number.into(),
                revocation_time: past,
                reason_code: None,
                invalidity_date: None,
            }],
        };
        list.signed_by(&self.0).unwrap().pem().unwrap()
    }

    /// Starts a pooler that has this authority's `ca.crt`, `server.crt` and `server.key` beside its config.
    pub async fn serve(&self, mut pooler: Pooler) -> Pooler {
        self.identity().save(pooler.dir(), "ca");
        self.server().save(pooler.dir(), "server");
        pooler.serve().await;
        pooler
    }

    /// Sends SSLRequest, and then trusts only this authority.
    pub async fn connect(&self, port: u16) -> io::Result<TlsStream<TcpStream>> {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.write_all(SSL_REQUEST).await?;
        assert_eq!(socket.read_u8().await?, b'S');
        self.handshake(socket, &[]).await
    }

    pub async fn handshake(&self, socket: TcpStream, alpn: &[&str]) -> io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket).await
    }
}

impl Identity {
    /// Writes `NAME.crt` and `NAME.key`, the latter as privately as libpq demands.
    pub fn save(&self, dir: &Path, name: &str) {
        let key = dir.join(format!("{name}.key"));
        fs::write(dir.join(format!("{name}.crt")), &self.cert).unwrap();
        fs::write(&key, &self.key).unwrap();
        fs::set_permissions(key, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    }

    /// For a mock server.
    pub fn acceptor(&self) -> tokio_rustls::TlsAcceptor {
        let chain = vec![CertificateDer::from_pem_slice(self.cert.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        Arc::new(
            rustls::ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(chain, key)
                .unwrap(),
        )
        .into()
    }
}

impl Pooler {
    /// Runs `sql` by psql in the pooler's folder; `more` is libpq keywords, such as `user=alice`.
    pub async fn psql_with(&self, more: &str, sql: &str) -> Outcome {
        let target = format!("host=127.0.0.1 port={} dbname=app {more}", self.port);
        let mut psql = Command::new(pg_tool("psql"));
        run(psql.args(["-XAtw", &target, "-c", sql]).current_dir(self.dir()).env("HOME", self.dir())).await
    }
}
