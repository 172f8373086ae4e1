//! Puts the tenant in place, and clears away whoever came before.
//!
//! A handover resets a server and sets the context for its session, so that it outlasts a COMMIT or a
//! savepoint in the middle of a batch. Each transaction then sets it again, in case a function changed it. All
//! of this goes ahead of the client's message with no Sync between, so a failure skips that message.

use super::joined::Link;
use crate::protocol::seal;
use crate::protocol::session::frontend::Target;
use crate::protocol::session::internal::InternalStatement::{self, *};
use crate::protocol::session::pipeline::Disposition::{self, Handover, Swallow};
use crate::protocol::session::pipeline::OnReply;
use crate::protocol::session::recent::hash;
use crate::protocol::session::rules::{Binding, lookup};
use crate::protocol::session::server::{Portal, is_local};
use crate::protocol::session::setup::{Clears, Profile};
use crate::protocol::session::transaction::{ContextState, Intended};
use crate::protocol::statement::{Class, Scope};
use crate::protocol::wire::Status;

impl Link<'_> {
    /// Hands the server over to this client, if that is due.
    pub(super) fn reset_server(&mut self) {
        let Some((profile, handover)) = self.server.setup.take_handover() else { return };
        if handover.evicts_statements {
            self.server.statements.evict_all();
        }
        self.server.statements.forget_clients_unnamed();
        self.server.statements.close_pending(&mut self.server.pipeline, Handover);
        if handover.is_inline {
            self.server.transaction.batch.note_inline_handover();
        } else {
            self.steps(&[Begin]);
        }
        match &handover.resets_only {
            None => self.steps(&[ResetAll]),
            Some(names) => names.iter().for_each(|name| {
                self.server.inject(Reset, &[name.as_bytes()], Portal::Unnamed, Handover, OnReply::Nothing)
            }),
        }
        let mut application = "";
        if handover.clears == Clears::Everything {
            application =
                lookup(&profile.settings, "application_name").filter(|name| name.is_ascii()).unwrap_or("");
            self.clear(&profile, application, handover.checks_statements);
            self.steps(&[CloseAll, Unlisten, DiscardTemp, DiscardSequences]);
        } else {
            if handover.clears == Clears::TenantsRows {
                self.steps(&[CloseAll, DiscardTemp, DiscardSequences]);
            }
            self.steps(&[ResetRole]);
            self.set_context(Scope::Session, Portal::Unnamed, Handover);
        }
        if handover.ends_marker {
            self.mark_sender(Intended::Nobody, Portal::Unnamed, Handover);
        }
        if handover.discards_plans {
            self.steps(&[DiscardPlans]);
        }
        for (name, value) in profile.all_settings() {
            if name != "application_name" || application.is_empty() {
                self.server.set(name, value, Scope::Session, Portal::Unnamed, Handover);
            }
        }
        if !handover.is_inline {
            self.steps(&[Commit]);
        }
        self.server.transaction.set_context(ContextState::InPlace);
    }

    fn steps(&mut self, steps: &[InternalStatement]) {
        steps.iter().for_each(|&step| self.server.step(step, Handover));
    }

    /// Sends the one query of a handover; see [`clear_text`](crate::protocol::session::internal::clear_text).
    fn clear(&mut self, profile: &Profile, application: &str, checks_statements: bool) {
        let server = &mut *self.server;
        // Whoever came before may have seeded `random()`.
        let seed = (hash(&self.session.turn) as i64 as f64 / i64::MAX as f64).to_be_bytes();
        let context = [self.session.rules.tenant_setting.as_bytes(), profile.id().as_bytes()];
        let extras = [(seal::SETTING, server.setup.seal()), ("application_name", application)];
        let (mut parameters, mut count) = ([&seed[..], context[0], context[1], b"", b"", b"", b"", b""], 3);
        for (name, value) in extras.into_iter().filter(|extra| !extra.1.is_empty()) {
            (parameters[count], parameters[count + 1], count) =
                (name.as_bytes(), value.as_bytes(), count + 2);
        }
        let extras = (count - 3) / 2;
        if !checks_statements {
            let name = server.statements.prepare(
                &mut server.pipeline,
                [Clear, ClearAnd1, ClearAnd2][extras],
                Handover,
            );
            server.pipeline.run(b"", &name, &parameters[..count], Handover);
            return;
        }
        let statements = (server.statements.count() as i64).to_be_bytes();
        parameters[count] = &statements;
        server.statements.prepare_guard(&mut server.pipeline, extras);
        server.pipeline.run(b"", b"", &parameters[..=count], Handover);
        // A forgery that ran ahead of the guard could have deallocated itself to get past it.
        for ahead in [Begin, ResetAll] {
            server.pipeline.describe(Target::Statement(&ahead.name()), Handover);
        }
    }

    pub(super) fn set_context(&mut self, scope: Scope, portal: Portal, disposition: Disposition) {
        let server = &mut *self.server;
        let (id, seal) = (server.setup.profile().map_or("", Profile::id), server.setup.seal());
        let (statement, count) = if seal.is_empty() { (Context, 3) } else { (SealedContext, 4) };
        let name = server.statements.prepare(&mut server.pipeline, statement, disposition);
        let parameters =
            [self.session.rules.tenant_setting.as_bytes(), id.as_bytes(), is_local(scope), seal.as_bytes()];
        server.pipeline.run(portal.name(), &name, &parameters[..count], disposition);
        server.close_portal(portal, disposition);
    }

    /// Runs `send` so that a statement of this class, put after it, still starts its own transaction.
    /// Returns false, and sends nothing, where that cannot be done.
    pub(super) fn ahead_of(
        &mut self,
        class: Class,
        portal: Option<Portal>,
        send: impl FnOnce(&mut Self, Scope, Portal),
    ) -> bool {
        let in_block = self.server.transaction.batch.in_block();
        match (class, portal) {
            (Class::End(_), _) => return false,
            _ if self.session.status == Status::Failed => return false,
            (Class::Plain, Some(portal)) => send(self, Scope::Transaction, portal),
            (Class::Plain | Class::Copy | Class::Utility, _) if in_block => {
                send(self, Scope::Transaction, portal.unwrap_or(Portal::Unnamed));
            }
            // VACUUM and SET TRANSACTION allow nothing before them in their transaction, a block may outlast
            // a local value, and PostgreSQL 18 would not commit a Query.
            _ if !in_block && !self.server.has_run() => {
                self.in_own_block(|link| send(link, Scope::Session, Portal::Unnamed))
            }
            _ => return false,
        }
        true
    }

    /// Commits whatever was parsed so far, together with what `send` adds.
    pub(super) fn in_own_block(&mut self, send: impl FnOnce(&mut Self)) {
        self.server.transaction.batch.inject_block();
        let begin = if self.server.statements.take_snapshot() { BareBegin } else { Begin };
        self.server.step(begin, Disposition::Context);
        send(self);
        self.server.step(Commit, Disposition::Context);
    }

    /// Sets the context for the transaction, once, ahead of its first statement. `portal` is given for a Bind,
    /// and absent for a Query or FunctionCall.
    pub(super) fn enter_context(&mut self, class: Class, portal: Option<Portal>) {
        let send = |link: &mut Self, scope, portal| link.set_context(scope, portal, Disposition::Context);
        let is_due =
            self.server.transaction.context() == ContextState::Due && self.session.binding != Binding::Free;
        if is_due && self.ahead_of(class, portal, send) {
            self.server.transaction.set_context(ContextState::InPlace);
        }
    }

    /// Sends the seal and the tenant's settings with a late choice, since no handover has.
    pub(super) fn back_late_choice(&mut self) {
        let Some(profile) =
            self.server.setup.profile().filter(|_| self.session.status != Status::Failed).cloned()
        else {
            return;
        };
        self.put_back_seal(Scope::Session);
        for (name, value) in profile.all_settings() {
            if lookup(&profile.context.settings, name).is_some() {
                self.server.set(name, value, Scope::Session, Portal::Internal, Swallow);
            }
        }
    }

    pub(super) fn put_back_seal(&mut self, scope: Scope) {
        let seal = self.server.setup.seal().to_owned();
        if !seal.is_empty() {
            let parameters = [seal::SETTING.as_bytes(), seal.as_bytes(), is_local(scope)];
            self.server.inject(Set, &parameters, Portal::Internal, Swallow, OnReply::Nothing);
        }
    }
}
