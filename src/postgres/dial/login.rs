//! Logs in to a server by SCRAM, MD5, password or trust.

use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;

use super::replies::{self, Replies};
use super::{Canceller, DialError, Dialed, Endpoint};
use crate::config::{AuthMethod, ChannelBinding, ServerUrl};
use crate::postgres::net::Stream;
use crate::protocol::auth::{PassThrough, Verifier};
use crate::protocol::wire::Malformed;
use crate::protocol::wire::read::Reader;

const TRUNCATED: Malformed = Malformed("a message is cut short");

/// Its client can send nothing while a cancel is on its way.
const LONGEST_CANCEL: Duration = Duration::from_secs(60);

const OK: i32 = 0;
const CLEARTEXT: i32 = 3;
const MD5: i32 = 5;
const SASL: i32 = 10;
const SASL_CONTINUE: i32 = 11;
const SASL_FINAL: i32 = 12;

impl Dialed {
    pub(super) async fn log_in(
        url: &ServerUrl,
        stream: Stream,
        endpoint: Endpoint,
    ) -> Result<Self, DialError> {
        let mut server = Exchange { stream, replies: Replies::new() };
        let given = [
            ("user", Some(&url.user)),
            ("database", Some(&url.database)),
            ("application_name", url.application_name.as_ref()),
            ("client_encoding", url.client_encoding.as_ref()),
            ("options", url.options.as_ref()),
        ];
        let given = given.into_iter().filter_map(|(name, value)| Some((name, value?.as_str())));
        let given: Vec<_> = given.collect();
        server.send(|out| frontend::startup_message(given, out)).await?;
        server.authenticate(url).await?;

        let (mut parameters, mut key) = (Vec::new(), None);
        loop {
            let (tag, body) = server.replies.next(&mut server.stream).await?;
            let mut body = Reader(&body);
            let mut text = || body.cstr().map(replies::text);
            match tag {
                b'S' => parameters.push(text().zip(text()).ok_or(TRUNCATED)?),
                b'K' => key = body.i32().zip(body.i32()),
                b'Z' if !server.replies.has_more() => break,
                // Only a server that is closing the connection has more to say at this point.
                b'Z' => return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
                _ => return Err(Malformed("unexpected message in the greeting").into()),
            }
        }
        let (pid, secret) = key.ok_or(Malformed("no cancel key in the greeting"))?;
        let canceller = Canceller::new(endpoint, pid, secret, url.connect_timeout.min(LONGEST_CANCEL));
        Ok(Self { stream: server.stream, parameters, canceller, key_pid: pid })
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }
}

/// Whether SCRAM is tied to the server's certificate and, if not, which side is the reason.
enum Binding {
    Bound(Vec<u8>),
    NotOffered,
    Impossible,
}

struct Exchange {
    stream: Stream,
    replies: Replies,
}

