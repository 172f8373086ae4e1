//! Has a client prove that it is the user it named: by certificate, token or SCRAM.

use std::sync::Arc;

use super::Failure;
use super::channel::{Channel, Step};
use crate::config::hba::Method;
use crate::config::tenancy::User;
use crate::protocol::auth::scram;
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::{Malformed, PgError, SqlState};
use crate::proxy::auth::{Authenticator, Claim, Cost, Grant, Sources};

/// PostgreSQL's own limit.
const MAX_SASL_MESSAGE: usize = 1024;
/// Web servers allow about half of this for a header that carries one.
const MAX_TOKEN: usize = 16 * 1024;

pub(super) struct Proven<'n> {
    pub(super) user: Arc<User>,
    pub(super) listed: bool,
    /// The `acme` of `web.acme`.
    pub(super) chosen: Option<&'n str>,
    pub(super) grant: Option<Grant>,
}

pub(super) async fn identity<'n>(
    auth: &Authenticator,
    sources: &Sources,
    channel: &mut Channel<'_>,
    mut claim: Claim<'n>,
    database: &str,
) -> Result<Proven<'n>, Failure> {
    let mut grant = None;
    let method = claim.required_method(sources, database, channel.stream()?.is_tls());
    let certificate = claim.user.as_ref().and_then(|user| user.certificate.as_deref());
    let is_certified = certificate.is_some_and(|name| has_certificate(channel, name));
    match (method, claim.user.as_ref().is_some_and(|user| user.token)) {
        (Some(Method::Reject), _) => return Err(against_rules(claim.name, database).into()),
        (Some(Method::Certificate), false) if is_certified => {}
        (Some(Method::Certificate), _) => {
            return Err(against_rules(claim.name, database)
                .with_detail("It needs the user's client certificate.")
                .into());
        }
        (_, true) => grant = Some(Box::pin(by_token(auth, sources, channel, claim.name)).await?),
        (None, false) if is_certified => {}
        _ => by_password(auth, sources, channel, &mut claim).await?,
    }
    let user = claim.user.ok_or_else(|| failed(claim.name))?;
    Ok(Proven { user, listed: claim.listed, chosen: claim.chosen, grant })
}

/// The TLS handshake has checked the chain already.
fn has_certificate(channel: &mut Channel<'_>, name: &str) -> bool {
    let certificate = channel.stream().ok().and_then(|stream| stream.peer_certificate());
    certificate.is_some_and(|certificate| certificate.common_name() == Some(name))
}

/// An unknown user goes through the same exchange as a known one, and fails at the same point.
async fn by_password(
    auth: &Authenticator,
    sources: &Sources,
    channel: &mut Channel<'_>,
    claim: &mut Claim<'_>,
) -> Result<(), Failure> {
    let is_tls = channel.stream()?.is_tls();
    let binding =
        sources.acceptor.as_ref().filter(|_| is_tls).and_then(|acceptor| acceptor.binding.as_deref());
    channel.say(Step::Sasl, scram::mechanisms(binding));

    let initial = channel.answer(MAX_SASL_MESSAGE).await?;
    let mut reader = Reader(&initial);
    let (Some(mechanism), Some(first), []) = (reader.cstr(), reader.value(), reader.0) else {
        return Err(Malformed("malformed SASL response").into());
    };
    let late;
    let first = match first {
        Some(first) => first,
        // A client may name the mechanism alone, and wait for an empty challenge.
        None => {
            channel.say(Step::SaslContinue, &[]);
            late = channel.answer(MAX_SASL_MESSAGE).await?;
            &late
        }
    };
    let passwords = auth.passwords(sources, claim).await?;
    let challenge = scram::Challenge::new(mechanism, first, binding, &passwords.salt)?;
    channel.say(Step::SaslContinue, challenge.message().as_bytes());

    let proof = challenge.answered(&channel.answer(MAX_SASL_MESSAGE).await?)?;
    let signature = auth.check(claim, &passwords, &proof).await;
    let signature = signature.ok_or_else(|| Failure::Refused(failed(claim.name), Some(claim.doubt)))?;
    channel.say(Step::SaslFinal, signature.as_bytes());
    Ok(())
}

async fn by_token(
    auth: &Authenticator,
    sources: &Sources,
    channel: &mut Channel<'_>,
    name: &str,
) -> Result<Grant, Failure> {
    // Refused before asking, so that the token never travels in the clear.
    if !channel.stream()?.is_tls() {
        return Err(tls_required("tokens are accepted only over TLS").into());
    }
    let tokens = sources.tokens.as_ref().ok_or_else(|| failed(name))?;
    channel.say(Step::Cleartext, &[]);
    let answer = channel.answer(MAX_TOKEN).await?;
    let token = Reader(&answer).cstr().ok_or(Malformed("malformed password message"))?;
    auth.limiter.turn(Cost::Signature).await;
    Ok(tokens.verify(token).await.map_err(|rejection| failed(name).with_detail(rejection.to_string()))?)
}

fn against_rules(name: &str, database: &str) -> PgError {
    let message =
        format!("auth.rules do not let user \"{name}\" into database \"{database}\" on this connection");
    PgError::new(SqlState::INVALID_AUTHORIZATION, message)
}

fn failed(name: &str) -> PgError {
    PgError::new(SqlState::INVALID_PASSWORD, format!("password authentication failed for user \"{name}\""))
}

pub(super) fn tls_required(message: &str) -> PgError {
    PgError::new(SqlState::INVALID_AUTHORIZATION, message)
        .with_hint("Connect with sslmode=require or stricter.")
}
