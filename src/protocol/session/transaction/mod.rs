//! The state of one transaction on one server, which is replaced whole when the next begins.

mod batch;
mod count;
mod portals;
mod probe;
mod savepoints;
mod tenant;
mod viewer;

use self::batch::Batch;
use self::count::TransactionCount;
use self::portals::Portals;
pub(super) use self::probe::{Findings, Probe, TenantChange};
use self::savepoints::Savepoints;
pub(super) use self::tenant::{Intended, TenantCheck, TenantTracker};
use self::viewer::ViewerTracker;
use super::pipeline::Drained;
use super::rules::{Channel, Checkout};
use super::sequences::SequenceUse;
use crate::protocol::wire::{PgError, Status};

/// What the transaction waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// Nothing: the server has had no transaction yet.
    #[default]
    Unused,
    /// The client's next message.
    Open,
    /// All replies that are owed. `then_sync` if the server then skips until a Sync that we must send.
    AwaitingReplies {
        then_sync: bool,
    },
    /// COPY data. `after_sync` if the client's latest message was a Sync, which PostgreSQL ignores during a COPY
    /// but answers if the COPY had just failed.
    CopyIn {
        after_sync: bool,
    },
    /// The relay's answer to a late choice of this tenant.
    Choosing(Box<str>),
    /// The replies to our own closing steps, such as a probe. Then the client gets ReadyForQuery, if it is owed one.
    Settling {
        owes_ready: bool,
    },
    Done(Drained),
    /// The server is unfit, and nothing of the client's has run.
    Retry(Drained),
}

/// What the relay should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<'a> {
    /// Keep relaying.
    Open,
    /// A service login chose this tenant late. Answer with `Link::retarget` or `Link::refuse_next`.
    Wants(&'a str),
    /// The server is idle and owes nothing.
    Done,
    /// Close the server, and offer the same input to another.
    Retry,
}

/// How far the client's own work has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Untouched,
    /// Statements were parsed or described, which a Sync would end without effect.
    PrepareOnly,
    Running,
}

#[derive(Default)]
pub(super) struct Transaction {
    phase: Phase,
    stage: Stage,
    /// What goes ahead of its first statement has been sent.
    has_started: bool,
    checkout: Checkout,
    context: ContextState,
    /// What the client's next message gets instead of running.
    refusal: Option<Box<PgError>>,
    /// What every further statement gets, except one that rolls back.
    revocation: Option<Box<PgError>>,
    schema_change: SchemaChange,
    pub viewer: ViewerTracker,
    /// The check that must follow each Execute of the portal that was bound last, and whether one is owed.
    pub after_execute: Option<TenantCheck>,
    pub owed_check: Option<TenantCheck>,
    /// The client's channels that the server listens on for its length.
    pub lent_channels: Vec<Channel>,
    pub count: TransactionCount,
    pub batch: Batch,
    pub portals: Portals,
    pub tenant: TenantTracker,
    pub savepoints: Savepoints,
    pub probe: Probe,
    pub sequences: SequenceUse,
}

/// Whether a transaction has changed the schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchemaChange {
    #[default]
    None,
    /// It ran SQL that is put together at run time.
    Possible,
    /// A statement of its own, or code that one reaches, has DDL in it.
    Written,
}

/// Whether the tenant setting is known to be right for this transaction.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ContextState {
    /// A function may have changed it since we set it.
    #[default]
    Due,
    InPlace,
    /// The transaction chose its tenant after it had begun, so no handover has sent the seal and its settings.
    ChosenLate,
}

impl Transaction {
    pub(super) fn new(checkout: Checkout, intended: Intended, probe: Probe) -> Self {
        Self { phase: Phase::Open, checkout, tenant: TenantTracker::new(intended), probe, ..Self::default() }
    }

    pub(super) fn phase(&self) -> &Phase {
        &self.phase
    }

    pub(super) fn enter(&mut self, phase: Phase) {
        debug_assert!(!matches!(self.phase, Phase::Unused | Phase::Done(_) | Phase::Retry(_)), "it is over");
        self.phase = phase;
    }

    /// Takes no more of the client's messages until all that was sent has been answered.
    pub(super) fn await_replies(&mut self) {
        if matches!(self.phase, Phase::Open | Phase::CopyIn { .. }) {
            self.phase = Phase::AwaitingReplies { then_sync: false };
        }
    }

    pub(super) fn progress(&self) -> Progress<'_> {
        match &self.phase {
            Phase::Choosing(id) => Progress::Wants(id),
            Phase::Unused | Phase::Done(_) => Progress::Done,
            Phase::Retry(_) => Progress::Retry,
            _ => Progress::Open,
        }
    }

    pub(super) fn end_batch(&mut self, status: Status, was_query: bool) {
        self.batch = Batch::after(status, was_query);
    }

    /// True the first time that it is asked.
    pub(super) fn take_start(&mut self) -> bool {
        !std::mem::replace(&mut self.has_started, true)
    }

    pub(super) fn stage(&self) -> Stage {
        self.stage
    }

    pub(super) fn reach(&mut self, stage: Stage) {
        self.stage = self.stage.max(stage);
    }

    pub(super) fn schema_change(&self) -> SchemaChange {
        self.schema_change
    }

    pub(super) fn note_schema_change(&mut self, change: SchemaChange) {
        self.schema_change = self.schema_change.max(change);
    }

    pub(super) fn checkout(&self) -> Checkout {
        self.checkout
    }

    pub(super) fn context(&self) -> ContextState {
        self.context
    }

    /// A late choice stays in force to the transaction's end.
    pub(super) fn set_context(&mut self, state: ContextState) {
        if self.context != ContextState::ChosenLate {
            self.context = state;
        }
    }

    pub(super) fn refuse_next(&mut self, refusal: PgError) {
        self.refusal = Some(Box::new(refusal));
    }

    pub(super) fn take_refusal(&mut self) -> Option<PgError> {
        self.refusal.take().map(|refusal| *refusal)
    }

    pub(super) fn revoke(&mut self, refusal: PgError) {
        self.revocation = Some(Box::new(refusal));
    }

    pub(super) fn revocation(&self) -> Option<&PgError> {
        self.revocation.as_deref()
    }
}
