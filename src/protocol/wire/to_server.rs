//! Writers of the messages that a client sends.

use bytes::{BufMut, BytesMut};

use super::{message, put_cstr};

pub(crate) const FLUSH: &[u8] = b"H\0\0\0\x04";
pub(crate) const SYNC: &[u8] = b"S\0\0\0\x04";
pub(crate) const TERMINATE: &[u8] = b"X\0\0\0\x04";

pub(crate) fn query(out: &mut BytesMut, text: impl AsRef<[u8]>) {
    message(out, b'Q', |out| put_cstr(out, text));
}

/// `definition` is what follows the name in a Parse: the text, its terminator and the parameter types.
pub(crate) fn parse(out: &mut BytesMut, name: &[u8], definition: &[u8]) {
    message(out, b'P', |out| {
        put_cstr(out, name);
        out.put_slice(definition);
    });
}

/// A Parse that leaves the parameter types to the server.
pub(crate) fn parse_text(out: &mut BytesMut, name: &[u8], text: &str) {
    message(out, b'P', |out| {
        put_cstr(out, name);
        put_cstr(out, text);
        out.put_i16(0);
    });
}

/// Binds and executes a statement, with parameters and results in binary format. The names hold no NUL.
///
/// A handover has eight of these, so the fixed parts are written in as few pieces as they can be.
pub(crate) fn run(out: &mut BytesMut, portal: &[u8], statement: &[u8], parameters: &[&[u8]]) {
    let [high, low] = (parameters.len() as u16).to_be_bytes();
    message(out, b'B', |out| {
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
    message(out, b'E', |out| {
        out.extend_from_slice(portal);
        // The terminator, and no limit on rows.
        out.extend_from_slice(&[0; 5]);
    });
}

/// A Describe (`D`) or Close (`C`) of a statement (`S`) or portal (`P`).
pub(crate) fn about(out: &mut BytesMut, tag: u8, kind: u8, name: &[u8]) {
    message(out, tag, |out| {
        out.put_u8(kind);
        put_cstr(out, name);
    });
}
