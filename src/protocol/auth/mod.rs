//! SCRAM-SHA-256, towards clients and towards servers.

pub(crate) mod passthrough;
pub(crate) mod scram;
pub(crate) mod verifier;

pub(crate) use passthrough::PassThrough;
pub(crate) use verifier::{Salt, Verifier};
