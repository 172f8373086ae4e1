//! Opens connections to PostgreSQL: raw ones for the pools, and tokio-postgres ones for the pooler's own SQL.

mod driver;
mod login;
mod pooling;
mod replies;
mod tls;
mod transport;

use std::io;
use std::time::Duration;

pub(crate) use driver::{connect, connect_private, connect_undriven};
pub(crate) use pooling::{Proof, ensure_private_sessions};
pub(crate) use replies::{ask, ask_and_hear};
pub(crate) use transport::Canceller;
use transport::{Encryption, Endpoint};

use crate::config::{Host, ServerUrl, SslMode};
use crate::postgres::net::Stream;
use crate::postgres::net::tls::FileError;
use crate::protocol::wire::{Malformed, SqlState};

/// How the pooler's own connections show in `pg_stat_activity`, unless the URL says otherwise.
const APPLICATION_NAME: &str = "landlord";

/// What to do about a URL that leads to a transaction pooler.
pub(crate) const POOLER_ADVICE: &str = "Use the address of PostgreSQL itself (on Neon, the host without \"-pooler\"), or of PgBouncer in session mode.";

/// A connection that is logged in and idle.
pub(crate) struct Dialed {
    pub(crate) stream: Stream,
    /// The ParameterStatus values of the greeting, under the server's spelling of their names.
    pub(crate) parameters: Vec<(String, String)>,
    pub(crate) canceller: Canceller,
    /// The process id in the cancel key.
    key_pid: i32,
}

/// Why a server could not be used. The text names hosts and roles: it is for the log, not for clients.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("{0}")]
    Io(io::Error),
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("the server refused: {message} ({code})")]
    Refused { code: String, message: String },
    #[error("the server broke the protocol: {0}")]
    Protocol(String),
    /// The URL and the server do not agree on how to log in.
    #[error("{0}")]
    Unusable(String),
    #[error("the server is a standby")]
    Standby,
    #[error("the URL leads to a transaction pooler, where no session state holds. {POOLER_ADVICE}")]
    TransactionPooler,
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<FileError> for DialError {
    fn from(error: FileError) -> Self {
        Self::Unusable(error.to_string())
    }
}

impl From<Malformed> for DialError {
    fn from(error: Malformed) -> Self {
        Self::Protocol(error.to_string())
    }
}

impl DialError {
    /// Whether the same URL may work later with nothing reconfigured: the server is down, starting or full.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Io(_) | Self::Timeout(_) | Self::Standby => true,
            Self::Refused { code, .. } => ["08", "53", "57"].iter().any(|class| code.starts_with(class)),
            Self::Tls(_) | Self::Protocol(_) | Self::Unusable(_) | Self::TransactionPooler => false,
        }
    }
}

/// Logs in to the URL's host or, if it lists several, to the first that is not a standby.
pub(crate) async fn dial(url: &ServerUrl) -> Result<Dialed, DialError> {
    Box::pin(first_usable::<Dialed>(url)).await
}

/// A raw connection for the pool's own queries. Unlike tokio-postgres, it can log in with a direct user's verifier.
pub(crate) async fn dial_internal(url: &ServerUrl) -> Result<Stream, DialError> {
    let application_name = url.application_name.clone().or_else(|| Some(APPLICATION_NAME.to_owned()));
    Ok(dial(&ServerUrl { application_name, ..url.clone() }).await?.stream)
}

/// A kind of connection that can be made of an open socket.
trait Session: Sized {
    fn log_in(
        url: &ServerUrl,
        stream: Stream,
        endpoint: Endpoint,
    ) -> impl Future<Output = Result<Self, DialError>> + Send;

    fn parameter(&self, name: &str) -> Option<&str>;
}

async fn first_usable<S: Session>(url: &ServerUrl) -> Result<S, DialError> {
    let mut failure = None;
    for host in &url.hosts {
        let error = match tokio::time::timeout(url.connect_timeout, reach::<S>(url, host)).await {
            Ok(Ok(session)) if url.hosts.len() > 1 && session.parameter("in_hot_standby") == Some("on") => {
                DialError::Standby
            }
            Ok(Ok(session)) => return Ok(session),
            Ok(Err(error)) => error,
            Err(_) => DialError::Timeout(url.connect_timeout),
        };
        // A wrong password at one host says more than silence at the next.
        failure = failure.filter(|earlier: &DialError| !earlier.is_transient()).or(Some(error));
    }
    Err(failure.unwrap_or_else(|| DialError::Unusable("the URL names no host".into())))
}

/// Connects as libpq does under each `sslmode`: `allow` and `prefer` try the other way if the first is turned down.
async fn reach<S: Session>(url: &ServerUrl, host: &Host) -> Result<S, DialError> {
    let (first, second) = match (host, url.ssl_mode) {
        (Host::Unix { .. }, _) | (_, SslMode::Disable) => (Encryption::Off, None),
        (_, SslMode::Allow) => (Encryption::Off, Some(Encryption::Required)),
        (_, SslMode::Prefer) => (Encryption::IfOffered, Some(Encryption::Off)),
        (_, SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull) => (Encryption::Required, None),
    };
    let attempt = async |encryption| {
        let (stream, endpoint) = transport::open(url, host, encryption).await?;
        S::log_in(url, stream, endpoint).await
    };
    let error = match attempt(first).await {
        Ok(session) => return Ok(session),
        Err(error) => error,
    };
    let turned_down = match &error {
        DialError::Refused { code, .. } => code == SqlState::INVALID_AUTHORIZATION.0,
        // Whoever names an authority does not want plain text with a server that fails the check.
        DialError::Tls(_) => url.ssl_root_cert.is_none(),
        _ => false,
    };
    match second.filter(|_| turned_down) {
        Some(encryption) => attempt(encryption).await.map_err(|_| error),
        None => Err(error),
    }
}
