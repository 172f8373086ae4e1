//! Writers of the messages that a client sends.

use bytes::{BufMut, BytesMut};

use super::tag::frontend::{BIND, EXECUTE, PARSE, QUERY};
use super::{message, put_cstr};

pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";

pub fn query(out: &mut BytesMut, text: impl AsRef<[u8]>) {
    message(out, QUERY, |out| put_cstr(out, text));
}

/// `types` is the count and the ids of the parameter types.
pub fn parse(out: &mut BytesMut, name: &[u8], text: &[u8], types: &[u8]) {
    message(out, PARSE, |out| {
        put_cstr(out, name);
        put_cstr(out, text);
        out.put_slice(types);
    });
}

/// Binds and executes a statement, with parameters and results in binary format. The names hold no NUL.
///
/// A handover has eight of these, so the fixed parts are written in as few pieces as they can be.
pub fn run(out: &mut BytesMut, portal: &[u8], statement: &[u8], parameters: &[&[u8]]) {
    let [high, low] = (parameters.len() as u16).to_be_bytes();
    message(out, BIND, |out| {
        out.extend_from_slice(portal);
        out.extend_from_slice(&[0]);
        out.extend_from_slice(statement);
        // The name's terminator, one format code, and the number of parameters.
        out.extend_from_slice(&[0, 0, 1, 0, 1, high, low]);
        for parameter in parameters {
            out.extend_from_slice(&(parameter.len() as u32).to_be_bytes());
            out.extend_from_slice(parameter);
        }
        out.extend_from_slice(&[0, 1, 0, 1]);
    });
    message(out, EXECUTE, |out| {
        out.extend_from_slice(portal);
        // The terminator, and no limit on rows.
        out.extend_from_slice(&[0; 5]);
    });
}
