//! The keys that sign tokens: from a file of JWKS or PEM, or fetched from a JWKS URL.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use tokio::sync::Mutex;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::SetupError;
use crate::config::JwtKeys;
use crate::postgres::net::tls::{self, FileError};

const MAX_KEYS: usize = 100;
const MAX_DOCUMENT: u64 = 1024 * 1024;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// Anyone can send a token with an unknown key id, and that must not let them hammer the issuer.
const MIN_FETCH_GAP: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum KeysError {
    #[error(transparent)]
    Fetch(#[from] ureq::Error),
    #[error("status {0}; redirects are not followed")]
    Status(ureq::http::StatusCode),
    #[error("a PEM block is not an RSA, EC or Ed25519 public key")]
    NotPublicKey,
    #[error("line {0}: expected a JWKS, {{\"keys\": […]}}, or PEM public keys")]
    NotJwks(usize),
    #[error("it holds more than {MAX_KEYS} keys")]
    TooMany,
}

pub(super) struct PublicKey {
    pub(super) key: DecodingKey,
    id: Option<String>,
    /// The one algorithm that the key is for, if it says.
    algorithm: Option<String>,
}

impl PublicKey {
    pub(super) fn may_have_signed(&self, algorithm: Algorithm, id: Option<&str>) -> bool {
        self.id.as_deref().zip(id).is_none_or(|(ours, theirs)| ours == theirs)
            && self.algorithm.as_ref().is_none_or(|name| name.parse() == Ok(algorithm))
    }
}

pub(super) struct KeyRing {
    keys: Arc<ArcSwap<Vec<PublicKey>>>,
    remote: Option<Remote>,
}

#[derive(Clone)]
struct Remote {
    url: Uri,
    agent: Agent,
    /// Locked for the whole of a fetch, so that logins which need it wait for the same one.
    last: Arc<Mutex<Option<Fetch>>>,
}

#[derive(Clone, Copy)]
struct Fetch {
    ended: Instant,
    succeeded: bool,
}

impl KeyRing {
    /// Keys fetched for `previous` stay if the URL is the same, so a reload does not depend on the issuer.
    pub(super) fn load(source: &JwtKeys, previous: Option<&Self>) -> Result<Self, SetupError> {
        let (url, authority) = match source {
            JwtKeys::Url { url, ca } => (url.parse().map_err(|_| SetupError::JwksUrl)?, ca.as_deref()),
            JwtKeys::File(path) => {
                let keys = read_file(&tls::read_text(path)?).map_err(|cause| FileError::new(path, cause))?;
                return Ok(Self { keys: Arc::new(ArcSwap::from_pointee(keys)), remote: None });
            }
        };
        let same = previous.filter(|old| old.remote.as_ref().is_some_and(|remote| remote.url == url));
        let remote = Remote { agent: agent(&url, authority)?, url, last: Arc::default() };
        Ok(Self { keys: same.map(|old| old.keys.clone()).unwrap_or_default(), remote: Some(remote) })
    }

    /// The keys, fetched again first if `id` is not among them: the issuer may just have added it.
    pub(super) async fn holding(&self, id: Option<&str>) -> Arc<Vec<PublicKey>> {
        if !self.keys.load().iter().any(|key| id.is_none() || key.id.is_none() || key.id.as_deref() == id) {
            self.keep_fresh(MIN_FETCH_GAP).await;
        }
        self.keys.load_full()
    }

    /// Fetches the keys if they are older than `age`. While the issuer is down the last ones stay.
    pub(super) async fn keep_fresh(&self, age: Duration) {
        let Some(remote) = self.remote.clone() else { return };
        let mut last = remote.last.clone().lock_owned().await;
        let gap = |fetch: Fetch| if fetch.succeeded { age } else { age.min(MIN_FETCH_GAP) };
        if last.is_some_and(|fetch| fetch.ended.elapsed() < gap(fetch)) {
            return;
        }
        // The thread owns the lock and stores the result, so a login that gives up loses neither.
        let keys = self.keys.clone();
        let fetch = move || {
            let fetched = remote.fetch().map(|fetched| keys.store(fetched.into()));
            *last = Some(Fetch { ended: Instant::now(), succeeded: fetched.is_ok() });
            if let Err(error) = fetched {
                tracing::warn!(
                    host = remote.url.host(),
                    error = error.to_string(),
                    "could not fetch the token keys"
                );
            }
        };
        let _ = tokio::task::spawn_blocking(fetch).await;
    }
}

impl Remote {
    fn fetch(&self) -> Result<Vec<PublicKey>, KeysError> {
        let mut response = self.agent.get(&self.url).call()?;
        if !response.status().is_success() {
            return Err(KeysError::Status(response.status()));
        }
        let text = response.body_mut().with_config().limit(MAX_DOCUMENT).read_to_string();
        // A shared secret at a URL is known to whoever can read the URL.
        let is_public = |key: &Jwk| !matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
        read_jwks(&text?, is_public)
    }
}

fn agent(url: &Uri, authority: Option<&Path>) -> Result<Agent, SetupError> {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    let roots = match (url.scheme_str(), authority) {
        (Some("https"), Some(path)) => tls::read_certificates(path)?,
        (Some("https"), None) => tls::system_certificates().to_vec(),
        (Some("http"), _) if is_loopback => Vec::new(),
        _ => return Err(SetupError::JwksUrl),
    };
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(tls::provider())
        .root_certs(RootCerts::new_with_certs(&roots));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(FETCH_TIMEOUT))
        .max_redirects(0)
        .max_idle_connections(0);
    Ok(if is_loopback { config.proxy(None) } else { config }.build().into())
}

