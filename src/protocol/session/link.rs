//! The link that joins a client to a server for one transaction. Most of the core's files add methods to it.

use std::sync::Arc;

use super::choice::{Choice, Intended, Intent};
use super::exchange::{Exchange, Intake, Progress, Remainder, Tenure};
use super::ledger::{Entry, Fate, Note, Reply};
use super::profile::{Context, Profile};
use super::server::{ServerState, Unnamed};
use super::{Binding, Host, Outbox, Session};
use crate::protocol::wire::{PgError, Status, to_server};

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
        let intended = match &session.choice {
            _ if session.binding != Binding::Service => Intended::ServersTenant,
            Choice::Tenant(id) if *id == context.id => Intended::ServersTenant,
            Choice::Tenant(_) => Intended::AnotherTenant,
            Choice::Nobody => Intended::Nobody,
            Choice::Refused => Intended::Refused,
        };
        let names_tenant = intended == Intended::ServersTenant;
        let profile =
            Profile { context: context.clone(), settings: session.settings.under(context), names_tenant };
        let follows_another = self.server.turn != Some(session.turn);
        session.turn.1 += 1;
        self.server.turn = Some(session.turn);
        let stale = self.server.applied.as_ref() != Some(&profile)
            || self.server.plans_leak != plans_leak
            || follows_another;
        if stale {
            self.server.plans_leak = plans_leak;
            self.adopt(profile, seal);
        }
        self.server.exchange = Exchange {
            progress: Progress::Open,
            tenure,
            pristine: tenure == Tenure::Fresh,
            stale,
            intent: Intent::new(intended),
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
    pub(crate) fn refuse_next(&mut self, refusal: PgError) {
        self.server.exchange.refusal = Some(Box::new(refusal));
        self.server.exchange.progress = Progress::Open;
    }

    /// Fails every further statement of this transaction, except those that roll it back.
    pub(crate) fn revoke(&mut self, refusal: PgError) {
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
        self.server.has_leftovers = false;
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
