//! Reads a server's replies to the pooler itself, whole, trusting no length that it sends.

use std::io;

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

use super::DialError;
use crate::postgres::net::Stream;
use crate::protocol::wire::{Header, Malformed, read, to_server};

/// All that a server may send before it is ready. Real greetings and answers are under a kilobyte.
const MAX_REPLIES: usize = 256 * 1024;

/// The replies to a login, or to one query.
pub(super) struct Replies {
    input: BytesMut,
    /// What is left of `MAX_REPLIES`.
    allowance: usize,
}

impl Replies {
    pub(super) fn new() -> Self {
        Self { input: BytesMut::new(), allowance: MAX_REPLIES }
    }

    pub(super) fn has_more(&self) -> bool {
        !self.input.is_empty()
    }

    /// The tag and body of the next message that is neither a notice nor an error.
    pub(super) async fn next(&mut self, stream: &mut Stream) -> Result<(u8, BytesMut), DialError> {
        loop {
            match Header::peek(&self.input)? {
                Some(header) if header.total() > self.allowance => {
                    return Err(Malformed("its reply is over 256 KiB; is this PostgreSQL?").into());
                }
                Some(header) if header.total() <= self.input.len() => {
                    self.allowance -= header.total();
                    let body = self.input.split_to(header.total()).split_off(Header::SIZE);
                    match header.tag {
                        b'N' => {}
                        b'E' => return Err(DialError::refused(&body)),
                        tag => return Ok((tag, body)),
                    }
                }
                _ => {
                    self.input.reserve(1024);
                    if stream.read_buf(&mut self.input).await? == 0 {
                        let cause = "the server closed the connection";
                        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause).into());
                    }
                }
            }
        }
    }
}

/// Runs a simple query, and returns the columns of all its rows in one list.
pub(crate) async fn ask(stream: &mut Stream, sql: &str) -> Result<Vec<Option<String>>, DialError> {
    ask_and_hear(stream, sql, |_| {}).await
}

/// The same, giving `hear` the body of each ParameterStatus.
pub(crate) async fn ask_and_hear(
    stream: &mut Stream,
    sql: &str,
    hear: impl FnMut(&[u8]),
) -> Result<Vec<Option<String>>, DialError> {
    let (mut replies, mut columns) = (Replies::new(), Vec::new());
    send_query(stream, sql).await?;
    collect(stream, &mut replies, &mut columns, hear).await.map(|()| columns)
}

/// For a query whose later statements may fail: returns the columns up to there, and leaves the connection idle.
pub(crate) async fn ask_until_error(
    stream: &mut Stream,
    sql: &str,
) -> Result<Vec<Option<String>>, DialError> {
    let (mut replies, mut columns) = (Replies::new(), Vec::new());
    send_query(stream, sql).await?;
    match collect(stream, &mut replies, &mut columns, |_| {}).await {
        Err(DialError::Refused { .. }) if !columns.is_empty() => {
            collect(stream, &mut replies, &mut columns, |_| {}).await?
        }
        outcome => outcome?,
    }
    Ok(columns)
}

async fn send_query(stream: &mut Stream, sql: &str) -> io::Result<()> {
    let mut query = BytesMut::new();
    to_server::query(&mut query, sql);
    stream.send(&query).await
}

/// Reads up to ReadyForQuery or an error.
async fn collect(
    stream: &mut Stream,
    replies: &mut Replies,
    columns: &mut Vec<Option<String>>,
    mut hear: impl FnMut(&[u8]),
) -> Result<(), DialError> {
    loop {
        match replies.next(stream).await? {
            (b'D', row) => columns.extend(read::columns(&row).map(|column| column.map(text))),
            (b'S', parameter) => hear(&parameter),
            (b'Z', _) => return Ok(()),
            _ => {}
        }
    }
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
