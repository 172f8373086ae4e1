//! The session core: messages in, messages out, with no socket and no clock.
//!
//! A [`Session`] is what one client has built up, and a [`ServerState`] is what one server connection holds.
//! Between transactions the session reads alone, with [`Session::plan`]. For a transaction the two are joined
//! in a [`Link`], which makes the server look like the client's private connection.
//!
//! One *batch* is in flight at a time: the messages up to a Sync, Query or FunctionCall. So the transaction
//! status is always known when the next batch starts, and every transaction is admitted on its own.

mod analysis;
mod client;
mod frontend;
mod internal;
mod link;
mod objects;
mod parsed;
mod pipeline;
mod prepared;
mod recent;
mod reported;
mod rewrite;
mod rules;
mod sequences;
mod server;
mod setup;
mod staging;
mod template;
#[cfg(test)]
mod tests;
mod text;
mod transaction;

pub use client::{Awaited, ChannelChange, Need, Session};
pub use internal::StatementListSource;
pub use link::Link;
pub use reported::Reported;
pub use rules::{Binding, Budget, Channel, Checkout, Context, End, LimitsSource, Rules, out_of_memory};
pub use server::{Backend, ServerState};
pub use text::LONG_TEXT;
pub use transaction::{Progress, SchemaChange};
