//! A client's prepared statements, by the names that it knows them under.

use std::sync::Arc;

use foldhash::HashMap;

use super::held::Held;
use crate::protocol::session::parsed::Statement;
use crate::protocol::session::rules::{Budget, out_of_memory};
use crate::protocol::session::text::{LONG_TEXT, MAX_SHARED, Text};
use crate::protocol::wire::{PgError, SqlState};
use crate::util::memory::{Charge, Share};

/// What a name costs beside its text, in bytes.
const NAME_FOOTPRINT: usize = 192;
const CLOSE_SOME: &str = "Close the statements that are no longer needed.";

type Named = (Arc<Statement>, Arc<Held>);

pub struct ClientStatements {
    named: HashMap<Box<[u8]>, Named>,
    bytes: usize,
    /// How many of all are longer than [`LONG_TEXT`].
    long: usize,
    /// A short one is not worth accounting for.
    unnamed: Option<(Arc<Statement>, Option<Arc<Held>>)>,
    /// For the names.
    charge: Charge,
    /// The latest attempt met a cached statement that no longer fits its tables, so the next parses afresh.
    pub(super) distrusts_cache: bool,
}

fn is_long(statement: &Statement) -> usize {
    usize::from(statement.text.size() > LONG_TEXT)
}

fn check_room(share: &Share, bytes: usize) -> Result<(), PgError> {
    let refusal = || out_of_memory(share, "another prepared statement").with_hint(CLOSE_SOME);
    share.has_room(bytes).then_some(()).ok_or_else(refusal)
}

impl ClientStatements {
    pub fn new(share: &Arc<Share>) -> Self {
        let charge = share.charge(0);
        Self { named: HashMap::default(), bytes: 0, long: 0, unnamed: None, charge, distrusts_cache: false }
    }

    pub fn share(&self) -> &Arc<Share> {
        self.charge.share()
    }

    pub fn has_long_text(&self) -> bool {
        self.long > 0
    }

    /// The empty name is that of the unnamed statement, here and below.
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        match name {
            [] => self.unnamed.as_ref().map(|entry| &entry.0),
            _ => self.named.get(name).map(|entry| &entry.0),
        }
    }

    /// Whether a new statement may take this name.
    pub fn admit(&self, name: &[u8], size: usize, budget: Budget) -> Result<(), PgError> {
        if self.named.contains_key(name) {
            let message = format!("prepared statement \"{}\" already exists", String::from_utf8_lossy(name));
            return Err(PgError::new(SqlState::DUPLICATE_STATEMENT, message));
        }
        if name.is_empty() {
            return Ok(());
        }
        if self.named.len() >= budget.count || self.bytes + size > budget.bytes {
            let message = format!(
                "a client may have {} prepared statements of {} bytes in all",
                budget.count, budget.bytes
            );
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).with_hint(CLOSE_SOME));
        }
        check_room(self.share(), NAME_FOOTPRINT)
    }

    /// The process's copy of a text. If it has none, the tenant with this id pays for one.
    pub(super) fn hold(&self, text: &Arc<Text>, id: &str) -> Result<Arc<Held>, PgError> {
        Held::find(text).map(Ok).unwrap_or_else(|| {
            let share = self.share().or_tenants(id);
            check_room(&share, text.footprint()).map(|()| Held::new(text, &share))
        })
    }

    pub fn insert(&mut self, name: &[u8], statement: Arc<Statement>) {
        self.remove(name);
        self.long += is_long(&statement);
        let hold = || Held::new(&statement.text, self.charge.share());
        if name.is_empty() {
            let held = (statement.text.size() > MAX_SHARED).then(hold);
            self.unnamed = Some((statement, held));
        } else {
            let held = hold();
            self.bytes += statement.text.size();
            self.named.insert(name.into(), (statement, held));
            self.charge.resize(self.named.len() * NAME_FOOTPRINT);
        }
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Arc<Statement>> {
        let removed = if name.is_empty() {
            self.unnamed.take()?.0
        } else {
            let (removed, _) = self.named.remove(name)?;
            self.bytes -= removed.text.size();
            self.charge.resize(self.named.len() * NAME_FOOTPRINT);
            removed
        };
        self.long -= is_long(&removed);
        Some(removed)
    }

    pub(super) fn remove_named(&mut self) {
        (self.named, self.bytes) = Default::default();
        self.long = self.unnamed.as_ref().map_or(0, |entry| is_long(&entry.0));
        self.charge.resize(0);
    }
}
