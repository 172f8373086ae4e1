//! Frontend messages, encoded without the pooler's code so that the two cannot share a mistake.

use std::fmt;

/// Bytes to send, and how a failing test prints them.
#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    pub bytes: Vec<u8>,
    label: String,
}

impl Message {
    pub fn tag(&self) -> char {
        self.bytes[0].into()
    }

    fn new(tag: u8, parts: &[&[u8]], label: String) -> Message {
        let body = parts.concat();
        Message { bytes: [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat(), label }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.300}", self.label)
    }
}

/// Any tag with any body.
pub fn frame(tag: u8, body: &[u8]) -> Message {
    let start = &body[..body.len().min(100)];
    Message::new(tag, &[body], format!("frame(b'{}', b\"{}\")", tag.escape_ascii(), start.escape_ascii()))
}

pub fn query(sql: &str) -> Message {
    Message::new(b'Q', &[sql.as_bytes(), b"\0"], format!("query({sql:?})"))
}

pub fn parse(name: &str, sql: &str) -> Message {
    Message { label: format!("parse({name:?}, {sql:?})"), ..parse_typed(name, sql, &[]) }
}

pub fn parse_typed(name: &str, sql: &str, types: &[u32]) -> Message {
    let oids: Vec<u8> = types.iter().flat_map(|oid| oid.to_be_bytes()).collect();
    let parts = [name.as_bytes(), b"\0", sql.as_bytes(), b"\0", &(types.len() as u16).to_be_bytes(), &oids];
    Message::new(b'P', &parts, format!("parse_typed({name:?}, {sql:?}, &{types:?})"))
}

fn counted(values: &[&str]) -> Vec<u8> {
    let mut bytes = (values.len() as u16).to_be_bytes().to_vec();
    for value in values {
        bytes.extend((value.len() as u32).to_be_bytes());
        bytes.extend(value.as_bytes());
    }
    bytes
}

/// Parameters and results are text.
pub fn bind(portal: &str, statement: &str, values: &[&str]) -> Message {
    let parts = [portal.as_bytes(), b"\0", statement.as_bytes(), b"\0\0\0", &counted(values), b"\0\0"];
    Message::new(b'B', &parts, format!("bind({portal:?}, {statement:?}, &{values:?})"))
}

/// A `limit` of 0 fetches all rows.
pub fn execute(portal: &str, limit: u32) -> Message {
    let parts = [portal.as_bytes(), b"\0", &limit.to_be_bytes()];
    Message::new(b'E', &parts, format!("execute({portal:?}, {limit})"))
}

pub fn describe_statement(name: &str) -> Message {
    Message::new(b'D', &[b"S", name.as_bytes(), b"\0"], format!("describe_statement({name:?})"))
}

pub fn describe_portal(name: &str) -> Message {
    Message::new(b'D', &[b"P", name.as_bytes(), b"\0"], format!("describe_portal({name:?})"))
}

pub fn close_statement(name: &str) -> Message {
    Message::new(b'C', &[b"S", name.as_bytes(), b"\0"], format!("close_statement({name:?})"))
}

pub fn close_portal(name: &str) -> Message {
    Message::new(b'C', &[b"P", name.as_bytes(), b"\0"], format!("close_portal({name:?})"))
}

/// Parse, Bind and Execute of the unnamed statement, with no Sync.
pub fn unnamed(sql: &str, values: &[&str]) -> Message {
    let bytes = [parse("", sql).bytes, bind("", "", values).bytes, execute("", 0).bytes].concat();
    Message { bytes, label: format!("unnamed({sql:?}, &{values:?})") }
}

/// Arguments and result are text.
pub fn function_call(oid: u32, arguments: &[&str]) -> Message {
    let parts = [&oid.to_be_bytes()[..], b"\0\0", &counted(arguments), b"\0\0"];
    Message::new(b'F', &parts, format!("function_call({oid}, &{arguments:?})"))
}

pub fn copy_data(data: &str) -> Message {
    Message::new(b'd', &[data.as_bytes()], format!("copy_data({data:?})"))
}

pub fn copy_done() -> Message {
    Message::new(b'c', &[], "copy_done()".into())
}

pub fn copy_fail() -> Message {
    Message::new(b'f', &[b"changed my mind\0"], "copy_fail()".into())
}

pub fn sync() -> Message {
    Message::new(b'S', &[], "sync()".into())
}

pub fn flush() -> Message {
    Message::new(b'H', &[], "flush()".into())
}

pub fn terminate() -> Message {
    Message::new(b'X', &[], "terminate()".into())
}
