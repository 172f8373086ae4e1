//! All that one server has prepared: the cache, the pooler's own statements and the unnamed one.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

use super::cache::{Cache, ServerName};
use crate::protocol::session::frontend::Target;
use crate::protocol::session::internal::{InternalSet, InternalStatement, StatementListSource, clear_text};
use crate::protocol::session::parsed::Statement;
use crate::protocol::session::pipeline::{Disposition, Pipeline, Undo};
use crate::protocol::session::text::NO_TYPES;

#[derive(Default)]
pub struct ServerStatements {
    pub(super) cache: Cache,
    pub(super) internal: InternalSet,
    pub(super) unnamed: Unnamed,
    source: StatementListSource,
    pub(super) batch: InBatch,
}

/// What a server's unnamed statement is.
#[derive(Default)]
pub(super) enum Unnamed {
    #[default]
    Unknown,
    /// With this many settings besides the context.
    Guard {
        extras: usize,
    },
    Client(Weak<Statement>),
}

impl Unnamed {
    pub(super) fn is(&self, statement: &Arc<Statement>) -> bool {
        matches!(self, Self::Client(held) if held.as_ptr() == Arc::as_ptr(statement))
    }
}

/// What holds until the batch ends.
#[derive(Default)]
pub(super) struct InBatch {
    /// The names of the client's that the server has too, because SQL mentions them.
    pub lent: BTreeSet<Box<[u8]>>,
    /// The names in the DEALLOCATE statements that are on their way.
    pub deallocating: VecDeque<Box<[u8]>>,
    /// The client's Parse was not sent, and its Bind comes next.
    pub skipped_parse: bool,
    /// The body of the latest ParameterDescription that we asked for.
    pub described_types: Box<[u8]>,
    /// Something was parsed, which may have taken a snapshot.
    pub has_snapshot: bool,
}

impl ServerStatements {
    pub fn new(source: StatementListSource) -> Self {
        Self { source, ..Self::default() }
    }

    /// How many named statements the server should have once the pending ones are closed.
    pub fn count(&self) -> usize {
        self.internal.len() + self.cache.len()
    }

    /// Sends the Parse of one of the pooler's statements if the server lacks it, and returns its name.
    pub fn prepare(
        &mut self,
        pipeline: &mut Pipeline,
        statement: InternalStatement,
        disposition: Disposition,
    ) -> [u8; 10] {
        if self.internal.insert(statement) {
            let text = statement.text(self.source);
            pipeline.parse(&statement.name(), text.as_bytes(), NO_TYPES, disposition).undo =
                Undo::Internal(statement);
        }
        statement.name()
    }

    /// Parses a text under a name that is closed ahead of the next message.
    pub fn parse_temporary(
        &mut self,
        pipeline: &mut Pipeline,
        sql: &[u8],
        types: &[u8],
        disposition: Disposition,
    ) -> ServerName {
        let name = self.cache.next_name();
        pipeline.parse(name.as_bytes(), sql, types, disposition);
        self.cache.pending_close.push(name.as_bytes().into());
        name
    }

    /// Runs a statement of the pooler's that is not worth keeping, where the client has no unnamed portal.
    pub fn run_once(&mut self, pipeline: &mut Pipeline, sql: &str, disposition: Disposition) {
        let name = self.parse_temporary(pipeline, sql.as_bytes(), NO_TYPES, disposition);
        pipeline.run(b"", name.as_bytes(), &[], disposition);
    }

    /// Lets go of the long texts that no client has a name for any more.
    pub fn evict_abandoned(&mut self) {
        self.cache.evict_abandoned();
    }

    /// Makes the guard the unnamed statement.
    pub fn prepare_guard(&mut self, pipeline: &mut Pipeline, extras: usize) {
        if !matches!(self.unnamed, Unnamed::Guard { extras: known } if known == extras) {
            let text = clear_text(extras, Some(self.source));
            pipeline.parse(b"", text.as_bytes(), NO_TYPES, Disposition::Handover).undo = Undo::ServerUnnamed;
            self.unnamed = Unnamed::Guard { extras };
        }
    }

    pub fn close_pending(&mut self, pipeline: &mut Pipeline, disposition: Disposition) {
        while let Some(name) = self.cache.pending_close.pop() {
            let pending = pipeline.close(Target::Statement(&name), disposition);
            pending.undo = Undo::ClosedOnServer(name);
        }
    }

    /// Whether something was parsed since the batch began or this was last asked.
    pub fn take_snapshot(&mut self) -> bool {
        std::mem::take(&mut self.batch.has_snapshot)
    }

    /// A Query has run, which destroys the unnamed statement.
    pub fn forget_unnamed(&mut self) {
        self.unnamed = Unnamed::Unknown;
    }

    /// The server has dropped all its named statements.
    pub fn forget_named(&mut self) {
        self.cache.clear();
        self.internal = InternalSet::default();
        self.batch.lent.clear();
    }

    /// A function has deallocated some statements, so all are closed and prepared anew.
    pub fn distrust(&mut self) {
        self.cache.evict_all();
        self.cache.pending_close.extend(std::mem::take(&mut self.internal).names().map(Box::from));
    }

    /// The database may have been hardened since this server was opened. False if it was known to be.
    pub fn assume_hardened(&mut self) -> bool {
        std::mem::replace(&mut self.source, StatementListSource::Hardened) != StatementListSource::Hardened
    }

    /// The schema has changed, and with it perhaps who may share a statement.
    pub fn evict_all(&mut self) {
        self.cache.evict_all();
    }

    /// The plan of a client's unnamed statement must not outlast a handover.
    pub fn forget_clients_unnamed(&mut self) {
        if matches!(self.unnamed, Unnamed::Client(_)) {
            self.forget_unnamed();
        }
    }

    pub fn evict(&mut self, key: u64) {
        self.cache.evict(key);
    }
}
