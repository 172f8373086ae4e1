//! Puts the tenant in place, and clears away whoever came before.
//!
//! A handover resets a server and sets the context for its session, so that it outlasts a COMMIT or a
//! savepoint in the middle of a unit. Each transaction then sets it again, in case a function changed it. All
//! of this goes ahead of the client's message with no Sync between, so a failure skips that message.

use std::sync::Arc;

use super::Binding;
use super::cache::PREFIX;
use super::exchange::{Progress, Stage, Tenure};
use super::ledger::{Fate, Note, Reply};
use super::link::Link;
use super::own::{Own, guard_text};
use super::prepared::hash;
use super::profile::{Context, Profile, lookup};
use super::server::Unnamed;
use crate::protocol::seal;
use crate::protocol::statement::{Class, Scope};
use crate::protocol::wire::{Status, to_server};

/// Which portal the pooler's statements run in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Portal {
    /// The client has none, or is about to replace it.
    Unnamed,
    Own,
}

impl Portal {
    fn name(self) -> &'static [u8] {
        if self == Self::Own { PREFIX } else { b"" }
    }
}

fn is_local(scope: Scope) -> &'static [u8] {
    if scope == Scope::Transaction { &[1] } else { &[0] }
}

impl Link<'_> {
    /// Runs one of the pooler's statements, and gives its result this note.
    pub(super) fn run_own(&mut self, own: Own, parameters: &[&[u8]], portal: Portal, fate: Fate, note: Note) {
        self.prepare_own(own, fate);
        self.run_named(&own.name(), parameters, portal, fate, note);
    }

    pub(super) fn run_named(
        &mut self,
        name: &[u8],
        parameters: &[&[u8]],
        portal: Portal,
        fate: Fate,
        note: Note,
    ) {
        to_server::run(&mut self.out.to_server, portal.name(), name, parameters);
        self.expect_run(portal, fate, note);
    }

    /// Awaits the replies to a Bind and its Execute, and closes a portal that the client might come across.
    fn expect_run(&mut self, portal: Portal, fate: Fate, note: Note) {
        self.expect(Reply::Ack, fate, Note::None);
        self.expect(Reply::Result, fate, note);
        if portal == Portal::Own {
            to_server::about(&mut self.out.to_server, b'C', b'P', portal.name());
            self.expect(Reply::Ack, fate, Note::None);
        }
    }

    pub(super) fn prepare_own(&mut self, own: Own, fate: Fate) {
        if self.server.own.insert(own) {
            to_server::parse_text(&mut self.out.to_server, &own.name(), &self.server.census.fill(own.text()));
            self.expect(Reply::Ack, fate, Note::Own(own));
        }
    }

    fn step(&mut self, own: Own, fate: Fate) {
        self.run_own(own, &[], Portal::Unnamed, fate, Note::None);
    }

    /// Hands the server over to this client, if it was set up for another.
    pub(super) fn freshen(&mut self) {
        if !std::mem::take(&mut self.server.exchange.stale) {
            return;
        }
        let Some(profile) = self.server.profile.clone() else { return };
        self.close_strays(Fate::Handover);
        self.step(Own::Begin, Fate::Handover);
        self.step(Own::ResetAll, Fate::Handover);
        let mut application = "";
        if self.server.exchange.tenure == Tenure::Fresh {
            application =
                lookup(&profile.settings, "application_name").filter(|name| name.is_ascii()).unwrap_or("");
            self.guard(&profile, application);
            // A forgery that ran ahead of the guard could have deallocated itself to get past it.
            for own in [Own::Begin, Own::ResetAll] {
                to_server::about(&mut self.out.to_server, b'D', b'S', &own.name());
                self.expect(Reply::Description, Fate::Handover, Note::None);
            }
            for own in [Own::CloseAll, Own::Unlisten, Own::DiscardTemp, Own::DiscardSequences] {
                self.step(own, Fate::Handover);
            }
        } else {
            if self.changes_tenant(&profile.context.id) {
                for own in [Own::CloseAll, Own::DiscardTemp, Own::DiscardSequences] {
                    self.step(own, Fate::Handover);
                }
            }
            self.step(Own::ResetRole, Fate::Handover);
            self.set_context(Scope::Session, Portal::Unnamed, Fate::Handover);
        }
        // Functions keep plans of their own, which may have a tenant baked in as well.
        if self.server.plans_leak {
            self.step(Own::DiscardPlans, Fate::Handover);
        }
        for (name, value) in profile.all_settings() {
            if name != "application_name" || application.is_empty() {
                self.set(name, value, Scope::Session, Portal::Unnamed, Fate::Handover);
            }
        }
        self.step(Own::Commit, Fate::Handover);
        self.server.applied = Some(profile);
        self.server.exchange.in_context = true;
    }

    /// Whether a server that the client has kept ran for a tenant other than this one.
    pub(super) fn changes_tenant(&self, id: &str) -> bool {
        self.server.exchange.tenure == Tenure::Kept && self.session.ran_as_other_than(id)
    }

    fn guard(&mut self, profile: &Profile, application: &str) {
        let needed = usize::from(!self.server.seal.is_empty()) + usize::from(!application.is_empty());
        let extras = self.prepare_guard(needed);
        let statements = ((self.server.own.len() + self.server.cache.len()) as i64).to_be_bytes();
        // Whoever came before may have seeded `random()`.
        let seed = (hash(&self.session.turn.bytes()) as i64 as f64 / i64::MAX as f64).to_be_bytes();
        let context = [self.session.rules.tenant_setting.as_bytes(), profile.id().as_bytes()];
        // Extras that the guard has room for and this client lacks set the context once more.
        let mut pairs = [[&statements[..], &seed], context, context, context];
        let wanted = [(seal::SETTING, self.server.seal.as_str()), ("application_name", application)];
        for (pair, (name, value)) in
            pairs[2..].iter_mut().zip(wanted.iter().filter(|extra| !extra.1.is_empty()))
        {
            *pair = [name.as_bytes(), value.as_bytes()];
        }
        to_server::run(&mut self.out.to_server, b"", b"", pairs[..2 + extras].as_flattened());
        self.expect_run(Portal::Unnamed, Fate::Handover, Note::None);
    }

    /// Returns how many extras the server's guard takes. A spare one costs far less than a Parse.
    fn prepare_guard(&mut self, needed: usize) -> usize {
        match self.server.unnamed {
            Unnamed::Guard { extras } if extras >= needed => extras,
            _ => {
                to_server::parse_text(&mut self.out.to_server, b"", &guard_text(self.server.census, needed));
                self.expect(Reply::Ack, Fate::Handover, Note::ServerUnnamed);
                self.server.unnamed = Unnamed::Guard { extras: needed };
                needed
            }
        }
    }

    pub(super) fn set(&mut self, name: &str, value: &str, scope: Scope, portal: Portal, fate: Fate) {
        self.run_own(
            Own::Set,
            &[name.as_bytes(), value.as_bytes(), is_local(scope)],
            portal,
            fate,
            Note::Setting,
        );
    }

    pub(super) fn set_context(&mut self, scope: Scope, portal: Portal, fate: Fate) {
        let (own, count) =
            if self.server.seal.is_empty() { (Own::Context, 3) } else { (Own::SealedContext, 4) };
        self.prepare_own(own, fate);
        let id = self.server.profile.as_ref().map_or("", Profile::id);
        let setting = &self.session.rules.tenant_setting;
        let parameters = [setting.as_bytes(), id.as_bytes(), is_local(scope), self.server.seal.as_bytes()];
        to_server::run(&mut self.out.to_server, portal.name(), &own.name(), &parameters[..count]);
        self.expect_run(portal, fate, Note::None);
    }

    /// Runs `send` so that a statement of this class, put after it, still starts its own transaction.
    /// Returns false, and sends nothing, where that cannot be done.
    pub(super) fn ahead_of(
        &mut self,
        class: Class,
        portal: Option<Portal>,
        send: impl FnOnce(&mut Self, Scope, Portal),
    ) -> bool {
        let exchange = &self.server.exchange;
        let alone = !exchange.in_block && exchange.stage != Stage::Running;
        match (class, portal) {
            (Class::End(_), _) => return false,
            _ if self.session.status == Status::Failed => return false,
            (Class::Plain, Some(portal)) => send(self, Scope::Transaction, portal),
            (Class::Plain | Class::Copy | Class::Utility, _) if exchange.in_block => {
                send(self, Scope::Transaction, portal.unwrap_or(Portal::Unnamed));
            }
            // VACUUM and SET TRANSACTION allow nothing before them in their transaction, a block may outlast
            // a local value, and PostgreSQL 18 would not commit a Query.
            _ if alone => self.in_own_block(|link| send(link, Scope::Session, Portal::Unnamed)),
            _ => return false,
        }
        true
    }

    /// Goes ahead of a BEGIN that was held back. Parsing takes a snapshot, after which its modes could not be set.
    pub(super) fn prepare_for_block(&mut self, has_modes: bool) {
        if !self.server.exchange.in_context {
            self.enter_context(Class::Control, None);
        } else if has_modes {
            self.in_own_block(|_| {});
        }
    }

    /// Commits whatever was parsed so far, together with what `send` adds.
    fn in_own_block(&mut self, send: impl FnOnce(&mut Self)) {
        self.server.exchange.opened_block = true;
        let has_snapshot = std::mem::take(&mut self.server.exchange.has_snapshot);
        self.step(if has_snapshot { Own::BareBegin } else { Own::Begin }, Fate::Context);
        send(self);
        self.step(Own::Commit, Fate::Context);
    }

    /// Sets the context for the transaction, once, ahead of its first statement. `portal`
    /// is given for a Bind, and absent for a Query or FunctionCall.
    pub(super) fn enter_context(&mut self, class: Class, portal: Option<Portal>) {
        if !self.server.exchange.in_context && self.session.binding != Binding::Free {
            let send = |link: &mut Self, scope, portal| link.set_context(scope, portal, Fate::Context);
            self.server.exchange.in_context = self.ahead_of(class, portal, send);
        }
    }

    /// Gives a transaction that began without a tenant the one that it has now chosen.
    pub(crate) fn retarget(&mut self, context: &Arc<Context>, seal: impl FnOnce(&mut String)) {
        let profile = Profile {
            context: context.clone(),
            settings: self.session.settings.under(context),
            names_tenant: false,
        };
        self.adopt(profile, seal);
        (self.server.exchange.progress, self.server.exchange.retargeted) = (Progress::Open, true);
    }

    /// Sends the seal and the tenant's settings with a late choice, since no handover has.
    pub(super) fn back_late_choice(&mut self) {
        let Some(profile) = self.server.profile.clone().filter(|_| self.session.status != Status::Failed)
        else {
            return;
        };
        if !self.server.seal.is_empty() {
            self.set(seal::SETTING, &self.server.seal.clone(), Scope::Session, Portal::Own, Fate::Swallow);
        }
        for (name, value) in
            profile.all_settings().filter(|setting| lookup(&profile.context.settings, &setting.0).is_some())
        {
            self.set(name, value, Scope::Session, Portal::Own, Fate::Swallow);
        }
    }
}
