//! The model of a database as it is handed to the sessions of one role.

use std::sync::Arc;

use super::Model;

pub(crate) struct Snapshot {
    pub model: Arc<Model>,
    /// The role that sessions of these servers start as.
    pub role: Box<str>,
    /// Unique in the process for each reading. 0 if the database has not been read.
    pub generation: u64,
    /// False while the database may have changed since. Every statement is then suspect.
    pub is_current: bool,
}
