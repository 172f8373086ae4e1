//! Cuts the client's bytes into requests.

use bytes::{BufMut, BytesMut};

use super::rules::End;
use crate::protocol::statement::NAME_LENGTH;
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::tag::frontend::*;
use crate::protocol::wire::{self, Header, Malformed, PgError, SqlState};

/// How much of a streamed message is awaited before it is looked at.
pub(super) const STREAM_HEAD: usize = 32 * 1024;
/// PostgreSQL's own limits, for messages with and without data.
const MAX_STREAMED: usize = (1 << 30) - 1;
const MAX_SMALL: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target<'a> {
    Statement(&'a [u8]),
    Portal(&'a [u8]),
}

impl Target<'_> {
    /// Appends a Describe or a Close of it.
    pub(super) fn write(self, tag: u8, out: &mut BytesMut) {
        let (Self::Statement(name) | Self::Portal(name)) = self;
        wire::message(out, tag, |out| {
            out.put_u8(if matches!(self, Self::Statement(_)) { b'S' } else { b'P' });
            wire::put_cstr(out, name);
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bind<'a> {
    pub(super) portal: &'a [u8],
    pub(super) statement: &'a [u8],
    /// What has arrived of the formats and parameters.
    pub(super) rest: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request<'a> {
    Query(&'a [u8]),
    Parse {
        name: &'a [u8],
        sql: &'a [u8],
        /// The count and the ids of the parameter types.
        types: &'a [u8],
    },
    Bind(Bind<'a>),
    Describe(Target<'a>),
    Execute {
        portal: &'a [u8],
    },
    Close(Target<'a>),
    Sync,
    Flush,
    FunctionCall,
    CopyData,
    /// CopyDone or CopyFail.
    CopyEnd,
    Terminate,
}

/// A request, and as much of its message as has arrived.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frame<'a> {
    pub(super) request: Request<'a>,
    pub(super) bytes: &'a [u8],
    /// Bytes of the message still to come.
    pub(super) missing: usize,
}

/// The request that `input` starts with, once enough of it is there.
pub(super) fn next(input: &[u8], max_query_size: usize) -> Result<Option<Frame<'_>>, End> {
    let Some(header) = Header::peek(input)? else { return Ok(None) };
    let (limit, awaited) = match header.tag {
        QUERY | PARSE => (max_query_size, header.total()),
        BIND | FUNCTION_CALL | COPY_DATA => (MAX_STREAMED, header.total().min(STREAM_HEAD)),
        DESCRIBE | EXECUTE | CLOSE | SYNC | FLUSH | COPY_DONE | COPY_FAIL | TERMINATE => {
            (MAX_SMALL, header.total())
        }
        _ => return Err(Malformed("invalid frontend message type").into()),
    };
    if header.body > limit {
        let message =
            format!("a message of {} bytes is longer than the {limit} allowed for its type", header.body);
        return Err(End::Fatal(PgError::new(SqlState::PROTOCOL_VIOLATION, message)));
    }
    if input.len() < awaited {
        return Ok(None);
    }
    let bytes = &input[..header.total().min(input.len())];
    let request =
        request(header.tag, Reader(&bytes[Header::SIZE..])).ok_or(Malformed("invalid message format"))?;
    Ok(Some(Frame { request, bytes, missing: header.total() - bytes.len() }))
}

fn request(tag: u8, mut body: Reader<'_>) -> Option<Request<'_>> {
    let request = match tag {
        QUERY => Request::Query(body.cstr()?),
        PARSE => {
            let (name, sql, types) = (name(&mut body)?, body.cstr()?, body.0);
            let count = body.u16()?;
            body.take(usize::from(count) * 4)?;
            Request::Parse { name, sql, types }
        }
        BIND => {
            let (portal, statement) = (name(&mut body)?, name(&mut body)?);
            return Some(Request::Bind(Bind { portal, statement, rest: body.0 }));
        }
        DESCRIBE => Request::Describe(target(&mut body)?),
        CLOSE => Request::Close(target(&mut body)?),
        EXECUTE => {
            let portal = name(&mut body)?;
            body.i32()?;
            Request::Execute { portal }
        }
        SYNC => Request::Sync,
        FLUSH => Request::Flush,
        TERMINATE => Request::Terminate,
        FUNCTION_CALL => return Some(Request::FunctionCall),
        COPY_DATA => return Some(Request::CopyData),
        _ => return Some(Request::CopyEnd),
    };
    body.0.is_empty().then_some(request)
}

fn name<'a>(body: &mut Reader<'a>) -> Option<&'a [u8]> {
    body.cstr().map(|name| &name[..name.len().min(NAME_LENGTH)])
}

fn target<'a>(body: &mut Reader<'a>) -> Option<Target<'a>> {
    match body.u8()? {
        b'S' => name(body).map(Target::Statement),
        b'P' => name(body).map(Target::Portal),
        _ => None,
    }
}
