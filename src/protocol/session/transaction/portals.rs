//! The open portals whose execution the session must notice: all but those of plain statements.

use std::sync::Arc;

use crate::protocol::session::parsed::Statement;
use crate::protocol::wire::{PgError, SqlState};

/// How many may be bound and not yet executed, and how long their texts may be together.
const MAX_COUNT: usize = 256;
const MAX_BYTES: usize = 1024 * 1024;

#[derive(Default)]
pub struct Portals(Vec<(Box<[u8]>, Arc<Statement>)>);

impl Portals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        self.0.iter().find(|portal| *portal.0 == *name).map(|portal| &portal.1)
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Arc<Statement>> {
        self.0.iter().position(|portal| *portal.0 == *name).map(|at| self.0.swap_remove(at).1)
    }

    pub fn insert(&mut self, name: &[u8], statement: &Arc<Statement>) -> Result<(), PgError> {
        let bytes: usize = self.0.iter().map(|portal| portal.1.text.size()).sum();
        if self.0.len() >= MAX_COUNT || bytes > MAX_BYTES {
            let message =
                format!("at most {MAX_COUNT} utility statements, of 1 MiB, may be bound and not executed");
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        self.0.push((name.into(), statement.clone()));
        Ok(())
    }
}
