//! Writers of the messages that a server sends.

use bytes::{BufMut, BytesMut};

use super::tag::backend::*;
use super::{CancelKey, Status, message, put_cstr};

pub(crate) fn parameter_status(out: &mut BytesMut, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    message(out, PARAMETER_STATUS, |out| {
        put_cstr(out, name);
        put_cstr(out, value);
    });
}

pub(crate) fn backend_key(out: &mut BytesMut, key: &CancelKey) {
    message(out, b'K', |out| {
        out.put_i32(key.pid);
        out.put_slice(&key.secret);
    });
}

pub(crate) fn ready(out: &mut BytesMut, status: Status) {
    out.put_slice(&[READY_FOR_QUERY, 0, 0, 0, 5, status as u8]);
}

pub(crate) fn command_complete(out: &mut BytesMut, tag: &str) {
    message(out, COMMAND_COMPLETE, |out| put_cstr(out, tag));
}

/// A message that is all tag, such as ParseComplete.
pub(crate) fn bare(out: &mut BytesMut, tag: u8) {
    out.put_slice(&[tag, 0, 0, 0, 4]);
}

/// The description and the one row of a result with one `text` column.
pub(crate) fn text_result(out: &mut BytesMut, column: &str, value: &str) {
    const TEXT: u32 = 25;
    message(out, ROW_DESCRIPTION, |out| {
        out.put_u16(1);
        put_cstr(out, column);
        // No table, no column number; then no size, no modifier, and text format.
        out.put_bytes(0, 6);
        out.put_u32(TEXT);
        out.put_bytes(0xff, 6);
        out.put_u16(0);
    });
    message(out, DATA_ROW, |out| {
        out.put_u16(1);
        out.put_u32(value.len() as u32);
        out.put_slice(value.as_bytes());
    });
}
