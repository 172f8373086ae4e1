//! What a text says, by the scanner, and what it can reach, by the schema model.

use std::hash::{BuildHasher, Hash};
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::protocol::model::{Reach, Snapshot, Viewer};
use crate::protocol::statement::{self, Dialect, Part, Purpose, Scan};

pub(super) fn hash(value: &(impl Hash + ?Sized)) -> u64 {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    HASHER.hash_one(value)
}

#[derive(Debug)]
pub(super) struct Analysis {
    pub scan: Scan,
    pub dialect: Dialect,
    /// The reach of a text with one statement, and a digest of the snapshot and the viewer that it holds for.
    reach: Mutex<Option<(u64, Reach)>>,
}

impl Analysis {
    pub(super) fn new(sql: &[u8], dialect: Dialect) -> Self {
        Self { scan: statement::scan(sql, dialect), dialect, reach: Mutex::default() }
    }
}

/// The model as one session sees it at the moment.
#[derive(Clone, Copy)]
pub(super) struct Classifier<'a> {
    pub schema: &'a Snapshot,
    pub viewer: Viewer<'a>,
    /// The session's own transaction has changed the schema.
    pub has_changed: bool,
}

impl Classifier<'_> {
    /// Whether the snapshot tells how the server would read a statement now.
    pub(super) fn is_current(self) -> bool {
        self.schema.is_current && !self.has_changed
    }

    /// Equal for sessions whose statements mean the same.
    pub(super) fn digest(self) -> u64 {
        hash(&(self.schema.generation, self.viewer.role, self.viewer.search_path))
    }

    /// What one statement of the text `sql` may do.
    pub(super) fn reach(self, sql: &[u8], analysis: &Analysis, part: &Part) -> Reach {
        let classify = || self.schema.model.classify(&sql[part.span.clone()], analysis.dialect, &self.viewer);
        let reach = match part.purpose {
            Purpose::End(_) | Purpose::Savepoint => return Reach::default(),
            _ if analysis.scan.parts().nth(1).is_some() => classify(),
            _ => match &mut *analysis.reach.lock() {
                Some((digest, reach)) if *digest == self.digest() => reach.clone(),
                known => known.insert((self.digest(), classify())).1.clone(),
            },
        };
        if part.purpose == Purpose::Work && !self.is_current() { reach.suspected() } else { reach }
    }

    /// Whether running the text may make a write permanent, given whether a block is open before it.
    pub(super) fn may_commit_write(self, sql: &[u8], analysis: &Analysis, in_block: bool) -> bool {
        analysis.scan.may_commit_write(in_block, |part| self.reach(sql, analysis, part).may_write())
    }
}
