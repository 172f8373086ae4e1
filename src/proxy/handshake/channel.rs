//! A client's connection before it has logged in: bounded reads, batched writes, and the switch to TLS.

use std::io;
use std::net::SocketAddr;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Failure;
use super::proxy_header;
use super::startup::{self, BadPacket, Opening, Startup, violation};
use crate::postgres::net::{Stream, tls};
use crate::protocol::wire::{self, Header, PgError, Severity};
use crate::proxy::auth::{Acceptor, Cost, LoginLimiter};

/// The first byte of a TLS handshake; no startup packet is long enough to start with it.
const TLS_HANDSHAKE: u8 = 0x16;
const TLS_HEADER: usize = 5;
const MAX_TLS_RECORD: usize = 16 * 1024;
/// Room for a usual startup packet or SCRAM message in one read.
const READ_SIZE: usize = 512;

pub(super) struct Channel<'a> {
    limiter: &'a LoginLimiter,
    /// Absent only during the TLS handshake, and after one that failed.
    stream: Option<Stream>,
    input: BytesMut,
    output: BytesMut,
}

/// The codes of the Authentication messages that we send.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Ok = 0,
    Cleartext = 3,
    Sasl = 10,
    SaslContinue = 11,
    SaslFinal = 12,
}

impl<'a> Channel<'a> {
    pub(super) fn new(stream: Stream, limiter: &'a LoginLimiter) -> Self {
        Self { limiter, stream: Some(stream), input: BytesMut::new(), output: BytesMut::new() }
    }

