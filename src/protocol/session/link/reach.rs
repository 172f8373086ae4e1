//! Acts on what the schema model says that a statement can reach.

use super::joined::{Link, denied};
use crate::protocol::model::{Cause, Exposure, Reach};
use crate::protocol::session::parsed::Arguments;
use crate::protocol::session::rules::Binding;
use crate::protocol::session::transaction::{Intended, SchemaChange, TenantChange, TenantTracker};
use crate::protocol::statement::{PinReason, Purpose, Scope, mentioned_settings};
use crate::protocol::wire::PgError;

impl Link<'_> {
    /// Refuses a statement that would show other tenants' rows, or miss its rows for lack of a tenant.
    pub(super) fn vet_rows(
        &self,
        reach: &Reach,
        intended: Intended,
        inputs: (&[u8], Arguments<'_>),
    ) -> Result<(), PgError> {
        if self.session.binding == Binding::Free
            || !matches!(intended, Intended::ServersTenant | Intended::Nobody)
        {
            return Ok(());
        }
        self.vet_tenant_change(reach, intended, inputs)?;
        let (viewer, has_tenant) = (&self.server.transaction.viewer, intended == Intended::ServersTenant);
        if let Some(table) =
            reach.needs_tenant().filter(|table| !has_tenant && !viewer.may_have_mended(table))
        {
            let hint = format!("Set {} first.", self.session.rules.tenant_setting);
            let message = format!("this statement has no tenant, and {table} has rows for tenants only");
            return Err(denied(message).with_hint(hint));
        }
        // A job with no tenant may take on a role to which a policy opens the table.
        let is_admitted = |exposure: &Exposure| {
            !has_tenant
                && exposure.cause == Cause::OpenPolicy
                && *self.classifier().viewer.role != *self.schema.role
        };
        let refuse = |exposure: &Exposure| Err(denied(exposure.to_string()).with_hint(&exposure.fix));
        match reach.exposure() {
            Some(exposure) if !is_admitted(exposure) && !viewer.may_have_mended(&exposure.relation) => {
                refuse(exposure)
            }
            _ => {
                let own = self.context().filter(|_| has_tenant).and_then(|context| context.schema.as_deref());
                self.schema.model.other_schema(reach, own).as_ref().map_or(Ok(()), refuse)
            }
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
        self.server.objects.note(reach);
        let transaction = &mut self.server.transaction;
        transaction.viewer.role.is_unknown |= reach.may_change_role();
        transaction.viewer.search_path.is_unknown |= reach.may_change_path();
        if reach.may_change_schema() {
            transaction.note_schema_change(SchemaChange::Written);
            transaction.viewer.note_ddl(inputs[0]);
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
            // What a procedure has committed stays, even if it then fails.
            if reach.may_end_transaction() {
                self.session.unseen_pin = Some(PinReason::ComputedSetting);
            }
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
}
