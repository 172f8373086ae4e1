//! Sockets of every kind, and the TLS that wraps them.

mod certificate;
mod peer;
mod stream;
pub(crate) mod tls;

pub(crate) use certificate::Certificate;
pub(crate) use peer::Peer;
pub(crate) use stream::{Stream, set_user_timeout};
