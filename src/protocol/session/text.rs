//! The text of a statement. Clients that send the same share one copy, which is scanned and classified once.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::analysis::Analysis;
use super::recent::{Recent, hash};
use crate::protocol::statement::{Dialect, Literals};

/// The parameter types of a statement that has none, or leaves them to the server.
pub(super) const NO_TYPES: &[u8] = &[0, 0];
/// A longer text is mostly data, and seldom repeats.
pub(super) const MAX_SHARED: usize = 16 * 1024;
/// Reading a text of this many bytes takes some milliseconds.
pub const LONG_TEXT: usize = 256 * 1024;

const NOBODY: u64 = 0;
const SEVERAL: u64 = 1;

#[derive(Debug)]
pub(super) struct Text {
    pub sql: Box<[u8]>,
    /// The count and the ids of the parameter types that the client gave.
    pub types: Box<[u8]>,
    pub hash: u64,
    pub analysis: Analysis,
    literals: OnceLock<Literals>,
    /// A digest of the one tenant that has sent it, or else `NOBODY` or `SEVERAL`.
    sender: AtomicU64,
}

thread_local! {
    static PARSED: RefCell<Recent<Text>> = RefCell::default();
    /// Most Queries have their values in them and never come again, so each is kept only while it is in flight.
    static QUERIES: RefCell<[Option<Arc<Text>>; 32]> = RefCell::default();
}

impl Text {
    /// The text of a Parse.
    pub(super) fn new(sql: &[u8], types: &[u8], dialect: Dialect) -> Arc<Self> {
        let hash = hash(&(sql, types));
        let make = || Self::read(sql, types, dialect, hash);
        if sql.len() + types.len() > MAX_SHARED {
            return make();
        }
        PARSED
            .with_borrow_mut(|table| table.get((hash, sql.len()), |text| text.is(sql, types, dialect), make))
    }

    /// The text of a Query that is no longer than [`MAX_SHARED`].
    pub(super) fn of_query(sql: &[u8], dialect: Dialect) -> Arc<Self> {
        let hash = hash(&(sql, NO_TYPES));
        QUERIES.with_borrow_mut(|slots| {
            let slot = &mut slots[hash as usize % slots.len()];
            slot.take_if(|text| text.hash != hash || !text.is(sql, NO_TYPES, dialect));
            slot.get_or_insert_with(|| Self::read(sql, NO_TYPES, dialect, hash)).clone()
        })
    }

    fn read(sql: &[u8], types: &[u8], dialect: Dialect, hash: u64) -> Arc<Self> {
        let (analysis, literals, sender) = (Analysis::new(sql, dialect), OnceLock::new(), NOBODY.into());
        Arc::new(Self { sql: sql.into(), types: types.into(), hash, analysis, literals, sender })
    }

    fn is(&self, sql: &[u8], types: &[u8], dialect: Dialect) -> bool {
        *self.sql == *sql && *self.types == *types && self.analysis.dialect == dialect
    }

    /// Calls `look` with the analysis of a Query's text. A long one is not copied for that.
    pub(super) fn analyse<T>(sql: &[u8], dialect: Dialect, look: impl FnOnce(&Analysis) -> T) -> T {
        if sql.len() > MAX_SHARED {
            look(&Analysis::new(sql, dialect))
        } else {
            look(&Self::of_query(sql, dialect).analysis)
        }
    }

    pub(super) fn size(&self) -> usize {
        self.sql.len() + self.types.len()
    }

    /// About how many bytes of memory it takes.
    pub(super) fn footprint(&self) -> usize {
        512 + self.size() + 128 * self.analysis.scan.effects.len()
    }

    pub(super) fn is_same(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        Arc::ptr_eq(self, other) || (&self.sql, &self.types) == (&other.sql, &other.types)
    }

    pub(super) fn literals(&self) -> Literals {
        *self.literals.get_or_init(|| Literals::of(&self.sql, self.analysis.dialect))
    }

    /// Notes that this tenant sent it, and tells whether another has too. Its literals are then the
    /// application's, and no tenant's secret.
    pub(super) fn is_common(&self, tenant: &str) -> bool {
        if !tenant.is_empty() {
            let digest = hash(tenant).max(SEVERAL + 1);
            let next = |sender| Some(if sender == NOBODY || sender == digest { digest } else { SEVERAL });
            let _ = self.sender.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        }
        self.sender.load(Ordering::Relaxed) == SEVERAL
    }
}
