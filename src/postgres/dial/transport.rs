//! Opens a socket to a server, in TLS if asked, and sends cancel requests the same way.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::addresses::{self, Address};
use super::{DialError, timers, tls};
use crate::config::{Host, ServerUrl, SslMode, SslNegotiation};
use crate::postgres::net::{self, Stream};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encryption {
    Off,
    IfOffered,
    Required,
}

/// The very server that a connection reached, whatever its name resolves to later.
pub(super) enum Endpoint {
    Unix(PathBuf),
    Tcp(SocketAddr, Option<Tls>),
}

pub(super) struct Tls {
    connector: TlsConnector,
    name: ServerName<'static>,
    negotiation: SslNegotiation,
}

pub(super) async fn open(
    url: &ServerUrl,
    host: &Host,
    address: &Address,
    encryption: Encryption,
) -> Result<(Stream, Endpoint), DialError> {
    let address = match address {
        Address::Tcp(address) => *address,
        Address::Unix(path) => {
            return Ok((Stream::Unix(UnixStream::connect(path).await?), Endpoint::Unix(path.clone())));
        }
    };
    let host = match host {
        Host::Tcp { host, .. } => host.clone(),
        Host::Unix { .. } => address.ip().to_string(),
    };
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    timers::apply(&socket, url.tcp)?;

    if encryption == Encryption::Off || !agrees_to_tls(&mut socket, url.ssl_negotiation).await? {
        return match encryption {
            Encryption::Required => Err(no_tls()),
            _ => Ok((Stream::Tcp(socket), Endpoint::Tcp(address, None))),
        };
    }
    let tls = Tls {
        connector: tls::connector(url)?,
        // Container names may hold characters that DNS names may not.
        name: ServerName::try_from(host.clone()).or_else(|error| match url.ssl_mode {
            SslMode::VerifyFull => Err(DialError::Tls(format!("{host}: {error}"))),
            _ => Ok(address.ip().into()),
        })?,
        negotiation: url.ssl_negotiation,
    };
    Ok((tls.start(socket).await?, Endpoint::Tcp(address, Some(tls))))
}

/// Whether a host gives no sign of life within `limit`.
///
/// It is sent a request for TLS, which even a server too busy to log anyone in answers. A refusal is a sign too.
pub(crate) async fn is_silent(host: &Host, limit: Duration) -> bool {
    let Ok(Ok(found)) = tokio::time::timeout(limit, addresses::resolve(host)).await else { return false };
    match tokio::time::timeout(limit, addresses::race(found, knock)).await {
        Ok(Err(DialError::Io(error))) => error.kind() == io::ErrorKind::HostUnreachable,
        outcome => outcome.is_err(),
    }
}

async fn knock(address: Address) -> Result<u8, DialError> {
    let endpoint = match address {
        Address::Unix(path) => Endpoint::Unix(path),
        Address::Tcp(address) => Endpoint::Tcp(address, None),
    };
    let (mut stream, mut request) = (endpoint.reopen().await?, BytesMut::new());
    frontend::ssl_request(&mut request);
    stream.send(&request).await?;
    Ok(stream.read_u8().await?)
}

/// Reads one byte and no more, so that nothing sent in the clear can pass for part of the TLS session.
async fn agrees_to_tls(socket: &mut TcpStream, negotiation: SslNegotiation) -> Result<bool, DialError> {
    if negotiation == SslNegotiation::Direct {
        return Ok(true);
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        // The text of this error is unauthenticated, so it is not shown. A server sends one if it cannot fork.
        b'E' => Err(io::Error::other("the server answered the TLS request with an error").into()),
        _ => Err(DialError::Protocol("its answer to the TLS request is not PostgreSQL's".into())),
    }
}

fn no_tls() -> DialError {
    DialError::Unusable("the server does not offer TLS, which the URL's sslmode requires".into())
}

impl Tls {
    async fn start(&self, socket: TcpStream) -> Result<Stream, DialError> {
        let stream = self.connector.connect(self.name.clone(), socket).await;
        let stream = stream.map_err(|error| tls::explain(error, self.negotiation))?;
        if self.negotiation == SslNegotiation::Direct
            && stream.get_ref().1.alpn_protocol() != Some(net::tls::ALPN)
        {
            return Err(DialError::Tls("the server did not confirm that it is PostgreSQL (ALPN)".into()));
        }
        Ok(Stream::tls(stream))
    }
}

impl Endpoint {
    async fn reopen(&self) -> Result<Stream, DialError> {
        match self {
            Self::Unix(path) => Ok(Stream::Unix(UnixStream::connect(path).await?)),
            Self::Tcp(address, None) => Ok(Stream::tcp(TcpStream::connect(address).await?)),
            Self::Tcp(address, Some(tls)) => {
                let mut socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                if !agrees_to_tls(&mut socket, tls.negotiation).await? {
                    return Err(no_tls());
                }
                tls.start(socket).await
            }
        }
    }
}

/// Cancels whatever one server connection is running.
#[derive(Clone)]
pub(crate) struct Canceller(Arc<CancelRequest>);

struct CancelRequest {
    endpoint: Endpoint,
    packet: BytesMut,
    timeout: Duration,
}

impl Canceller {
    pub(super) fn new(endpoint: Endpoint, pid: i32, secret: i32, timeout: Duration) -> Self {
        let mut packet = BytesMut::new();
        frontend::cancel_request(pid, secret, &mut packet);
        Self(Arc::new(CancelRequest { endpoint, packet, timeout }))
    }

    /// Resolves when the server has closed the socket, which it does after signalling the backend.
    ///
    /// After an error the request may still arrive, so the connection must not serve anyone else.
    pub(crate) async fn cancel(&self) -> Result<(), DialError> {
        let request = Box::pin(async {
            let mut stream = self.0.endpoint.reopen().await?;
            stream.send(&self.0.packet).await?;
            match stream.read(&mut [0]).await {
                Ok(0) => Ok(()),
                Ok(_) => Err(DialError::Protocol("it answered a cancel request".into())),
                // A server need not end its TLS session politely.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                Err(error) => Err(error.into()),
            }
        });
        tokio::time::timeout(self.0.timeout, request).await.unwrap_or(Err(DialError::Timeout(self.0.timeout)))
    }
}
