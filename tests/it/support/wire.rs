//! A client that sends exactly the messages it is told to.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::message::{frame, query};
use super::{Message, PASSWORD, Replies, Reply, Rows, ServerError, within};

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Transport for T {}

/// A login to attempt: by default to the database `app`, with [`PASSWORD`] and protocol 3.0.
#[derive(Clone)]
pub struct Startup {
    port: u16,
    password: String,
    minor_version: u16,
    parameters: BTreeMap<String, String>,
}

impl Startup {
    pub fn new(port: u16, user: &str) -> Startup {
        let startup = Startup { port, password: PASSWORD.into(), minor_version: 0, parameters: [].into() };
        startup.parameter("user", user).database("app")
    }

    pub fn database(self, name: &str) -> Startup {
        self.parameter("database", name)
    }

    pub fn password(self, password: &str) -> Startup {
        Startup { password: password.into(), ..self }
    }

    pub fn minor_version(self, minor_version: u16) -> Startup {
        Startup { minor_version, ..self }
    }

    pub fn parameter(mut self, name: &str, value: &str) -> Startup {
        self.parameters.insert(name.into(), value.into());
        self
    }

    /// The StartupMessage.
    pub fn packet(&self) -> Vec<u8> {
        let pairs: String =
            self.parameters.iter().map(|(name, value)| format!("{name}\0{value}\0")).collect();
        let length = (pairs.len() as u32 + 9).to_be_bytes();
        [&length[..], &[0, 3], &self.minor_version.to_be_bytes(), pairs.as_bytes(), &[0]].concat()
    }

    pub async fn connect(&self) -> Result<Wire, ServerError> {
        self.log_in(Wire::open(self.port).await).await
    }

    /// Logs in over a stream of the caller's making, such as TLS or a Unix socket.
    pub async fn connect_over(&self, stream: impl Transport + 'static) -> Result<Wire, ServerError> {
        self.log_in(Wire::over(stream, self.port)).await
    }

    async fn log_in(&self, mut wire: Wire) -> Result<Wire, ServerError> {
        let mut scram = ScramSha256::new(self.password.as_bytes(), ChannelBinding::unsupported());
        wire.send_bytes(&self.packet()).await;
        loop {
            let closed =
                || ServerError { code: "08006".into(), message: "closed".into(), ..Default::default() };
            let reply = within("a reply", wire.next()).await.ok_or_else(closed)?;
            match (reply.tag, &reply.body[..]) {
                ('E', _) => return Err(reply.error()),
                ('Z', _) => return Ok(wire),
                ('R', [0, 0, 0, 0]) => {}
                ('R', [0, 0, 0, 3]) => wire.answer(&[self.password.as_bytes(), b"\0"]).await,
                ('R', [0, 0, 0, 10, ..]) => {
                    let length = (scram.message().len() as u32).to_be_bytes();
                    wire.answer(&[b"SCRAM-SHA-256\0", &length, scram.message()]).await;
                }
                ('R', [0, 0, 0, 11, challenge @ ..]) => {
                    scram.update(challenge).unwrap();
                    wire.answer(&[scram.message()]).await;
                }
                ('R', [0, 0, 0, 12, proof @ ..]) => scram.finish(proof).unwrap(),
                ('R', _) => panic!("unsupported authentication request {reply:?}"),
                _ => {}
            }
            wire.greeting.0.push(reply);
        }
    }
}

pub struct Wire {
    stream: Box<dyn Transport>,
    received: BytesMut,
    port: u16,
    /// Everything that the server said during login.
    pub greeting: Replies,
    /// The latest ParameterStatus of each name.
    pub parameters: BTreeMap<String, String>,
    /// The body of BackendKeyData.
    pub key: Vec<u8>,
    /// The latest transaction status: `I`, `T` or `E`.
    pub status: char,
}

impl std::fmt::Debug for Wire {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "a connection to port {}", self.port)
    }
}

impl Wire {
    /// A connection on which nothing has been sent yet.
    pub async fn open(port: u16) -> Wire {
        let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Wire::over(stream, port)
    }

    fn over(stream: impl Transport + 'static, port: u16) -> Wire {
        let (received, greeting, parameters, key) = Default::default();
        Wire { stream: Box::new(stream), received, port, greeting, parameters, key, status: 'I' }
    }

