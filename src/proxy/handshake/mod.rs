//! Takes a new connection from its first byte to a client that is known and allowed in.

mod admit;
mod channel;
mod lookup;
mod prove;
mod proxy_header;
pub(crate) mod startup;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;

pub(crate) use self::admit::Admission;
use self::admit::Destination;
use self::channel::{Channel, Step};
pub(crate) use self::startup::Protocol;
use self::startup::{Opening, Startup, violation};
use crate::config::Config;
use crate::config::tenancy::Access;
use crate::postgres::net::{Peer, Stream};
use crate::protocol::wire::{CancelKey, Malformed, PgError, SqlState};
use crate::proxy::auth::Claim;
use crate::proxy::state::State;

/// How long a refused client has to take its error.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) enum Arrival {
    /// The client takes the end of the stream to mean that the cancel has been dealt with.
    Cancel(CancelKey, Stream),
    Console(Login),
    Pooled(Login),
}

/// A client that has proved who it is and has not been greeted yet.
pub(crate) struct Login {
    pub(crate) stream: Stream,
    pub(crate) peer: Peer,
    /// Ends with AuthenticationOk. Unsent, so that it shares a write with the greeting.
    pub(crate) pending: BytesMut,
    /// What the client sent without waiting for the greeting.
    pub(crate) early: BytesMut,
    pub(crate) admission: Admission,
}

/// How a login ends without a client.
enum Failure {
    /// There is no one to tell.
    Gone(io::Error),
    /// The second part is a cause for the log alone.
    Refused(PgError, Option<&'static str>),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Gone(error)
    }
}

impl From<PgError> for Failure {
    fn from(refusal: PgError) -> Self {
        Self::Refused(refusal, None)
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        violation(error.0).into()
    }
}

enum Purpose {
    Cancel(CancelKey),
    Session(Admission),
}

/// `None` if the client left or was refused, in which case it has been told why.
pub(crate) async fn accept(state: &Arc<State>, stream: Stream, mut peer: Peer) -> Option<Arrival> {
    let config = state.published.config();
    let mut pending_login = state.auth.limiter.enter(config.max_pending_logins);
    let mut channel = Channel::new(stream, &state.auth.limiter);
    let mut name = None;
    let outcome = tokio::select! {
        biased;
        outcome = converse(state, &config, &mut channel, &mut peer, &mut name) => outcome,
        () = tokio::time::sleep(config.login_timeout) => {
            let limit = humantime::format_duration(config.login_timeout);
            Err(PgError::new(SqlState::QUERY_CANCELED, format!("the login took over {limit}")).into())
        }
        () = pending_login.evicted() => {
            Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, "too many logins are in progress").into())
        }
    };
    drop(pending_login);
    match outcome {
        Ok(Purpose::Cancel(key)) => return Some(Arrival::Cancel(key, channel.into_parts()?.0)),
        Ok(Purpose::Session(admission)) => return arrive(channel, peer, admission),
        // Port probes and health checks end this way.
        Err(Failure::Gone(error)) if is_hang_up(&error) => tracing::debug!(%peer, "left before logging in"),
        Err(Failure::Gone(error)) => log_refusal(state, peer, name, &error.to_string()),
        Err(Failure::Refused(refusal, cause)) => {
            let told = [Some(refusal.message.as_str()), refusal.detail.as_deref(), cause];
            log_refusal(state, peer, name, &told.into_iter().flatten().collect::<Vec<_>>().join(": "));
            let _ = tokio::time::timeout(REFUSAL_TIMEOUT, channel.refuse(&refusal)).await;
        }
    }
    None
}

/// Leaves the client's true address in `peer` and the login's name in `name` as soon as they are known, for the log of a failure.
async fn converse(
    state: &State,
    config: &Config,
    channel: &mut Channel<'_>,
    peer: &mut Peer,
    name: &mut Option<String>,
) -> Result<Purpose, Failure> {
    let is_balancer =
        peer.ip().is_some_and(|ip| config.proxy_protocol_from.iter().any(|net| net.contains(&ip)));
    let has_header = is_balancer && channel.has_proxy_header().await?;
    if has_header && let Some(client) = channel.proxied_client().await? {
        *peer = Peer::Tcp(client);
    }
    let (peer, sources) = (*peer, state.auth.sources());
    let mut startup: Startup = match channel.open(sources.acceptor.as_ref()).await? {
        Opening::Startup(startup) => startup,
        // Many drivers cancel in the clear even where the session has TLS.
        Opening::Cancel(key) => return Ok(Purpose::Cancel(key)),
        // PostgreSQL reads a second request for encryption as a protocol version.
        Opening::Tls => return Err(startup::unsupported(startup::TLS_REQUEST).into()),
        Opening::Gss => return Err(startup::unsupported(startup::GSS_REQUEST).into()),
    };
    let name = name.insert(std::mem::take(&mut startup.user));
    // Only now, as a cancel or a probe does not depend on who sends it.
    if is_balancer && !has_header {
        return Err(
            violation("a connection from this address must begin with a PROXY protocol header").into()
        );
    }
    if !channel.stream()?.is_tls() && needs_tls(config, peer) {
        return Err(prove::tls_required("this pooler accepts only TLS connections").into());
    }
    channel.negotiate(&startup);
    let looked_up = lookup::login(state, name, peer).await;
    let mut claim = Claim::new(&state.published.directory(), name, peer);
    if !claim.listed && state.catalog.has_rejected_user(name) {
        // Counted as listed, so that the auth query does not stand in for the entry.
        (claim.listed, claim.doubt) = (true, "the user's entry in the catalog is not valid");
    }
    claim.unjudged = looked_up.err().filter(|_| !claim.listed);
    let proven = prove::identity(&state.auth, &sources, channel, claim, &startup.database).await?;
    Ok(Purpose::Session(admit::decide(state, proven, startup).await?))
}

fn needs_tls(config: &Config, peer: Peer) -> bool {
    peer.ip().is_some_and(|address| {
        config
            .tls
            .as_ref()
            .is_some_and(|tls| tls.required || !(address.is_loopback() || config.allow_plaintext))
    })
}

fn arrive(mut channel: Channel<'_>, peer: Peer, admission: Admission) -> Option<Arrival> {
    let Admission { database, user, tenant, .. } = &admission;
    let (name, tenant_name) = (user.name.as_str(), tenant.as_ref().map(|tenant| tenant.name.as_str()));
    match user.access {
        Access::Maintenance => tracing::warn!(user = name, %database, %peer, "maintenance login"),
        _ => tracing::debug!(user = name, tenant = tenant_name, %database, %peer, "login"),
    }
    channel.say(Step::Ok, &[]);
    let (stream, pending, early) = channel.into_parts()?;
    let login = Login { stream, peer, pending, early, admission };
    Some(match login.admission.destination {
        Destination::Console => Arrival::Console(login),
        Destination::Pool => Arrival::Pooled(login),
    })
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

/// A stranger's text is logged quoted, so that it cannot forge a line.
fn log_refusal(state: &State, peer: Peer, name: Option<String>, cause: &str) {
    if let Some(unlogged) = state.auth.limiter.may_log() {
        let unlogged = (unlogged > 0).then_some(unlogged);
        tracing::warn!(user = name.as_deref(), %peer, cause, unlogged, "login refused");
    }
}
