//! What the pooler knows of a server connection, and what the shell may ask about it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::cache::Cache;
use super::exchange::{Exchange, Intake, Progress, Stage};
use super::ledger::Entry;
use super::own::{Census, OwnSet};
use super::prepared::Statement;
use super::profile::{PlanScope, Profile};
use super::{Reported, Turn};
use crate::protocol::wire::PgError;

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
    /// A client's statement has run since it was last cleared.
    pub(super) has_leftovers: bool,
    pub(super) exchange: Exchange,
}

/// What a server's unnamed statement is.
#[derive(Default)]
pub(super) enum Unnamed {
    #[default]
    Unknown,
    /// With room for this many settings besides the context.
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
        self.has_leftovers
    }

    pub(crate) const SWEEP: &str =
        "CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all()";

    /// Takes a ParameterStatus that came outside any transaction, as after a reload of `postgresql.conf`.
    pub(crate) fn hear(&mut self, parameter: &[u8]) {
        self.condemned |= self.reported.hear(parameter).is_none();
    }

    /// [`Self::SWEEP`] has succeeded.
    pub(crate) fn swept(&mut self) {
        (self.has_leftovers, self.unnamed) = (false, Unnamed::Unknown);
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
    pub(crate) fn explain_cancel(&mut self, reason: PgError) {
        self.exchange.cancel_reason = Some(Box::new(reason));
    }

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
