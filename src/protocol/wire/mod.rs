//! Framing, and the few protocol messages that the pooler reads or writes itself.
//!
//! Text on the wire is in the client's encoding, so everything here deals in bytes.

mod error;
pub mod read;
pub mod tag;
pub mod to_client;
pub mod to_server;

use bytes::{BufMut, Bytes, BytesMut};

pub use error::{PgError, Severity, SqlState};

/// A PostgreSQL setting: its name in lower case, and its value.
pub type Setting = (String, String);

/// What a client quotes to cancel its running statement.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CancelKey {
    pub pid: i32,
    /// Four bytes in protocol 3.0, up to 256 in 3.2.
    pub secret: Bytes,
}

/// Where a session stands, as ReadyForQuery reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Idle = b'I',
    InBlock = b'T',
    Failed = b'E',
}

/// The peer broke the protocol, and its connection must close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// The tag and length that open every message after startup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub tag: u8,
    /// Bytes of body that follow the header.
    pub body: usize,
}

impl Header {
    pub const SIZE: usize = 5;

    /// The header that `bytes` start with, or `None` until all of it has arrived.
    pub fn peek(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let Some(&[tag, a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
        match i32::from_be_bytes([a, b, c, d]) {
            length @ 4.. => Ok(Some(Self { tag, body: length as usize - 4 })),
            _ => Err(Malformed("invalid message length")),
        }
    }

    /// The size of the whole message.
    pub fn total(self) -> usize {
        Self::SIZE + self.body
    }
}

/// One message, or the start of a long one.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub tag: u8,
    pub bytes: &'a [u8],
    /// Bytes of it still to come.
    pub missing: usize,
}

impl<'a> Message<'a> {
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[Header::SIZE..]
    }
}

/// Appends a message whose body `fill` writes.
pub fn message(out: &mut BytesMut, tag: u8, fill: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.extend_from_slice(&[tag, 0, 0, 0, 0]);
    fill(out);
    let length = (out.len() - start - 1) as u32;
    out[start + 1..start + Header::SIZE].copy_from_slice(&length.to_be_bytes());
}

/// Appends a string and its terminator. A NUL inside would end the field early, so the text stops there.
pub fn put_cstr(out: &mut BytesMut, text: impl AsRef<[u8]>) {
    let text = text.as_ref();
    out.put_slice(&text[..memchr::memchr(0, text).unwrap_or(text.len())]);
    out.put_u8(0);
}
