//! A client's prepared statements, by the names that it knows them under.

use std::sync::Arc;

use foldhash::HashMap;

use crate::protocol::session::parsed::Statement;
use crate::protocol::session::rules::Budget;
use crate::protocol::wire::{PgError, SqlState};

#[derive(Default)]
pub struct ClientStatements {
    named: HashMap<Box<[u8]>, Arc<Statement>>,
    bytes: usize,
    unnamed: Option<Arc<Statement>>,
    /// The latest attempt met a cached statement that no longer fits its tables, so the next parses afresh.
    pub(super) distrusts_cache: bool,
}

impl ClientStatements {
    /// The empty name is that of the unnamed statement, here and below.
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) }
    }

    /// Whether a new statement may take this name.
    pub fn admit(&self, name: &[u8], size: usize, budget: Budget) -> Result<(), PgError> {
        if self.named.contains_key(name) {
            let message = format!("prepared statement \"{}\" already exists", String::from_utf8_lossy(name));
            return Err(PgError::new(SqlState::DUPLICATE_STATEMENT, message));
        }
        if !name.is_empty() && (self.named.len() >= budget.count || self.bytes + size > budget.bytes) {
            let message = format!(
                "a client may have {} prepared statements of {} bytes in all",
                budget.count, budget.bytes
            );
            let hint = "Close the statements that are no longer needed.";
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).with_hint(hint));
        }
        Ok(())
    }

    pub fn insert(&mut self, name: &[u8], statement: Arc<Statement>) {
        self.remove(name);
        if name.is_empty() {
            self.unnamed = Some(statement);
        } else {
            self.bytes += statement.text.size();
            self.named.insert(name.into(), statement);
        }
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Arc<Statement>> {
        if name.is_empty() {
            return self.unnamed.take();
        }
        self.named.remove(name).inspect(|removed| self.bytes -= removed.text.size())
    }

    pub(super) fn remove_named(&mut self) {
        (self.named, self.bytes) = Default::default();
    }
}
