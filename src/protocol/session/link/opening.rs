//! Sends the opening of a transaction, which the pooler has answered already, once it has a server.

use std::sync::Arc;

use super::joined::Link;
use super::vetting::Verdict;
use crate::protocol::session::client::Deferred;
use crate::protocol::session::frontend::{Request, Target};
use crate::protocol::session::internal::InternalStatement;
use crate::protocol::session::parsed::{Arguments, Home, Statement};
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::{Portal, is_local};
use crate::protocol::session::text::Text;
use crate::protocol::session::transaction::{ContextState, Stage, TenantTracker};
use crate::protocol::statement::{Class, Effect, Scan, Scope};

impl Link<'_> {
    /// Whether this Parse or Describe must see the transaction whose opening was deferred, with its settings.
    /// Only the statement that is about to choose a tenant is prepared outside it.
    pub(super) fn ends_deferral(&self, request: Request<'_>) -> bool {
        let may_choose = |scan: &Scan| {
            self.session.binding == Binding::Service
                && self.session.deferred_choice().is_none()
                && scan.effects.iter().any(|located| matches!(located.effect, Effect::Set { .. }))
        };
        match request {
            _ if self.session.deferred.is_empty() || self.server.has_run() => false,
            Request::Parse { sql, types, .. } => {
                !may_choose(&Text::new(sql, types, self.session.dialect()).analysis.scan)
            }
            Request::Describe(Target::Statement(name)) => {
                self.session.statements.get(name).is_none_or(|statement| !may_choose(statement.scan()))
            }
            _ => false,
        }
    }

    /// Sends the deferred opening of the transaction, if any, and then what the next statement needs.
    pub(super) fn start_running(&mut self, provide: impl FnOnce(&mut Self)) {
        if self.server.transaction.take_start() {
            self.lend_channels();
            if !self.session.deferred.is_empty() {
                self.send_deferred();
            }
        }
        provide(self);
        self.server.transaction.reach(Stage::Running);
    }

    fn send_deferred(&mut self) {
        if self.server.transaction.context() == ContextState::Due {
            self.enter_context(Class::Control, None);
        } else if self.session.deferred.iter().any(|deferred| deferred.modes().is_some()) {
            // Parsing takes a snapshot, after which the transaction's modes could not be set.
            self.in_own_block(|_| {});
        }
        // These come before the statement that has just been vetted, and so before its choice of tenant.
        let before =
            TenantTracker::new(self.session.intended(self.context().map_or("", |context| &context.id)));
        let after = std::mem::replace(&mut self.server.transaction.tenant, before);
        let deferred = std::mem::take(&mut self.session.deferred);
        for step in &deferred {
            match step {
                Deferred::Statement(statement) => self.send_statement(statement),
                Deferred::Setting(name, value) => self.send_setting(name, value),
                Deferred::Choice(id) => self.send_choice(id),
            }
        }
        self.session.deferred = deferred;
        self.server.transaction.tenant = after;
    }

    fn send_statement(&mut self, statement: &Arc<Statement>) {
        // Only a setting that the choice of tenant replaces can fail this.
        if let (Verdict::Pass, _) =
            self.vet(&statement.text.sql, &statement.text.analysis, Arguments::default())
        {
            let name = self.preparer().cached_name(statement);
            // A Query leaves no portal behind.
            let portal = if statement.home == Home::Query { Portal::Internal } else { Portal::Unnamed };
            self.server.pipeline.run(portal.name(), name.as_bytes(), &[], Disposition::Swallow);
            self.server.close_portal(portal, Disposition::Swallow);
            self.server.transaction.batch.executed(statement.scan().class, false);
        }
    }

    fn send_setting(&mut self, name: &str, value: &str) {
        if self.vet_setting(name, Scope::Transaction, self.server.transaction.tenant.now()).is_ok() {
            self.follow_setting(name, Some(value.as_bytes()));
            self.server.set(name, value, Scope::Transaction, Portal::Internal, Disposition::Swallow);
        }
    }

    fn send_choice(&mut self, id: &str) {
        self.server.transaction.tenant.choose();
        let parameters =
            [self.session.rules.tenant_setting.as_bytes(), id.as_bytes(), is_local(Scope::Transaction)];
        let (statement, portal) = (InternalStatement::Context, Portal::Internal);
        self.server.inject(statement, &parameters, portal, Disposition::Swallow, OnReply::Nothing);
    }
}
