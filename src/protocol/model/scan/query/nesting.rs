//! Where the scanner stands in a query: its clause at each depth of parentheses, and the CTEs in scope.

use foldhash::HashMap;

use crate::protocol::model::identifier::{Identifier, Qualified};
use crate::protocol::model::scan::settings::OpenCall;

/// This many levels of parentheses cost no allocation.
const USUAL_DEPTH: usize = 16;

#[derive(Clone, Copy, Default)]
pub(super) struct Level {
    /// Whether FROM begins a list of tables here, unlike in `extract(year FROM …)`.
    pub is_query: bool,
    pub in_from: bool,
    pub in_with: bool,
    /// Whether USING begins a list of tables here, as in DELETE and MERGE.
    pub takes_using: bool,
    pub takes_into: bool,
}

/// A name that WITH defines.
struct CommonTable {
    name: Identifier,
    depth: usize,
    /// Until its own query has ended, the name still means a real table, unless the WITH is recursive.
    is_visible: bool,
}

#[derive(Default)]
pub(in crate::protocol::model::scan) struct Query {
    pub calls: Vec<OpenCall>,
    pub drops_on_commit: bool,
    /// For SELECT INTO, whether the table is permanent.
    pub(super) creates_table: Option<bool>,
    pub(super) level: Level,
    pub(super) expects_relation: bool,
    pub(super) open_cases: usize,
    /// The table that the latest INSERT or UPDATE writes.
    pub(super) target: Option<Qualified>,
    /// Names read in the list of a WITH RECURSIVE, which may yet turn out to be those of later CTEs.
    pub(super) undecided: Vec<Qualified>,
    /// The depth of the outermost WITH RECURSIVE whose list has not ended.
    pub(super) recursive_at: Option<usize>,
    depth: usize,
    outer: [Level; USUAL_DEPTH],
    deeper: Vec<Level>,
    common_tables: Vec<CommonTable>,
    visible: HashMap<Identifier, usize>,
}

impl Query {
    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn expect_from(&mut self) {
        self.level.is_query = true;
    }

    /// A parenthesis where a table is expected may hold a join.
    pub(super) fn open(&mut self, expects_relation: bool) {
        match self.outer.get_mut(self.depth) {
            Some(place) => *place = self.level,
            None => self.deeper.push(self.level),
        }
        self.depth += 1;
        self.level = Level { in_from: expects_relation, ..Level::default() };
        self.expects_relation = expects_relation;
    }

    pub(super) fn close(&mut self) {
        let Some(depth) = self.depth.checked_sub(1) else { return };
        self.depth = depth;
        self.level = self.outer.get(depth).copied().or_else(|| self.deeper.pop()).unwrap_or_default();
        while let Some(table) = self.common_tables.pop_if(|table| table.depth > depth) {
            if let Some(count) = self.visible.get_mut(&table.name).filter(|_| table.is_visible) {
                *count -= 1;
            }
        }
    }

    /// Begins a SELECT, INSERT or the like, which ends the list of a WITH.
    pub(super) fn begin(&mut self, level: Level) {
        self.reveal();
        self.recursive_at.take_if(|depth| *depth >= self.depth);
        self.level = level;
    }

    pub(super) fn define(&mut self, name: Identifier) {
        self.reveal();
        self.common_tables.push(CommonTable { name, depth: self.depth, is_visible: false });
        if self.recursive_at.is_some() {
            self.reveal();
        }
    }

    fn reveal(&mut self) {
        let is_due = |table: &&mut CommonTable| table.depth == self.depth && !table.is_visible;
        if let Some(table) = self.common_tables.last_mut().filter(is_due) {
            table.is_visible = true;
            *self.visible.entry(table.name).or_default() += 1;
        }
    }

    pub(super) fn is_common_table(&self, name: &Identifier) -> bool {
        self.visible.get(name).is_some_and(|count| *count > 0)
    }
}
