//! The state of one client's session.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;

use super::channels::Channels;
use super::deferred::Deferred;
use super::settings::Settings;
use super::unread::Unread;
use crate::protocol::session::frontend::{Frame, Request};
use crate::protocol::session::prepared::ClientStatements;
use crate::protocol::session::reported::Reported;
use crate::protocol::session::rules::{Binding, Context, Rules};
use crate::protocol::session::sequences::ClientSequences;
use crate::protocol::session::setup::Turn;
use crate::protocol::session::transaction::Intended;
use crate::protocol::statement::{Dialect, PinReason};
use crate::protocol::wire::{PgError, Setting, Severity, Status, to_client};
use crate::util::memory::Share;

/// Going through this many effects takes a few milliseconds.
const MAX_WORK: usize = 20_000;

/// What the client's statements have come to since the relay last took it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub statements: u64,
    pub rows: u64,
    pub errors: u64,
}

/// What a service login has chosen for its session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Nobody,
    Tenant(Box<str>),
    /// The latest choice was refused, so nothing runs until another succeeds.
    Refused,
}

impl Choice {
    pub fn id(&self) -> Option<&str> {
        if let Self::Tenant(id) = self { Some(id) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SkipCause {
    ServerError,
    Refusal,
}

pub struct Session {
    pub rules: Rules,
    pub tally: Tally,
    pub(in crate::protocol::session) binding: Binding,
    pub(in crate::protocol::session) choice: Choice,
    pub(in crate::protocol::session) settings: Settings,
    pub(in crate::protocol::session) statements: ClientStatements,
    pub(in crate::protocol::session) sequences: ClientSequences,
    /// The transaction status that the client was last told.
    pub(in crate::protocol::session) status: Status,
    /// The opening statements of a transaction, which were answered and which no server has seen yet.
    pub(in crate::protocol::session) deferred: Vec<Deferred>,
    /// An extended-protocol message failed, so all up to the next Sync is dropped.
    pub(in crate::protocol::session) skipping: Option<SkipCause>,
    /// Bytes still to come of a message that is being dropped.
    pub(in crate::protocol::session) dropping: usize,
    pub(in crate::protocol::session) pin: Option<PinReason>,
    /// A reason to keep its server that no probe can see, and that lasts until DISCARD ALL.
    pub(in crate::protocol::session) unseen_pin: Option<PinReason>,
    pub(in crate::protocol::session) turn: Turn,
    /// `None` while it listens on none.
    pub(in crate::protocol::session) channels: Option<Box<Channels>>,
    pub(super) unread: Option<Unread>,
    /// How many effects of statements have been gone through since the relay last let other clients run.
    pub(in crate::protocol::session) work: usize,
    reported: Reported,
    dialect: Dialect,
    /// The context of the latest transaction, and of the latest that had a tenant.
    latest: Option<Arc<Context>>,
    last_tenant: Option<Arc<Context>>,
}

impl Session {
    /// `reported` is what the client was told of its parameters at login.
    pub fn new(
        rules: Rules,
        binding: Binding,
        startup: Arc<[Setting]>,
        reported: Reported,
        share: &Arc<Share>,
    ) -> Self {
        static SESSIONS: AtomicU64 = AtomicU64::new(0);
        Self {
            rules,
            tally: Tally::default(),
            binding,
            choice: Choice::Nobody,
            settings: Settings::new(binding, startup),
            statements: ClientStatements::new(share),
            sequences: ClientSequences::default(),
            status: Status::Idle,
            deferred: Vec::new(),
            skipping: None,
            dropping: 0,
            pin: None,
            unseen_pin: None,
            turn: Turn(SESSIONS.fetch_add(1, Ordering::Relaxed), 0),
            channels: None,
            unread: None,
            work: 0,
            dialect: reported.dialect(),
            reported,
            latest: None,
            last_tenant: None,
        }
    }

    /// An empty session to keep its place while it is on another thread.
    pub fn stand_in(&self) -> Self {
        Self::new(self.rules.clone(), self.binding, Arc::default(), Reported::default(), self.share())
    }

    /// Of the pooler's memory.
    pub fn share(&self) -> &Arc<Share> {
        self.statements.share()
    }

    pub fn has_long_statement(&self) -> bool {
        self.statements.has_long_text()
    }

    /// Whether it has stopped taking input so that other clients can run.
    pub(in crate::protocol::session) fn has_had_its_turn(&self) -> bool {
        self.work > MAX_WORK
    }

    /// Tells whether it has stopped so, and lets it go on.
    pub fn end_turn(&mut self) -> bool {
        std::mem::take(&mut self.work) > MAX_WORK
    }

    pub fn channels(&mut self) -> Option<&mut Channels> {
        self.channels.as_deref_mut()
    }

    /// The relay has seen that it listens no more.
    pub fn forget_channels(&mut self) {
        self.channels = None;
    }

    /// The id that a service login has chosen for its session.
    pub fn chosen_tenant(&self) -> Option<&str> {
        self.choice.id()
    }

    /// The same, or else for the transaction that it has opened.
    pub fn next_tenant(&self) -> Option<&str> {
        self.deferred_choice().or_else(|| self.choice.id())
    }

    pub fn is_choice_refused(&self) -> bool {
        self.choice == Choice::Refused
    }

    /// Its server has been closed.
    pub fn unpin(&mut self) {
        self.pin = None;
    }

    pub fn pin(&self) -> Option<PinReason> {
        self.pin
    }

    pub(in crate::protocol::session) fn last_tenant(&self) -> Option<&Context> {
        self.last_tenant.as_deref()
    }

    pub(in crate::protocol::session) fn refuse_choice(&mut self) {
        self.choice = Choice::Refused;
    }

    pub(in crate::protocol::session) fn choice_succeeded(&mut self) {
        if self.choice == Choice::Refused {
            self.choice = Choice::Nobody;
        }
    }

    /// Whom a transaction starts as, on a server that is set up for the tenant with this id.
    pub(in crate::protocol::session) fn intended(&self, servers_id: &str) -> Intended {
        match &self.choice {
            _ if self.binding != Binding::Service => Intended::ServersTenant,
            Choice::Tenant(id) if **id == *servers_id => Intended::ServersTenant,
            Choice::Tenant(_) => Intended::AnotherTenant,
            Choice::Nobody => Intended::Nobody,
            Choice::Refused => Intended::Refused,
        }
    }

    /// Whether `id` is a tenant's, and the client last ran as another.
    pub fn ran_as_other_than(&self, id: &str) -> bool {
        !id.is_empty() && self.last_tenant.as_ref().is_some_and(|last| *last.id != *id)
    }

    /// Whether the client believes that it is inside a transaction block.
    pub fn in_block(&self) -> bool {
        self.status != Status::Idle
    }

    pub fn reported(&self) -> &Reported {
        &self.reported
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(in crate::protocol::session) fn is_tenant_setting(&self, name: &[u8]) -> bool {
        name.eq_ignore_ascii_case(self.rules.tenant_setting.as_bytes())
    }

    /// Notes the context of a transaction that has ended, and tells whether the one before had the same.
    pub(in crate::protocol::session) fn note_context(&mut self, context: &Arc<Context>) -> bool {
        let is_same = self.latest.as_ref().is_some_and(|latest| Arc::ptr_eq(latest, context));
        if !is_same {
            self.latest = Some(context.clone());
            if !context.id.is_empty() {
                self.last_tenant = Some(context.clone());
            }
        }
        is_same
    }

    /// Tells the client of the parameters that differ from what it knows.
    pub(in crate::protocol::session) fn announce(&mut self, reported: &Reported, out: &mut BytesMut) {
        if *reported != self.reported {
            reported.announce(&self.reported, out);
            (self.reported, self.dialect) = (reported.clone(), reported.dialect());
        }
    }

    /// Drops what `input` has of a message that is being dropped, and returns how many bytes.
    pub(in crate::protocol::session) fn drop_rest(&mut self, input: &[u8]) -> usize {
        let count = self.dropping.min(input.len());
        self.dropping -= count;
        count
    }

    /// Answers a message with an error, as PostgreSQL would, while there is no server.
    pub(super) fn fail(&mut self, frame: &Frame<'_>, refusal: &PgError, out: &mut BytesMut) {
        refusal.write(Severity::Error, out);
        self.dropping = frame.missing;
        if self.status == Status::InBlock {
            self.status = Status::Failed;
        }
        if matches!(frame.request, Request::Query(_) | Request::Parse { name: [], .. }) {
            self.statements.remove(b"");
        }
        match frame.request {
            Request::Query(_) | Request::FunctionCall => to_client::ready(out, self.status),
            _ => self.skipping = Some(SkipCause::Refusal),
        }
    }
}
