//! What one client has built up, which follows it from server to server, and what it can be answered without one.

mod channels;
mod deferred;
mod first_batch;
mod lookahead;
mod outline;
mod plan;
mod session;
mod setters;
mod settings;
mod unread;

pub use self::channels::ChannelChange;
pub(super) use self::channels::MAX_CHANNELS;
pub(super) use self::deferred::Deferred;
pub use self::lookahead::Need;
pub(super) use self::outline::{AnsweredChoice, Outline};
pub use self::session::Session;
pub(super) use self::session::{Choice, SkipCause};
pub(super) use self::settings::selects_data;
pub use self::unread::Awaited;
