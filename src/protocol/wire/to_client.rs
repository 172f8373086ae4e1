//! Writers of the messages that a server sends.

use bytes::{BufMut, BytesMut};

use super::tag::backend::*;
use super::{CancelKey, Status, message, put_cstr};

pub fn parameter_status(out: &mut BytesMut, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    message(out, PARAMETER_STATUS, |out| {
        put_cstr(out, name);
        put_cstr(out, value);
    });
}

pub fn backend_key(out: &mut BytesMut, key: &CancelKey) {
    message(out, b'K', |out| {
        out.put_i32(key.pid);
        out.put_slice(&key.secret);
    });
}

pub fn ready(out: &mut BytesMut, status: Status) {
    out.put_slice(&[READY_FOR_QUERY, 0, 0, 0, 5, status as u8]);
}

pub fn command_complete(out: &mut BytesMut, tag: &str) {
    message(out, COMMAND_COMPLETE, |out| put_cstr(out, tag));
}

/// A message that is all tag, such as ParseComplete.
pub fn bare(out: &mut BytesMut, tag: u8) {
    out.put_slice(&[tag, 0, 0, 0, 4]);
}

/// The description of a result whose columns are all `text`.
pub fn text_columns<'a>(out: &mut BytesMut, names: impl ExactSizeIterator<Item = &'a [u8]>, format: u16) {
    const TEXT: u32 = 25;
    message(out, ROW_DESCRIPTION, |out| {
        out.put_u16(names.len() as u16);
        for name in names {
            put_cstr(out, name);
            // No table and no column number; after the type, no size and no modifier.
            out.put_bytes(0, 6);
            out.put_u32(TEXT);
            out.put_bytes(0xff, 6);
            out.put_u16(format);
        }
    });
}

pub fn text_row<'a>(out: &mut BytesMut, values: impl ExactSizeIterator<Item = &'a str>) {
    message(out, DATA_ROW, |out| {
        out.put_u16(values.len() as u16);
        for value in values {
            out.put_u32(value.len() as u32);
            out.put_slice(value.as_bytes());
        }
    });
}