fn read_file(text: &str) -> Result<Vec<PublicKey>, KeysError> {
    const BEGIN: &str = "-----BEGIN ";
    if !text.contains(BEGIN) {
        return read_jwks(text, |_| true);
    }
    let read = |block: &str| {
        let pem = format!("{BEGIN}{block}");
        let readers = [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let is_public = block.starts_with("PUBLIC KEY") || block.starts_with("RSA PUBLIC KEY");
        let key = readers.iter().find_map(|read| read(pem.as_bytes()).ok()).filter(|_| is_public);
        Ok(PublicKey { key: key.ok_or(KeysError::NotPublicKey)?, id: None, algorithm: None })
    };
    text.split(BEGIN).skip(1).map(read).collect::<Result<_, KeysError>>().and_then(counted)
}

/// Keys of a kind that we do not know, or that are for encryption, are passed over, as RFC 7517 asks.
fn read_jwks(text: &str, wanted: impl Fn(&Jwk) -> bool) -> Result<Vec<PublicKey>, KeysError> {
    #[derive(serde::Deserialize)]
    struct Set {
        keys: Vec<serde_json::Value>,
    }
    let set: Set = serde_json::from_str(text).map_err(|error| KeysError::NotJwks(error.line()))?;
    let read = |value: serde_json::Value| {
        let algorithm = value.get("alg").and_then(|name| name.as_str()).map(str::to_owned);
        let jwk: Jwk = serde_json::from_value(value).ok().filter(&wanted)?;
        let signs = jwk.common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature);
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|_| signs)?;
        Some(PublicKey { key, id: jwk.common.key_id, algorithm })
    };
    counted(set.keys.into_iter().filter_map(read).collect())
}

/// An empty set is kept: it is how an issuer withdraws its last key.
fn counted(keys: Vec<PublicKey>) -> Result<Vec<PublicKey>, KeysError> {
    if keys.is_empty() {
        tracing::warn!("there is no usable signing key, so every token is refused");
    }
    if keys.len() > MAX_KEYS { Err(KeysError::TooMany) } else { Ok(keys) }
}
