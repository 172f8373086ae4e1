//! Sockets of every kind, and the TLS that wraps them.

mod certificate;
mod peer;
mod stream;
pub(crate) mod tls;

pub(crate) use certificate::{common_name, end_point_hash};
pub(crate) use peer::Peer;
pub(crate) use stream::Stream;
