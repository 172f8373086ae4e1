//! Landlord, a PostgreSQL connection pooler for multi-tenant applications.
//!
//! The product is the `landlord` binary; this library is its body.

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
