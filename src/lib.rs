//! Landlord, a PostgreSQL connection pooler for multi-tenant applications.
//!
//! The product is the `landlord` binary; this library is its body.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod admin;
mod audit;
mod auth;
mod backend;
mod catalog;
mod cli;
mod config;
mod fleet;
mod import;
mod lifecycle;
mod net;
mod proxy;
mod scheduler;
mod schema;
mod seal;
mod service;
mod session;
mod state;
mod statement;
mod telemetry;
mod tenancy;
mod wire;

pub use cli::run;
use mimalloc as _; // Only the binary uses it.