    pub(super) fn stream(&mut self) -> io::Result<&mut Stream> {
        self.stream.as_mut().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// The stream, what is still to be sent, and what the client sent ahead. Spare capacity is let go.
    pub(super) fn into_parts(self) -> Option<(Stream, BytesMut, BytesMut)> {
        Some((self.stream?, self.output, BytesMut::from(&self.input[..])))
    }

    /// Whether the connection begins with a header of the PROXY protocol.
    pub(super) async fn has_proxy_header(&mut self) -> io::Result<bool> {
        self.fill(1).await?;
        Ok(proxy_header::starts_with(self.input[0]))
    }

    /// Takes that header, and returns the client that it names, if any.
    pub(super) async fn proxied_client(&mut self) -> Result<Option<SocketAddr>, Failure> {
        loop {
            if let Some(header) = proxy_header::parse(&self.input)? {
                self.input.advance(header.size);
                return Ok(header.client);
            }
            self.fill(self.input.len() + 1).await?;
        }
    }

    /// Settles encryption, and returns the startup packet or cancel request that follows.
    pub(super) async fn open(&mut self, acceptor: Option<&Acceptor>) -> Result<Opening, Failure> {
        let acceptor = acceptor.filter(|_| matches!(self.stream, Some(Stream::Tcp(_))));
        let (mut may_ask_tls, mut may_ask_gss) = (true, true);
        self.fill(1).await?;
        if self.input[0] == TLS_HANDSHAKE {
            let acceptor = acceptor.ok_or_else(|| io::Error::other("the client began TLS, which is off"))?;
            Box::pin(self.start_tls(acceptor, Some(tls::ALPN))).await?;
            (may_ask_tls, may_ask_gss) = (false, false);
        }
        loop {
            match (self.packet().await?, acceptor) {
                (Opening::Tls, Some(acceptor)) if may_ask_tls => {
                    self.ensure_nothing_follows("SSL")?;
                    self.output.put_u8(b'S');
                    Box::pin(self.start_tls(acceptor, None)).await?;
                    (may_ask_tls, may_ask_gss) = (false, false);
                }
                (Opening::Tls, _) if std::mem::take(&mut may_ask_tls) => self.decline("SSL")?,
                (Opening::Gss, _) if std::mem::take(&mut may_ask_gss) => self.decline("GSSAPI encryption")?,
                (opening, _) => return Ok(opening),
            }
        }
    }

    fn decline(&mut self, encryption: &str) -> Result<(), PgError> {
        self.output.put_u8(b'N');
        self.ensure_nothing_follows(encryption)
    }

    /// A client waits for the answer to its request, so anyone on the path could have put further bytes here.
    fn ensure_nothing_follows(&self, encryption: &str) -> Result<(), PgError> {
        match self.input.is_empty() {
            true => Ok(()),
            false => Err(violation(format!("received unencrypted data after {encryption} request"))),
        }
    }

    async fn packet(&mut self) -> Result<Opening, Failure> {
        loop {
            match startup::parse(&self.input) {
                Ok(Some((opening, size))) => {
                    self.input.advance(size);
                    return Ok(opening);
                }
                Ok(None) => self.fill(self.input.len() + 1).await?,
                Err(BadPacket::Refused(refusal)) => return Err(refusal.into()),
                // Terminate is a client that changed its mind, which deserves no warning in the log.
                Err(BadPacket::Unanswered(_)) if self.input.starts_with(b"X\0\0\0") => {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
                Err(BadPacket::Unanswered(cause)) => return Err(io::Error::other(cause).into()),
                Err(BadPacket::OldProtocol(message)) => {
                    wire::put_cstr(&mut self.output, format!("EFATAL:  {message}\n"));
                    self.flush().await?;
                    return Err(io::Error::other(message).into());
                }
            }
        }
    }

    /// Every byte read so far goes to TLS, so none is left to pass for encrypted.
    async fn start_tls(&mut self, acceptor: &Acceptor, protocol: Option<&[u8]>) -> io::Result<()> {
        // The signature is made when the hello is whole, so that is the moment to wait for a turn.
        self.fill(TLS_HEADER).await?;
        let record = usize::from(u16::from_be_bytes([self.input[3], self.input[4]]));
        if self.input[0] != TLS_HANDSHAKE || record > MAX_TLS_RECORD {
            return Err(io::Error::other("expected a TLS handshake"));
        }
        self.fill(TLS_HEADER + record).await?;
        self.limiter.turn(Cost::Signature).await;

        let Some(Stream::Tcp(socket)) = self.stream.take() else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let stream = acceptor.accept(socket, std::mem::take(&mut self.input)).await?;
        if protocol.is_some() && stream.get_ref().1.alpn_protocol() != protocol {
            return Err(io::Error::other("direct TLS needs the ALPN protocol \"postgresql\""));
        }
        self.stream = Some(Stream::tls(stream));
        Ok(())
    }

    /// Queues NegotiateProtocolVersion, if the client asked for more than it gets.
    pub(super) fn negotiate(&mut self, startup: &Startup) {
        let Some(declined) = &startup.declined else { return };
        wire::message(&mut self.output, b'v', |out| {
            out.put_i32(startup.protocol as i32);
            out.put_u32(declined.len() as u32);
            declined.iter().for_each(|extension| wire::put_cstr(out, extension));
        });
    }

    /// Queues an Authentication message.
    pub(super) fn say(&mut self, step: Step, data: &[u8]) {
        wire::message(&mut self.output, b'R', |out| {
            out.put_i32(step as i32);
            out.put_slice(data);
        });
    }

    /// The body of the client's next password or SASL message.
    pub(super) async fn answer(&mut self, limit: usize) -> Result<BytesMut, Failure> {
        self.flush().await?;
        self.fill(1).await?;
        let tag = self.input[0];
        if tag != b'p' {
            return Err(violation(format!("expected password response, got message type {tag}")).into());
        }
        self.fill(Header::SIZE).await?;
        match Header::peek(&self.input)? {
            Some(header) if header.body <= limit => {
                self.fill(header.total()).await?;
                Ok(self.input.split_to(header.total()).split_off(Header::SIZE))
            }
            _ => Err(violation(format!("an authentication message may have at most {limit} bytes")).into()),
        }
    }

    /// Sends a fatal error after whatever is queued.
    pub(super) async fn refuse(&mut self, refusal: &PgError) -> io::Result<()> {
        refusal.write(Severity::Fatal, &mut self.output);
        self.flush().await?;
        self.stream()?.shutdown().await
    }

    async fn flush(&mut self) -> io::Result<()> {
        if let Some(stream) = self.stream.as_mut().filter(|_| !self.output.is_empty()) {
            stream.write_all_buf(&mut self.output).await?;
            stream.flush().await?;
        }
        Ok(())
    }

    /// Sends what is queued and reads until `size` bytes are in hand. Memory grows with what really arrives.
    async fn fill(&mut self, size: usize) -> io::Result<()> {
        while self.input.len() < size {
            self.flush().await?;
            let stream = self.stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
            if self.input.capacity() - self.input.len() < READ_SIZE / 2 {
                self.input.reserve(READ_SIZE);
            }
            if stream.read_buf(&mut self.input).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.limiter.turn(Cost::Message).await;
        }
        Ok(())
    }
}
