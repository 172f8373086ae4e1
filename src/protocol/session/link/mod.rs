//! Joins a client to a server for one transaction. Each file here adds the methods for one kind of event.

mod context;
mod copy;
mod errors;
mod executing;
mod joined;
mod notifications;
mod opening;
mod portals;
mod preludes;
mod queries;
mod reach;
mod replies;
mod requests;
mod resets;
mod sequences;
mod settling;
mod tenant_checks;
mod vetting;
mod viewer;

pub use self::joined::Link;
