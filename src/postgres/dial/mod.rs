//! Opens connections to PostgreSQL: raw ones for the pools, and tokio-postgres ones for the pooler's own SQL.

mod addresses;
mod driver;
mod login;
mod password;
mod pooling;
mod replies;
mod timers;
mod tls;
mod transport;

use std::io;
use std::time::Duration;

use addresses::Address;
pub(crate) use addresses::resolve;
pub(crate) use driver::{connect, connect_private, connect_undriven};
use password::Freshness;
pub(crate) use password::current_password;
pub(crate) use pooling::{Proof, ensure_private_sessions};
use rand::seq::SliceRandom;
pub(crate) use replies::{ask, ask_and_hear, ask_until_error};
pub(crate) use timers::default_user_timeout;
use tokio::time::timeout;
pub(crate) use transport::{Canceller, is_silent};
use transport::{Encryption, Endpoint};

use crate::config::{Host, Secret, ServerUrl, SslMode, TargetSession};
use crate::postgres::net::Stream;
use crate::postgres::net::tls::FileError;
use crate::protocol::wire::{Malformed, SqlState, read};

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
    pub(crate) key_pid: i32,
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
    Refused {
        code: String,
        message: String,
        /// The function of PostgreSQL's that raised it, which unlike the message is never translated.
        routine: String,
    },
    #[error("the server broke the protocol: {0}")]
    Protocol(String),
    /// The URL and the server do not agree on how to log in.
    #[error("{0}")]
    Unusable(String),
    /// It is not what `target_session_attrs` asks for.
    #[error("the server is {0}")]
    Unsuited(&'static str),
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
        if error.is_transient { io::Error::other(error).into() } else { Self::Unusable(error.to_string()) }
    }
}

impl From<Malformed> for DialError {
    fn from(error: Malformed) -> Self {
        Self::Protocol(error.to_string())
    }
}

impl DialError {
    /// From the body of an ErrorResponse.
    pub(crate) fn refused(body: &[u8]) -> Self {
        let field = |kind| replies::text(read::field(body, kind));
        Self::Refused { code: field(b'C'), message: field(b'M'), routine: field(b'R') }
    }

    /// Whether the same URL may work later with nothing reconfigured: the server is down, starting or full.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Io(_) | Self::Timeout(_) | Self::Unsuited(_) => true,
            Self::Refused { code, .. } => ["08", "53", "57"].iter().any(|class| code.starts_with(class)),
            Self::Tls(_) | Self::Protocol(_) | Self::Unusable(_) | Self::TransactionPooler => false,
        }
    }

    /// Whether PostgreSQL, or the role or database in it, allows no more connections.
    pub(crate) fn is_full(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code == SqlState::TOO_MANY_CONNECTIONS.0)
    }

    /// Whether the server did not accept who we say we are.
    pub(crate) fn is_unauthorized(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code.starts_with("28"))
    }

    /// Whether the role itself is the reason: it may not log in, is gone, or has used up its connections.
    pub(crate) fn is_about_role(&self) -> bool {
        matches!(self, Self::Refused { routine, .. } if routine == "InitializeSessionUserId")
    }

    pub(crate) fn is_about_database(&self) -> bool {
        matches!(self, Self::Refused { routine, .. } if routine == "CheckMyDatabase")
    }

    /// The one that says more: a wrong password at one address does, beside silence at the next.
    fn or_clearer(self, earlier: Option<Self>) -> Self {
        let rank = |error: &Self| (!error.is_transient(), !matches!(error, Self::Io(_) | Self::Timeout(_)));
        earlier.filter(|earlier| rank(earlier) >= rank(&self)).unwrap_or(self)
    }
}

/// Fails unless such a session is what `target` asks for.
pub(crate) fn check_target(
    target: TargetSession,
    is_standby: bool,
    is_read_only: bool,
) -> Result<(), DialError> {
    match (is_standby, is_read_only) {
        _ if target.accepts(is_standby, is_read_only) => Ok(()),
        (true, _) => Err(DialError::Unsuited("a standby")),
        (_, true) => Err(DialError::Unsuited("a read-only primary")),
        _ => Err(DialError::Unsuited("a primary")),
    }
}

