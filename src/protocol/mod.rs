//! PostgreSQL's protocol as bytes in and bytes out, with no socket, clock or file.

pub(crate) mod auth;
pub(crate) mod model;
pub(crate) mod seal;
pub(crate) mod sender;
pub(crate) mod session;
pub(crate) mod statement;
pub(crate) mod wire;
