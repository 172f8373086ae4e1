//! What a client's SQL has made on its server, which the schema model cannot see. The client is pinned meanwhile.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::rules::out_of_memory;
use super::text::Text;
use crate::protocol::model::{Identifier, Reach};
use crate::protocol::wire::PgError;
use crate::util::memory::{Charge, Share};

/// Further temporary tables are not known to hide the real ones of their names.
const MAX_TEMPORARY: usize = 256;

struct Query {
    text: Arc<Text>,
    _charge: Charge,
}

#[derive(Default)]
pub(super) struct Objects {
    /// The queries of SQL's PREPARE, by name.
    prepared: HashMap<Box<[u8]>, Query>,
    /// Those that the server has not confirmed yet, oldest first.
    pending: VecDeque<(Box<[u8]>, Query)>,
    pub temporary: Vec<Identifier>,
    /// How many dblink connections are open. None if there never was one.
    foreign_connections: Option<u32>,
}

impl Objects {
    pub fn prepared(&self, name: &[u8]) -> Option<&Arc<Text>> {
        let pending = || self.pending.iter().find(|it| *it.0 == *name).map(|it| &it.1);
        self.prepared.get(name).or_else(pending).map(|query| &query.text)
    }

    /// A PREPARE is on its way.
    pub fn prepare(&mut self, name: &[u8], text: Arc<Text>, share: &Arc<Share>) -> Result<(), PgError> {
        // A Bind is judged again after each wait.
        if self.pending.back().is_some_and(|last| *last.0 == *name && last.1.text.is_same(&text)) {
            return Ok(());
        }
        if !share.has_room(text.footprint()) {
            let hint = "DEALLOCATE the statements that are no longer needed.";
            return Err(out_of_memory(share, "another prepared statement").with_hint(hint));
        }
        self.pending.push_back((name.into(), Query { _charge: share.charge(text.footprint()), text }));
        Ok(())
    }

    /// The oldest PREPARE has succeeded.
    pub fn confirm(&mut self) {
        self.prepared.extend(self.pending.pop_front());
    }

    pub fn deallocate(&mut self, name: &[u8]) {
        self.prepared.remove(name);
    }

    pub fn deallocate_all(&mut self) {
        self.prepared.clear();
    }

    /// What is still pending has failed or was skipped.
    pub fn end_batch(&mut self) {
        self.pending.clear();
    }

    pub fn note(&mut self, reach: &Reach) {
        if let Some(tables) = reach.temporary_tables() {
            self.temporary.retain(|name| !tables.dropped.contains(name) && !tables.created.contains(name));
            self.temporary.extend(&tables.created);
            self.temporary.truncate(MAX_TEMPORARY);
        }
        let change = reach.foreign_connections();
        if change > 0 || self.foreign_connections.is_some() {
            self.foreign_connections =
                Some(self.foreign_connections.unwrap_or(0).saturating_add_signed(change));
        }
    }

    pub fn has_foreign_connection(&self) -> bool {
        self.foreign_connections.is_some_and(|open| open > 0)
    }

    /// The count may be wrong, so a server that ever had one serves no other client.
    pub fn had_foreign_connection(&self) -> bool {
        self.foreign_connections.is_some()
    }
}
