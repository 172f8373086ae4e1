//! Keeps code from using a tenant that it has set itself, which the pooler has neither checked nor routed.
//!
//! Code that is sure to do so is refused. Otherwise the setting is checked after the statement, inside its
//! transaction, and again ahead of each later one.

use super::joined::{Link, denied};
use super::resets::expression;
use crate::protocol::model::Reach;
use crate::protocol::session::internal::InternalStatement::{CheckTenant, CheckWriter};
use crate::protocol::session::internal::TENANT_CHANGED;
use crate::protocol::session::parsed::Arguments;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::Portal;
use crate::protocol::session::transaction::{Intended, TenantCheck};
use crate::protocol::statement::{Class, Lexer, Operand, Token};
use crate::protocol::wire::{PgError, Status};

/// How many of a statement's parameters are compared with the tenant's id.
const MAX_PARAMETERS: u16 = 100;

impl Link<'_> {
    /// Refuses the statement `sql` if its code sets another tenant and uses tenants' rows.
    pub(super) fn vet_tenant_change(
        &self,
        reach: &Reach,
        intended: Intended,
        (sql, arguments): (&[u8], Arguments<'_>),
    ) -> Result<(), PgError> {
        let Some(change) = reach.tenant_change() else { return Ok(()) };
        let constants = Lexer::new(sql, self.session.dialect()).filter_map(Token::constant);
        let parameter = |number| arguments.resolve(&Operand::Parameter(number)).map(|value| value.to_vec());
        let values = constants.chain((1..=MAX_PARAMETERS).map_while(parameter));
        if change.may_keep(self.expected_id(intended).as_bytes(), values) {
            return Ok(());
        }
        let setting = &self.session.rules.tenant_setting;
        let refusal =
            denied(format!("this statement reaches code that sets {setting}, and uses tenants' rows"));
        Err(self.with_advice(refusal))
    }

    fn with_advice(&self, refusal: PgError) -> PgError {
        if self.session.binding != Binding::Service {
            return refusal;
        }
        let setting = &self.session.rules.tenant_setting;
        refusal.with_hint(format!(
            "Choose the tenant with SET, or with set_config('{setting}', …) in the statement itself."
        ))
    }

    /// The check that must follow a statement, if any.
    pub(super) fn check_after(&self, reach: &Reach, intended: Intended) -> Option<TenantCheck> {
        let reads = reach.may_read_as_another();
        let is_due = (reads || reach.may_write_as_another()) && self.session.binding != Binding::Free;
        is_due.then_some(TenantCheck { intended, spares_readers: !reads })
    }

    /// Whether a Query of this class does the same with a statement of ours at its end, which makes it a block.
    pub(super) fn takes_addition(&self, class: Class, reach: &Reach, is_execute: bool) -> bool {
        class != Class::Utility
            || self.session.status != Status::Idle
            || reach.runs_code_in_place() && (is_execute || !reach.plans_unknown_name())
    }

    /// What the tenant setting should be.
    pub(super) fn expected_id(&self, intended: Intended) -> &str {
        self.context().filter(|_| intended == Intended::ServersTenant).map_or("", |context| &context.id)
    }

    pub(super) fn check_tenant(&mut self, check: TenantCheck, portal: Portal) {
        let (setting, id) =
            (self.session.rules.tenant_setting.clone(), self.expected_id(check.intended).to_owned());
        let statement = if check.spares_readers { CheckWriter } else { CheckTenant };
        let parameters = [setting.as_bytes(), id.as_bytes()];
        self.server.inject(statement, &parameters, portal, Disposition::Swallow, OnReply::ChecksTenant);
    }

    /// Sends the check that an Execute has left owed. It waits for the next message, as COPY data may come first.
    pub(super) fn send_owed_check(&mut self) {
        if let Some(check) = self.server.transaction.owed_check.take() {
            self.check_tenant(check, Portal::Internal);
        }
    }

    /// The same check as a statement for a Query.
    pub(super) fn checking_block(&self, check: TenantCheck) -> String {
        let (setting, id) =
            (expression(&self.session.rules.tenant_setting), expression(self.expected_id(check.intended)));
        let has_written = if check.spares_readers {
            " AND pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"
        } else {
            ""
        };
        format!(
            "DO $$BEGIN IF COALESCE(pg_catalog.current_setting({setting}, true), '') OPERATOR(pg_catalog.<>) {id}\
             {has_written} THEN RAISE '{TENANT_CHANGED}'; END IF; END$$"
        )
    }

    /// A check has failed. Returns what the client is told.
    pub(super) fn tenant_changed_unseen(&mut self) -> PgError {
        if self.session.binding == Binding::Service {
            self.session.refuse_choice();
            self.server.transaction.tenant.force(Intended::Refused);
        }
        let setting = &self.session.rules.tenant_setting;
        self.with_advice(denied(format!(
            "{setting} was changed by code or under a computed name, which cannot be checked"
        )))
    }
}