impl Exchange {
    async fn authenticate(&mut self, url: &ServerUrl) -> Result<(), DialError> {
        let (method, body) = self.request().await?;
        let name = match method {
            OK => AuthMethod::None,
            CLEARTEXT => AuthMethod::Password,
            MD5 => AuthMethod::Md5,
            SASL => AuthMethod::Scram,
            _ => return Err(unsupported()),
        };
        if url.forbidden_auth.contains(&name) {
            let cause =
                format!("the server's login method is {name}, which the URL's require_auth rules out");
            return Err(DialError::Unusable(cause));
        }
        if method != SASL && url.channel_binding == ChannelBinding::Require {
            return Err(unbound());
        }
        match method {
            OK => return Ok(()),
            CLEARTEXT => {
                let password = password(url)?;
                self.send(|out| frontend::password_message(password, out)).await?;
            }
            MD5 => {
                let hash =
                    md5_hash(url.user.as_bytes(), password(url)?, *body.first_chunk().ok_or(TRUNCATED)?);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            _ => self.scram(url, &body).await?,
        }
        self.expect(OK).await.map(drop)
    }

    async fn scram(&mut self, url: &ServerUrl, offers: &[u8]) -> Result<(), DialError> {
        let offered = |name: &str| offers.split(|&byte| byte == 0).any(|offer| offer == name.as_bytes());
        let hash = self.stream.peer_certificate().and_then(|certificate| certificate.end_point_hash());
        let binding = match hash.filter(|_| url.channel_binding != ChannelBinding::Disable) {
            Some(hash) if offered(SCRAM_SHA_256_PLUS) => Binding::Bound(hash),
            _ if url.channel_binding == ChannelBinding::Require => return Err(unbound()),
            _ if !offered(SCRAM_SHA_256) => return Err(unsupported()),
            Some(_) => Binding::NotOffered,
            None => Binding::Impossible,
        };
        match verifier(url) {
            Some(verifier) => self.scram_by_keys(verifier, binding).await,
            None => self.scram_by_password(password(url)?, binding).await,
        }
    }

    async fn scram_by_keys(&mut self, verifier: Verifier, binding: Binding) -> Result<(), DialError> {
        let (mechanism, header, hash) = match &binding {
            Binding::Bound(hash) => (SCRAM_SHA_256_PLUS, "p=tls-server-end-point,,", &hash[..]),
            Binding::NotOffered => (SCRAM_SHA_256, "y,,", &[][..]),
            Binding::Impossible => (SCRAM_SHA_256, "n,,", &[][..]),
        };
        let (mut scram, first) = PassThrough::begin(verifier, header, hash).ok_or_else(|| {
            DialError::Unusable(
                "a verifier serves as a password only after its direct user has logged in".into(),
            )
        })?;
        self.send(|out| frontend::sasl_initial_response(mechanism, first.as_bytes(), out)).await?;
        let last = scram.answer(&self.expect(SASL_CONTINUE).await?).ok_or_else(|| {
            DialError::Unusable(
                "the server holds another verifier for this role; copy it from pg_authid".into(),
            )
        })?;
        self.send(|out| frontend::sasl_response(last.as_bytes(), out)).await?;
        Ok(scram.finish(&self.expect(SASL_FINAL).await?)?)
    }

    async fn scram_by_password(&mut self, password: &[u8], binding: Binding) -> Result<(), DialError> {
        let (mechanism, binding) = match binding {
            Binding::Bound(hash) => (SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash)),
            Binding::NotOffered => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
            Binding::Impossible => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
        };
        let broken = |error: io::Error| DialError::Protocol(error.to_string());
        let mut scram = ScramSha256::new(password, binding);
        self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;

        // The library caps the iteration count; the derivation is still too slow for a worker thread.
        let challenge = self.expect(SASL_CONTINUE).await?;
        let derived = tokio::task::spawn_blocking(move || scram.update(&challenge).map(|()| scram));
        let mut scram = derived.await.map_err(io::Error::other)?.map_err(broken)?;
        self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        scram.finish(&self.expect(SASL_FINAL).await?).map_err(broken)
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> io::Result<()> {
        let mut out = BytesMut::new();
        write(&mut out)?;
        self.stream.send(&out).await
    }

    /// Insists on each step, so that a server cannot skip the proof that it knows the password.
    async fn expect(&mut self, step: i32) -> Result<BytesMut, DialError> {
        match self.request().await? {
            (code, body) if code == step => Ok(body),
            _ => Err(Malformed("authentication steps out of order").into()),
        }
    }

    async fn request(&mut self) -> Result<(i32, BytesMut), DialError> {
        match self.replies.next(&mut self.stream).await? {
            (b'R', mut body) if body.len() >= 4 => Ok((body.get_i32(), body)),
            _ => Err(Malformed("expected an authentication request").into()),
        }
    }
}

fn verifier(url: &ServerUrl) -> Option<Verifier> {
    Verifier::parse(url.password.as_ref()?.expose())
}

fn password(url: &ServerUrl) -> Result<&[u8], DialError> {
    if verifier(url).is_some() {
        return Err(DialError::Unusable(
            "the password is a SCRAM verifier, but the server does not use SCRAM".into(),
        ));
    }
    let missing =
        || DialError::Unusable(format!("the server wants a password for {:?}; none is set", url.user));
    Ok(url.password.as_ref().ok_or_else(missing)?.expose().as_bytes())
}

fn unbound() -> DialError {
    DialError::Unusable("the URL has channel_binding=require, but the server offers no SCRAM over TLS".into())
}

fn unsupported() -> DialError {
    DialError::Unusable(
        "the server wants a login method other than scram-sha-256, md5, password or trust".into(),
    )
}
