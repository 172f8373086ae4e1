//! The state of one transaction on one server, which starts afresh with each.

use std::collections::{BTreeSet, VecDeque};

use super::Reported;
use super::choice::Intent;
use super::probe::Probe;
use crate::protocol::wire::PgError;

/// Whether the client had this server for its previous transaction, and has not let go of it since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tenure {
    #[default]
    Fresh,
    Kept,
}

/// What the shell should do next.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Keep relaying.
    Open,
    /// A service login chose this tenant late. Answer with [`Link::retarget`] or [`Link::refuse_next`].
    Wants(Box<str>),
    /// The server is idle and owes nothing.
    #[default]
    Done,
    /// The server is unfit, and nothing of the client's has run. Offer the same input to another.
    Retry,
}

/// Whether the client's next message may be taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Intake {
    #[default]
    Open,
    /// Not before the ledger is empty.
    Barred,
    /// Only COPY data.
    CopyIn,
    /// The unit has ended outside a transaction, and the pooler is tidying up.
    Settling { visible: bool },
}

/// What becomes of the rest of a message that is longer than the buffer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Remainder {
    pub(super) bytes: usize,
    pub(super) forward: bool,
}

/// How far a transaction has come on its server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Untouched,
    /// Statements were parsed or described, which a Sync would end without effect.
    Errands,
    Running,
}

/// The state of one transaction on one server.
#[derive(Default)]
pub(super) struct Exchange {
    pub(super) progress: Progress,
    pub(super) tenure: Tenure,
    pub(super) intake: Intake,
    pub(super) stage: Stage,
    /// Bytes still to come of a client's message that is being forwarded.
    pub(super) upstream: usize,
    pub(super) downstream: Remainder,
    /// Nothing has run and nothing was answered, so another server could take over.
    pub(super) pristine: bool,
    /// The server's settings are not yet those of its profile.
    pub(super) stale: bool,
    pub(super) intent: Intent,
    /// The unit in flight may make a write permanent.
    pub(super) may_commit_write: bool,
    /// The last unit was a Query or FunctionCall.
    pub(super) follows_script: bool,
    /// The context was set for this transaction, or must not be set again.
    pub(super) in_context: bool,
    /// Whether the server is inside a block, if all that was sent succeeds.
    pub(super) in_block: bool,
    /// The pooler has put a block of its own into this unit.
    pub(super) opened_block: bool,
    /// Something was parsed in this unit, which may have taken a snapshot.
    pub(super) has_snapshot: bool,
    /// The transaction has named its tenant, or has read as one.
    pub(super) has_tenant: bool,
    /// It chose its tenant after it had begun.
    pub(super) retargeted: bool,
    /// Bytes of input that were taken while the exchange was pristine.
    pub(super) replayable: usize,
    /// A batch has ended its transaction, so what follows is planned afresh.
    pub(super) at_boundary: bool,
    /// The server skipped a Query because a message of the pooler's failed, and waits for a Sync.
    pub(super) owes_sync: bool,
    /// The client's Parse was not sent, and its Bind comes next.
    pub(super) owes_parse: bool,
    /// Where the messages start that were added for the client's Query, counted from the ledger's end.
    pub(super) added_for_script: usize,
    /// Statements completed in the current Query.
    pub(super) completed: usize,
    /// What the client's next message gets instead of running.
    pub(super) refusal: Option<Box<PgError>>,
    pub(super) revoked: Option<Box<PgError>>,
    /// Bytes of statements that the ledger's notes may keep alive.
    pub(super) unanswered: usize,
    /// The last that the client sent during a COPY was a Sync.
    pub(super) copy_synced: bool,
    /// What the client is told if its statement ends as cancelled.
    pub(super) cancel_reason: Option<Box<PgError>>,
    pub(super) parameter_types: Box<[u8]>,
    /// The client's statement names that the server has for the moment.
    pub(super) lent: BTreeSet<Box<[u8]>>,
    /// The names in the DEALLOCATE statements that are on their way.
    pub(super) deallocating: VecDeque<Box<[u8]>>,
    /// The parameters as the client knew them before, until they have been compared.
    pub(super) reported_before: Option<Reported>,
    pub(super) probe: Probe,
}
