//! Acts on what the schema model says that a statement can reach.

use super::joined::{Link, denied};
use crate::protocol::model::Reach;
use crate::protocol::session::internal::InternalStatement::CheckTenant;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::Portal;
use crate::protocol::session::transaction::{Intended, SchemaChange, TenantChange, TenantTracker};
use crate::protocol::statement::{PinReason, Purpose, Scope, mentioned_settings};
use crate::protocol::wire::PgError;

impl Link<'_> {
    /// Refuses a statement that would show other tenants' rows, or miss its rows for lack of a tenant.
    pub(super) fn vet_rows(&self, reach: &Reach, intended: Intended) -> Result<(), PgError> {
        match (intended, reach.exposure(), reach.needs_tenant()) {
            _ if self.session.binding == Binding::Free => Ok(()),
            (Intended::ServersTenant, Some(exposure), _) => {
                Err(denied(exposure.to_string()).with_hint(&exposure.fix))
            }
            (Intended::Nobody, _, Some(table)) => {
                let hint = format!("Set {} first.", self.session.rules.tenant_setting);
                Err(denied(format!("this statement has no tenant, and {table} has rows for tenants only"))
                    .with_hint(hint))
            }
            _ => Ok(()),
        }
    }

    /// Notes what to ask the server after a statement, and what to clear before its next client. `inputs` are the
    /// statement's text and parameters.
    pub(super) fn note_reach(
        &mut self,
        reach: &Reach,
        purpose: Purpose,
        inputs: [&[u8]; 2],
        tenant: &mut TenantTracker,
    ) {
        let is_pinned = self.session.pin.is_some();
        self.server.setup.note_reach(reach, is_pinned);
        let transaction = &mut self.server.transaction;
        if reach.may_change_schema() {
            transaction.note_schema_change(SchemaChange::Written);
        } else if reach.runs_dynamic_sql() {
            transaction.note_schema_change(SchemaChange::Possible);
        }
        let is_computed = reach.sets_computed_name();
        let may_set_for_session = reach.may_set_tenant_for_session() || is_computed || reach.is_opaque();
        if self.session.binding != Binding::Free
            && (may_set_for_session || reach.may_set_tenant_locally() || reach.sets_computed_name_locally())
        {
            tenant.doubt();
        }
        if reach.is_inert() {
            return;
        }
        let probe = &mut transaction.probe;
        if may_set_for_session && self.session.binding == Binding::Service {
            probe.touch_tenant(TenantChange::Unseen);
        }
        if reach.may_hold() || reach.may_free() && is_pinned {
            probe.suspect_pins();
        }
        if is_computed {
            probe.pin_for(PinReason::ComputedSetting);
        } else if reach.may_seed() {
            probe.pin_for(PinReason::Seed);
        }
        if reach.is_opaque() || is_computed {
            probe.suspect_everything();
            self.session.work += 256 + inputs[0].len() / 16;
            // PostgreSQL does not list custom settings, so we ask for all that may be meant.
            self.schema.model.custom_settings().for_each(|name| probe.guess(name));
            inputs.into_iter().flat_map(mentioned_settings).for_each(|name| probe.guess(&name));
        } else if purpose == Purpose::Setup {
            // The scanner has named its settings, which are cheaper to ask for than all.
            return;
        }
        if reach.sets_built_in() || reach.sets_role() {
            probe.suspect_code();
        }
        reach.custom_settings().for_each(|name| probe.touch(name, Scope::Session));
    }

    /// What the tenant setting should be.
    pub(super) fn expected_id(&self, intended: Intended) -> &str {
        self.context().filter(|_| intended == Intended::ServersTenant).map_or("", |context| &context.id)
    }

    /// Sends a statement that fails, and so stops the client's next, if code has changed the tenant.
    pub(super) fn check_tenant(&mut self, intended: Intended, portal: Portal) {
        let (setting, id) =
            (self.session.rules.tenant_setting.clone(), self.expected_id(intended).to_owned());
        let parameters = [setting.as_bytes(), id.as_bytes()];
        self.server.inject(CheckTenant, &parameters, portal, Disposition::Swallow, OnReply::ChecksTenant);
    }

    /// Such a check has failed. Returns what the client is told.
    pub(super) fn tenant_changed_unseen(&mut self) -> PgError {
        let setting = &self.session.rules.tenant_setting;
        let refusal = denied(format!(
            "{setting} was changed by code or under a computed name, which cannot be checked"
        ));
        if self.session.binding != Binding::Service {
            return refusal;
        }
        let hint = format!(
            "Choose the tenant with SET, or with set_config('{setting}', …) in the statement itself."
        );
        self.session.refuse_choice();
        self.server.transaction.tenant.force(Intended::Refused);
        refusal.with_hint(hint)
    }
}
