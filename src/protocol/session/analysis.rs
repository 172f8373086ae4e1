//! What a text says, by the scanner, and what it can reach, by the schema model.

use std::sync::{Arc, OnceLock};

use super::recent::hash;
use super::template::{KnownReach, MAX_TEMPLATE, Template};
use crate::protocol::model::{Doubts, Reach, Snapshot, Viewer};
use crate::protocol::statement::{self, Class, Dialect, Part, Purpose, Scan};

/// For how many statements of one text the findings are kept.
const MAX_KNOWN: usize = 64;

#[derive(Debug)]
pub(super) struct Analysis {
    pub scan: Scan,
    pub dialect: Dialect,
    known: Box<[Known]>,
}

/// What has been worked out for one statement of a text.
#[derive(Debug, Default)]
struct Known {
    reach: KnownReach,
    template: OnceLock<Arc<Template>>,
}

impl Analysis {
    pub(super) fn new(sql: &[u8], dialect: Dialect) -> Self {
        let scan = statement::scan(sql, dialect);
        let known = scan.parts().take(MAX_KNOWN).map(|_| Known::default()).collect();
        Self { scan, dialect, known }
    }

    /// The normalised form of one statement of the text `sql`.
    pub(super) fn template(&self, sql: &[u8], part: &Part) -> Arc<Template> {
        let make = || Template::of(&sql[part.span.clone()], self.dialect);
        self.known.get(part.index).map_or_else(make, |known| known.template.get_or_init(make).clone())
    }
}

/// The model as one session sees it at the moment.
#[derive(Clone, Copy)]
pub(super) struct Classifier<'a> {
    pub schema: &'a Snapshot,
    pub viewer: Viewer<'a>,
    pub doubts: Doubts<'a>,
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
        let digest = hash(&(self.schema.generation, self.viewer.role, self.viewer.search_path));
        let Doubts { role, path, temporary } = self.doubts;
        if role || path || !temporary.is_empty() { hash(&(digest, self.doubts)) } else { digest }
    }

    /// What one statement of the text `sql` may do.
    pub(super) fn reach(self, sql: &[u8], analysis: &Analysis, part: &Part) -> Reach {
        if matches!(part.purpose, Purpose::End(_) | Purpose::Savepoint) {
            return Reach::default();
        }
        let (digest, known) = (self.digest(), analysis.known.get(part.index).map(|known| &known.reach));
        let reach = known.and_then(|known| known.get(digest)).unwrap_or_else(|| {
            let reach = self.classify(sql, analysis, part);
            known.inspect(|known| known.set(digest, &reach));
            reach
        });
        if part.purpose == Purpose::Work && !self.is_current() {
            self.schema.model.suspect(reach)
        } else {
            reach
        }
    }

    /// Queries that differ only in their constants are classified once.
    fn classify(self, sql: &[u8], analysis: &Analysis, part: &Part) -> Reach {
        let has_template = part.class == Class::Plain && part.span.len() <= MAX_TEMPLATE;
        let template = has_template.then(|| analysis.template(sql, part));
        template.as_ref().and_then(|template| template.reach.get(self.digest())).unwrap_or_else(|| {
            let reach = self.schema.model.classify(
                &sql[part.span.clone()],
                analysis.dialect,
                &self.viewer,
                self.doubts,
            );
            if let Some(template) = template.filter(|_| !reach.depends_on_constants()) {
                template.reach.set(self.digest(), &reach);
            }
            reach
        })
    }

    /// Whether running the text may make a write permanent, given whether a block is open before it.
    pub(super) fn may_commit_write(self, sql: &[u8], analysis: &Analysis, in_block: bool) -> bool {
        analysis.scan.may_commit_write(in_block, |part| self.reach(sql, analysis, part).may_write())
    }
}
