//! The client side: logging in, greeting and relaying.

pub mod auth;
pub mod clients;
pub mod consoles;
pub mod handshake;
pub mod relay;
pub mod state;
