//! What the pooler knows of a server connection, and the link that joins one to a client for a transaction.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

use super::cache::Cache;
use super::ledger::{Entry, Fate, Note, Reply};
use super::own::{Census, OwnSet};
use super::prepared::Statement;
use super::probe::Probe;
use super::profile::{Context, PlanScope, Profile};
use super::{Binding, Host, Outbox, Reported, Session, Turn};
use crate::wire::{Refusal, Status, to_server};

/// What one server connection holds.
#[derive(Default)]
pub(crate) struct ServerState {
    pub(super) reported: Reported,
    /// What its session-level settings are known to be.
    pub(super) applied: Option<Profile>,
    /// Whose transaction it runs or ran last.
    pub(super) profile: Option<Profile>,
    pub(super) turn: Option<Turn>,
    pub(super) scope: PlanScope,
    pub(super) seal: String,
    pub(super) plans_leak: bool,
    pub(super) census: Census,
    pub(super) own: OwnSet,
    pub(super) cache: Cache,
    pub(super) unnamed: Unnamed,
    pub(super) ledger: VecDeque<Entry>,
    /// Open portals whose execution the session must notice.
    pub(super) portals: Vec<(Box<[u8]>, Arc<Statement>)>,
    /// The start of the latest statement, for the slow-query log.
    pub(super) text: Vec<u8>,
    /// It may serve out its transaction, but nobody after.
    pub(super) condemned: bool,
    pub(super) exchange: Exchange,
}

/// What a server's unnamed statement is.
#[derive(Default)]
pub(super) enum Unnamed {
    #[default]
    Unknown,
    Guard,
    Client(Weak<Statement>),
}

impl Unnamed {
    pub(super) fn is(&self, statement: &Arc<Statement>) -> bool {
        matches!(self, Self::Client(held) if held.as_ptr() == Arc::as_ptr(statement))
    }
}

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
    /// The server's previous transaction was not this client's previous one.
    pub(super) follows_another: bool,
    /// The context was set for this transaction, or must not be set again.
    pub(super) in_context: bool,
    /// Whether the server is inside a block, if all that was sent succeeds.
    pub(super) in_block: bool,
    /// The pooler has put a block of its own into this unit.
    pub(super) opened_block: bool,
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
    pub(super) refusal: Option<Box<Refusal>>,
    pub(super) revoked: Option<Box<Refusal>>,
    /// Bytes of statements that the ledger's notes may keep alive.
    pub(super) unanswered: usize,
    /// The last that the client sent during a COPY was a Sync.
    pub(super) copy_synced: bool,
    /// What the client is told if its statement ends as cancelled.
    pub(super) cancel_reason: Option<Box<Refusal>>,
    pub(super) parameter_types: Box<[u8]>,
    /// The client's statement names that the server has for the moment.
    pub(super) lent: BTreeSet<Box<[u8]>>,
    /// The names in the DEALLOCATE statements that are on their way.
    pub(super) deallocating: VecDeque<Box<[u8]>>,
    /// The parameters as the client knew them before, until they have been compared.
    pub(super) reported_before: Option<Reported>,
    pub(super) probe: Probe,
}

impl ServerState {
    pub(crate) fn new(parameters: &[(String, String)], census: Census) -> Self {
        Self { reported: Reported::new(parameters), census, ..Self::default() }
    }

    /// Whether the server must be closed instead of being used again.
    pub(crate) fn is_condemned(&self) -> bool {
        self.condemned
    }

    pub(crate) fn condemn(&mut self) {
        self.condemned = true;
    }

    pub(crate) fn reported(&self) -> &Reported {
        &self.reported
    }

    /// The name of the tenant that it ran a transaction for last.
    pub(crate) fn tenant(&self) -> Option<&str> {
        self.profile.as_ref().map(|profile| &*profile.context.tenant)
    }

    /// Whether a function may have left something that others can feel, such as a lock. A handover would clear
    /// it, but a server that stays idle has none, so the pool runs [`Self::SWEEP`] on it.
    pub(crate) fn has_leftovers(&self) -> bool {
        self.has_run()
    }

    pub(crate) const SWEEP: &str =
        "CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all()";

    /// [`Self::SWEEP`] has succeeded.
    pub(crate) fn swept(&mut self) {
        (self.exchange.stage, self.unnamed) = (Stage::Untouched, Unnamed::Unknown);
    }

    /// Whether a cancel now would meet a statement of the client's, or what goes ahead of one.
    pub(crate) fn can_cancel(&self) -> bool {
        self.is_working() && !matches!(self.exchange.intake, Intake::Settling { .. })
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.exchange.progress
    }

    /// Whether the input taken so far may have to be offered again.
    pub(crate) fn may_retry(&self) -> bool {
        self.exchange.pristine
    }

    /// Whether the server has been asked for something that it has not finished.
    pub(crate) fn is_working(&self) -> bool {
        !self.ledger.is_empty()
    }

    /// Whether the client has had only part of a message, so that no other may be put after it.
    pub(crate) fn is_mid_reply(&self) -> bool {
        self.exchange.downstream.forward && self.exchange.downstream.bytes > 0
    }

    /// Whether the server waits for the client, with a statement sent in full.
    pub(crate) fn takes_input(&self) -> bool {
        self.exchange.upstream > 0 || matches!(self.exchange.intake, Intake::Open | Intake::CopyIn)
    }

    /// Whether the client has only prepared statements, so that [`Link::park`] can free the server unnoticed.
    pub(crate) fn can_park(&self) -> bool {
        self.exchange.stage == Stage::Errands && self.exchange.intake == Intake::Open
    }

