//! The client side: accepting, greeting and relaying.

pub mod clients;
pub mod consoles;
pub mod handshake;
pub mod listener;
pub mod relay;
pub mod socket;
