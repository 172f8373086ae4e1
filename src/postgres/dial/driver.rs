//! Puts tokio-postgres on a connection that we logged in, so that the pooler's own SQL obeys the same URL as its pools.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::NoTlsStream;
use tokio_postgres::{Client, Config, NoTls};

use super::{DialError, Dialed, dial, ensure_private_sessions, for_own_use, timers};
use crate::config::ServerUrl;
use crate::postgres::net::Stream;
use crate::protocol::wire::{Status, to_client};

type Connection = tokio_postgres::Connection<LoggedIn, NoTlsStream>;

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
    let url = Box::new(ServerUrl { tcp: timers::patient(url.tcp), ..for_own_use(url) });
    let stream = LoggedIn::new(dial(&url).await?);
    let mut config = Config::new();
    config.user(&url.user).ssl_mode(SslMode::Disable);
    let connected = Box::pin(config.connect_raw(stream, NoTls)).await;
    connected.map_err(|error| DialError::Protocol(crate::util::with_causes(&error)))
}

/// Drops the driver's startup packet, answers it with the greeting that the server gave us, and then passes all on.
pub(crate) struct LoggedIn {
    stream: Stream,
    /// What the driver has yet to read of the greeting.
    greeting: BytesMut,
}

impl LoggedIn {
    fn new(Dialed { stream, parameters, .. }: Dialed) -> Self {
        const AUTHENTICATION_OK: &[u8] = b"R\0\0\0\x08\0\0\0\0";
        let mut greeting = BytesMut::new();
        greeting.put_slice(AUTHENTICATION_OK);
        for (name, value) in &parameters {
            to_client::parameter_status(&mut greeting, name, value);
        }
        to_client::ready(&mut greeting, Status::Idle);
        Self { stream, greeting }
    }
}

impl AsyncRead for LoggedIn {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.greeting.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let count = self.greeting.len().min(buf.remaining());
        buf.put_slice(&self.greeting.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LoggedIn {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        match self.greeting.is_empty() {
            true => Pin::new(&mut self.stream).poll_write(cx, buf),
            false => Poll::Ready(Ok(buf.len())),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