    /// Whether any of the client's statements ran.
    pub(crate) fn has_run(&self) -> bool {
        self.exchange.stage == Stage::Running
    }

    pub(crate) fn latest_text(&self) -> &[u8] {
        &self.text
    }

    /// Replaces the error of a statement that the pooler is about to cancel.
    pub(crate) fn explain_cancel(&mut self, reason: Refusal) {
        self.exchange.cancel_reason = Some(Box::new(reason));
    }
}

/// A client and a server, joined.
pub(crate) struct Link<'a> {
    pub(crate) session: &'a mut Session,
    pub(crate) server: &'a mut ServerState,
    pub(crate) out: &'a mut Outbox,
    pub(crate) host: &'a dyn Host,
}

impl Link<'_> {
    /// Starts a transaction. `seal` makes the seal for the context's tenant, and is called only if the server
    /// has to be set up.
    pub(crate) fn attach(
        &mut self,
        context: &Arc<Context>,
        tenure: Tenure,
        plans_leak: bool,
        seal: impl FnOnce(&mut String),
    ) {
        let session = &mut *self.session;
        let names_tenant =
            session.binding != Binding::Service || session.chosen.as_ref() == Some(&context.id);
        let profile = Profile { context: context.clone(), settings: session.settings.clone(), names_tenant };
        let follows_another = self.server.turn != Some(session.turn);
        session.turn.1 += 1;
        self.server.turn = Some(session.turn);
        let stale = self.server.applied.as_ref() != Some(&profile)
            || self.server.plans_leak != plans_leak
            || follows_another && session.reads_sequences;
        if stale {
            self.server.plans_leak = plans_leak;
            self.adopt(profile, seal);
        }
        self.server.exchange = Exchange {
            progress: Progress::Open,
            tenure,
            pristine: tenure == Tenure::Fresh,
            stale,
            follows_another,
            reported_before: Some(self.session.reported.clone()),
            ..Exchange::default()
        };
    }

    pub(super) fn adopt(&mut self, profile: Profile, seal: impl FnOnce(&mut String)) {
        self.server.seal.clear();
        if !profile.context.id.is_empty() {
            seal(&mut self.server.seal);
        }
        self.server.scope = profile.plan_scope(self.server.plans_leak);
        self.server.applied = None;
        self.server.profile = Some(profile);
    }

    pub(super) fn context(&self) -> Option<&Context> {
        self.server.profile.as_ref().map(|profile| &*profile.context)
    }

    /// Fails the client's next message.
    pub(crate) fn refuse_next(&mut self, refusal: Refusal) {
        self.server.exchange.refusal = Some(Box::new(refusal));
        self.server.exchange.progress = Progress::Open;
    }

    /// Fails every further statement of this transaction, except those that roll it back.
    pub(crate) fn revoke(&mut self, refusal: Refusal) {
        self.server.exchange.revoked = Some(Box::new(refusal));
    }

    /// Ends the unit with a Sync that the client knows nothing of.
    pub(crate) fn park(&mut self) {
        self.sync(Fate::Swallow);
    }

    /// Sets the server up and runs nothing, to learn whether it takes the client's settings.
    pub(crate) fn rehearse(&mut self) {
        self.freshen();
        self.park();
    }

    /// Ends an open transaction and clears all session state, for a client that has gone. Returns false, and
    /// does nothing, where the server is in the middle of something.
    pub(crate) fn clean_up(&mut self) -> bool {
        let exchange = &self.server.exchange;
        let between_units = exchange.progress == Progress::Done || self.session.status != Status::Idle;
        if !between_units || self.server.is_working() || self.session.skipping || exchange.upstream > 0 {
            return false;
        }
        if self.session.status != Status::Idle {
            to_server::query(&mut self.out.to_server, "ROLLBACK");
            self.expect(Reply::Script, Fate::Handover, Note::None);
        }
        to_server::query(&mut self.out.to_server, "DISCARD ALL");
        self.expect(Reply::Script, Fate::Handover, Note::None);
        let downstream = Remainder { forward: false, ..self.server.exchange.downstream };
        self.server.exchange =
            Exchange { progress: Progress::Open, intake: Intake::Barred, downstream, ..Exchange::default() };
        self.server.forget_statements();
        (self.server.applied, self.server.profile, self.server.unnamed) = (None, None, Unnamed::Unknown);
        true
    }

    pub(super) fn expect(&mut self, reply: Reply, fate: Fate, note: Note) {
        self.server.ledger.push_back(Entry { reply, fate, note });
    }

    pub(super) fn sync(&mut self, fate: Fate) {
        self.out.to_server.extend_from_slice(to_server::SYNC);
        self.expect(Reply::Ready, fate, Note::None);
        if self.server.exchange.intake == Intake::Open {
            self.server.exchange.intake = Intake::Barred;
        }
    }

    /// Takes no more messages until all that was sent has been answered.
    pub(super) fn barrier(&mut self) {
        self.out.to_server.extend_from_slice(to_server::FLUSH);
        self.server.exchange.intake = Intake::Barred;
    }
}

impl ServerState {
    /// A function has deallocated some statements, so all are closed and prepared anew.
    pub(super) fn distrust_statements(&mut self) {
        self.cache.evict_all();
        self.cache.strays.extend(std::mem::take(&mut self.own).names().map(Box::from));
    }

    pub(super) fn forget_statements(&mut self) {
        self.cache.clear();
        self.own = OwnSet::default();
        self.exchange.lent.clear();
    }
}
