//! Landlord, a PostgreSQL connection pooler for multi-tenant applications.
//!
//! The product is the `landlord` binary; this library is its body. Its modules are layers, in the order
//! that docs/architecture.md gives.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod admin;
mod catalog;
mod cli;
mod config;
mod manage;
mod pool;
mod postgres;
mod protocol;
mod proxy;
mod scheduler;
mod service;
mod util;

/// What the targets of `fuzz/` call. It is no stable interface.
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::admin::{command::Command, words::split};
    pub use crate::protocol::model::Snapshot;
    pub use crate::proxy::handshake::startup::{BadPacket, Opening, parse};
    pub use crate::util::memory::{Memory, MemoryLimits, Owner};

    pub mod session {
        pub use crate::protocol::session::*;
    }

    pub mod statement {
        pub use crate::protocol::statement::*;
    }

    pub mod wire {
        pub use crate::protocol::wire::*;
    }
}

pub use cli::run;
use mimalloc as _; // Only the binary uses it.