/// Logs in to the first of the URL's hosts that is what the URL asks for.
pub(crate) async fn dial(url: &ServerUrl) -> Result<Dialed, DialError> {
    if url.target == TargetSession::PreferStandby
        && let Ok(dialed) = Box::pin(first_usable(url, TargetSession::Standby)).await
    {
        return Ok(dialed);
    }
    Box::pin(first_usable(url, url.wanted())).await
}

/// A raw connection for the pool's own queries.
pub(crate) async fn dial_internal(url: &ServerUrl) -> Result<Stream, DialError> {
    Ok(dial(&Box::new(for_own_use(url))).await?.stream)
}

fn for_own_use(url: &ServerUrl) -> ServerUrl {
    let application_name = url.application_name.clone().or_else(|| Some(APPLICATION_NAME.to_owned()));
    ServerUrl { application_name, client_encoding: Some("UTF8".into()), ..url.clone() }
}

async fn first_usable(url: &ServerUrl, target: TargetSession) -> Result<Dialed, DialError> {
    let mut failure = None;
    for host in &url.hosts {
        match reach(url, host, target).await {
            Ok(dialed) => return Ok(dialed),
            Err(error) => failure = Some(error.or_clearer(failure)),
        }
    }
    Err(failure.unwrap_or_else(|| DialError::Unusable("the URL names no host".into())))
}

/// A password from a file or a command may have expired early, so one that is refused is fetched once more.
async fn reach(url: &ServerUrl, host: &Host, target: TargetSession) -> Result<Dialed, DialError> {
    let with = |password: &Option<Secret>| ServerUrl { password: password.clone(), target, ..url.clone() };
    let first = password::find(url, host, Freshness::WithinLifetime).await?;
    match Box::pin(any_address(&with(&first), host)).await {
        Err(error) if error.is_unauthorized() => match password::find(url, host, Freshness::Renewed).await? {
            renewed if renewed != first => Box::pin(any_address(&with(&renewed), host)).await,
            _ => Err(error),
        },
        outcome => outcome,
    }
}

/// As in libpq, each address has a `connect_timeout` of its own.
async fn any_address(url: &ServerUrl, host: &Host) -> Result<Dialed, DialError> {
    let too_slow = || DialError::Timeout(url.connect_timeout);
    let mut found = timeout(url.connect_timeout, resolve(host)).await.map_err(|_| too_slow())??;
    if url.shuffles_addresses {
        found.shuffle(&mut rand::rng());
    }
    addresses::race(found, |address| async move {
        let dialed = timeout(url.connect_timeout, negotiate(url, host, &address)).await;
        let dialed = dialed.map_err(|_| too_slow())??;
        // PostgreSQL reports these from version 14 on.
        let is_on = |name| dialed.parameter(name).map(|value| value == "on");
        if let Some(is_standby) = is_on("in_hot_standby") {
            check_target(url.target, is_standby, is_on("default_transaction_read_only") == Some(true))?;
        }
        Ok(dialed)
    })
    .await
}

/// Connects as libpq does under each `sslmode`: `allow` and `prefer` try the other way if the first is turned down.
async fn negotiate(url: &ServerUrl, host: &Host, address: &Address) -> Result<Dialed, DialError> {
    let (first, second) = match (host, url.ssl_mode) {
        (Host::Unix { .. }, _) | (_, SslMode::Disable) => (Encryption::Off, None),
        (_, SslMode::Allow) => (Encryption::Off, Some(Encryption::Required)),
        (_, SslMode::Prefer) => (Encryption::IfOffered, Some(Encryption::Off)),
        (_, SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull) => (Encryption::Required, None),
    };
    let attempt = |encryption| async move {
        let (stream, endpoint) = transport::open(url, host, address, encryption).await?;
        Dialed::log_in(url, stream, endpoint).await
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
