//! Black-box tests of the `landlord` binary against real servers, a module per topic.

#![allow(clippy::result_large_err, reason = "tests read whole server errors, and speed is no concern")]

mod support;

mod addresses;
mod adopt;
mod audit;
mod caps;
mod catalog;
mod config;
mod console;
mod credentials;
mod demo;
mod dialling;
mod differential;
mod drivers;
mod fairness;
mod fleet;
mod handshake;
mod http;
mod import;
mod layers;
mod lifecycle;
mod login;
mod memory;
mod migrate;
mod models;
mod neighbours;
mod notifications;
mod operations;
mod packaging;
mod placement;
mod pressure;
mod redis_links;
mod seal;
mod servers;
mod service;
mod sessions;
mod signup;
mod soak;
mod status;
mod stored;
mod tls;
mod tokens;
mod upstream;
mod usage;
mod watcher;
mod wildcard;
