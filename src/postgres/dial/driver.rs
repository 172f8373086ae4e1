//! Puts tokio-postgres on a socket that we opened, so that the pooler's own SQL obeys the same URL as its pools.

use std::convert::Infallible;
use std::error::Error;
use std::future::{Ready, ready};
use std::io;

use tokio_postgres::config::{self, SslMode, SslNegotiation};
use tokio_postgres::tls::{self, TlsConnect, TlsStream};
use tokio_postgres::{Client, Config};

use super::{APPLICATION_NAME, DialError, Endpoint, Session, ensure_private_sessions, first_usable};
use crate::config::{ChannelBinding, ServerUrl};
use crate::postgres::net::Stream;

type Connection = tokio_postgres::Connection<Stream, Stream>;

/// A client whose connection runs in a task of its own until the client is dropped.
pub(crate) async fn connect(url: &ServerUrl) -> Result<Client, DialError> {
    let (client, connection) = connect_undriven(url).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// For a caller that relies on session state, such as a setting or an advisory lock.
pub(crate) async fn connect_private(url: &ServerUrl) -> Result<Client, DialError> {
    Box::pin(ensure_private_sessions(url)).await?;
    connect(url).await
}

/// For a caller that polls the connection itself, to receive notifications or notices.
pub(crate) async fn connect_undriven(url: &ServerUrl) -> Result<(Client, Connection), DialError> {
    Box::pin(first_usable::<(Client, Connection)>(url)).await
}

impl Session for (Client, Connection) {
    async fn log_in(url: &ServerUrl, stream: Stream, _: Endpoint) -> Result<Self, DialError> {
        let mut config = Config::new();
        config.user(&url.user).dbname(&url.database);
        config.application_name(url.application_name.as_deref().unwrap_or(APPLICATION_NAME));
        if let Some(password) = &url.password {
            config.password(password.expose());
        }
        if let Some(options) = &url.options {
            config.options(options);
        }
        config.channel_binding(match url.channel_binding {
            ChannelBinding::Disable => config::ChannelBinding::Disable,
            ChannelBinding::Prefer => config::ChannelBinding::Prefer,
            ChannelBinding::Require => config::ChannelBinding::Require,
        });
        // In these two modes the driver sends no TLS request of its own.
        match stream.is_tls() {
            true => config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct),
            false => config.ssl_mode(SslMode::Disable),
        };
        config.connect_raw(stream, Negotiated).await.map_err(classify)
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.1.parameter(name)
    }
}

fn classify(error: tokio_postgres::Error) -> DialError {
    if let Some(refusal) = error.as_db_error() {
        return DialError::Refused { code: refusal.code().code().into(), message: refusal.message().into() };
    }
    let text = crate::util::with_causes(&error);
    if error.is_closed() || error.source().is_some_and(|cause| cause.is::<io::Error>()) {
        DialError::Io(io::Error::other(text))
    } else {
        DialError::Unusable(text)
    }
}

/// Hands the driver a stream whose TLS is already in place.
struct Negotiated;

impl TlsConnect<Stream> for Negotiated {
    type Stream = Stream;
    type Error = Infallible;
    type Future = Ready<Result<Stream, Infallible>>;

    fn connect(self, stream: Stream) -> Self::Future {
        ready(Ok(stream))
    }
}

impl TlsStream for Stream {
    fn channel_binding(&self) -> tls::ChannelBinding {
        let hash = self.peer_certificate().and_then(|certificate| certificate.end_point_hash());
        hash.map_or_else(tls::ChannelBinding::none, tls::ChannelBinding::tls_server_end_point)
    }
}
