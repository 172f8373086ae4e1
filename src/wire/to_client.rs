//! Writers of the messages that a server sends.

use bytes::{BufMut, BytesMut};

use super::{CancelKey, Status, message, put_cstr};

pub(crate) fn parameter_status(out: &mut BytesMut, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    message(out, b'S', |out| {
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
    out.put_slice(&[b'Z', 0, 0, 0, 5, status as u8]);
}

pub(crate) fn command_complete(out: &mut BytesMut, tag: &str) {
    message(out, b'C', |out| put_cstr(out, tag));
}

/// A message that is all tag, such as ParseComplete.
pub(crate) fn bare(out: &mut BytesMut, tag: u8) {
    out.put_slice(&[tag, 0, 0, 0, 4]);
}
