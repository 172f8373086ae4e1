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

pub use cli::run;
use mimalloc as _; // Only the binary uses it.