    /// A closed connection shows at the next read, after whatever the peer had to say.
    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        let _ = within("room to write", self.stream.write_all(bytes)).await;
        let _ = self.stream.flush().await;
    }

    /// Sends all of them in one write.
    pub async fn send(&mut self, messages: &[Message]) {
        let parts: Vec<&[u8]> = messages.iter().map(|message| &message.bytes[..]).collect();
        self.send_bytes(&parts.concat()).await;
    }

    async fn answer(&mut self, parts: &[&[u8]]) {
        self.send(&[frame(b'p', &parts.concat())]).await;
    }

    /// The next message, or `None` once the peer has closed. Has no deadline, and is cancel-safe.
    pub async fn next(&mut self) -> Option<Reply> {
        loop {
            if let Some(mut length) = self.received.get(1..5)
                && let size = length.get_u32() as usize + 1
                && self.received.len() >= size
            {
                let bytes = self.received.split_to(size);
                let reply = Reply { tag: bytes[0].into(), body: bytes[5..].to_vec() };
                self.note(&reply);
                return Some(reply);
            }
            self.received.reserve(16 * 1024);
            self.stream.read_buf(&mut self.received).await.ok().filter(|count| *count > 0)?;
        }
    }

    fn note(&mut self, reply: &Reply) {
        match reply.tag {
            'S' => self.parameters.extend([(reply.strings()[0].clone(), reply.strings()[1].clone())]),
            'K' => self.key = reply.body.clone(),
            'Z' => self.status = reply.body[0].into(),
            _ => {}
        }
    }

    pub async fn read(&mut self) -> Reply {
        within("a reply", self.next()).await.expect("the connection was closed")
    }

    /// Everything up to and including the next message with this tag.
    pub async fn until(&mut self, tag: char) -> Replies {
        let mut replies = Vec::new();
        while replies.last().is_none_or(|reply: &Reply| reply.tag != tag) {
            match tokio::time::timeout(super::PATIENCE, self.next()).await {
                Ok(Some(reply)) => replies.push(reply),
                Ok(None) => panic!("closed before {tag}, after {replies:?}"),
                Err(_) => panic!("gave up waiting for {tag}, after {replies:?}"),
            }
        }
        Replies(replies)
    }

    /// Everything up to and including ReadyForQuery.
    pub async fn ready(&mut self) -> Replies {
        self.until('Z').await
    }

    /// Everything until the peer closes the connection.
    pub async fn until_closed(&mut self) -> Replies {
        let mut replies = Vec::new();
        while let Some(reply) = within("the connection to close", self.next()).await {
            replies.push(reply);
        }
        Replies(replies)
    }

    /// Whether nothing arrives for this long. What does arrive is kept for the next read.
    pub async fn is_silent_for(&mut self, time: Duration) -> bool {
        self.received.is_empty()
            && tokio::time::timeout(time, self.stream.read_buf(&mut self.received)).await.is_err()
    }

    /// Sends the messages, and reads up to the first ReadyForQuery.
    pub async fn exchange(&mut self, messages: &[Message]) -> Replies {
        self.send(messages).await;
        self.ready().await
    }

    pub async fn query(&mut self, sql: &str) -> Replies {
        self.exchange(&[query(sql)]).await
    }

    /// Runs a query that must succeed.
    pub async fn rows(&mut self, sql: &str) -> Rows {
        self.query(sql).await.result().unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    /// The first column of the first row.
    pub async fn value(&mut self, sql: &str) -> String {
        self.rows(sql).await.first().unwrap_or_else(|| panic!("no row from {sql}"))[0].clone()
    }

    /// Runs a query that must fail.
    pub async fn error(&mut self, sql: &str) -> ServerError {
        self.query(sql).await.error().unwrap_or_else(|| panic!("{sql} should have failed"))
    }

    /// Sends a CancelRequest with this connection's key, and waits until it has been taken.
    pub async fn cancel(&self) {
        self.cancel_at(self.port).await;
    }

    pub async fn cancel_at(&self, port: u16) {
        let mut side = Wire::open(port).await;
        let header = [(self.key.len() as u32 + 8).to_be_bytes(), 80_877_102_u32.to_be_bytes()].concat();
        side.send_bytes(&[&header[..], &self.key].concat()).await;
        side.until_closed().await;
    }
}
