//! What a statement may do, through all the code that it reaches.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::access::PrivateTables;
use super::effects::Effects;
use super::exposure::Exposure;
use super::identifier::Identifier;
use super::tenant_change::TenantChange;

/// A statement that sets more custom settings than this counts as setting a computed name.
const MAX_SETTINGS: usize = 1_000;

/// The default is that of a statement which does nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reach {
    pub(super) effects: Effects,
    pub(super) settings: BTreeSet<Arc<str>>,
    pub(super) exposure: Option<Arc<Exposure>>,
    pub(super) needs_tenant: Option<Arc<str>>,
    pub(super) private_tables: PrivateTables,
    pub(super) tenant_change: Option<Arc<TenantChange>>,
    pub(super) temporary: Option<Arc<TemporaryTables>>,
}

/// The temporary tables and views that a statement's own text creates, and all that it drops.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TemporaryTables {
    pub created: Vec<Identifier>,
    pub dropped: Vec<Identifier>,
}

impl Reach {
    /// Adds what a later statement may do.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.effects |= other.effects;
        other.settings.iter().for_each(|name| self.add_setting(name.clone()));
        self.exposure = self.exposure.take().or_else(|| other.exposure.clone());
        self.needs_tenant = self.needs_tenant.take().or_else(|| other.needs_tenant.clone());
        self.private_tables = self.private_tables.and(other.private_tables);
        self.tenant_change = self.tenant_change.take().or_else(|| other.tenant_change.clone());
    }

    pub(super) fn add_setting(&mut self, name: Arc<str>) {
        if self.settings.len() < MAX_SETTINGS {
            self.settings.insert(name);
        } else if !self.settings.contains(&name) {
            self.effects |= Effects::SETS_COMPUTED_NAME;
        }
    }

    /// It leaves the session as it was, but for [`Self::uses_sequences`] and [`Self::caches_private_plans`].
    pub(crate) fn is_inert(&self) -> bool {
        !self.effects.has(Effects::CHANGES_SESSION)
    }

    /// The same statement, run by EXECUTE, where the session does not see what it sets.
    pub(crate) fn executed(mut self) -> Self {
        let had = self.effects;
        self.effects |= Effects::SETS_TENANT.when(had.has(Effects::CHOOSES_TENANT))
            | Effects::SETS_COMPUTED_NAME.when(had.has(Effects::SETS_PARAMETER_NAME));
        self
    }

    /// It may leave something that the session's next user could notice.
    pub(crate) fn leaves_state(&self) -> bool {
        self.effects.has(Effects::CHANGES_SESSION.without(Effects::FREES) | Effects::USES_SEQUENCES)
    }

    /// The custom settings, other than the tenant's, that it may change for the session. In lower case.
    pub(crate) fn custom_settings(&self) -> impl Iterator<Item = &str> {
        self.settings.iter().map(|name| &**name)
    }

    /// A relation that it uses and that is certain to show other tenants' rows.
    pub(crate) fn exposure(&self) -> Option<&Exposure> {
        self.exposure.as_deref()
    }

    /// A table that it uses and whose policies admit no real tenant's row while no tenant is set.
    pub(crate) fn needs_tenant(&self) -> Option<&str> {
        self.needs_tenant.as_deref()
    }

    /// It may call `nextval` or `setval`, which leaves a value for `lastval` and `currval`.
    pub(crate) fn uses_sequences(&self) -> bool {
        self.effects.has(Effects::USES_SEQUENCES)
    }

    /// It may call `lastval` or `currval`.
    pub(crate) fn reads_sequences(&self) -> bool {
        self.effects.has(Effects::READS_SEQUENCES)
    }

    /// It may change one of PostgreSQL's own settings for the session, or reset all settings.
    pub(crate) fn sets_built_in(&self) -> bool {
        self.effects.has(Effects::SETS_BUILT_IN)
    }

    /// It may change the role or the session authorization for the session.
    pub(crate) fn sets_role(&self) -> bool {
        self.effects.has(Effects::SETS_ROLE)
    }

    /// It visibly changes a setting for the session, under a name that is computed.
    pub(crate) fn sets_computed_name(&self) -> bool {
        self.effects.has(Effects::SETS_COMPUTED_NAME)
    }

    /// The same for the transaction only, which leaves nothing but may change the tenant.
    pub(crate) fn sets_computed_name_locally(&self) -> bool {
        self.effects.has(Effects::SETS_COMPUTED_NAME_LOCALLY)
    }

    /// Its own `set_config` for the session takes the name from a parameter, which Bind will show.
    #[cfg(test)]
    pub(crate) fn sets_parameter_name(&self) -> bool {
        self.effects.has(Effects::SETS_PARAMETER_NAME)
    }

    /// It may leave a temporary object, a session lock, a held cursor or a LISTEN.
    pub(crate) fn may_hold(&self) -> bool {
        self.effects.has(Effects::HOLDS)
    }

    pub(crate) fn may_leave_temp_object(&self) -> bool {
        self.effects.has(Effects::TEMP_OBJECT)
    }

    /// It may take an advisory lock, for however long.
    pub(crate) fn may_lock(&self) -> bool {
        self.effects.has(Effects::SESSION_LOCK | Effects::TRANSACTION_LOCK)
    }

    /// It reaches a procedure or a block that commits or rolls back.
    pub(crate) fn may_end_transaction(&self) -> bool {
        self.effects.has(Effects::ENDS_TRANSACTION)
    }

    /// The same text with other constants may reach something else.
    pub(crate) fn depends_on_constants(&self) -> bool {
        self.effects.has(Effects::READS_CONSTANT)
    }

    #[cfg(test)]
    pub(crate) fn may_listen(&self) -> bool {
        self.effects.has(Effects::LISTENS)
    }

    /// It may give up something of which [`Self::may_hold`] tells.
    pub(crate) fn may_free(&self) -> bool {
        self.effects.has(Effects::FREES)
    }

    /// It may call `setseed`.
    pub(crate) fn may_seed(&self) -> bool {
        self.effects.has(Effects::SEEDS)
    }

    /// Code may set or reset the tenant by name. The statement's own SET or `set_config` does not count.
    pub(crate) fn may_set_tenant_for_session(&self) -> bool {
        self.effects.has(Effects::SETS_TENANT)
    }

    /// The same, until the end of the transaction.
    pub(crate) fn may_set_tenant_locally(&self) -> bool {
        self.effects.has(Effects::SETS_TENANT_LOCALLY)
    }

    /// Code may change the role, if only for the transaction.
    pub(crate) fn may_change_role(&self) -> bool {
        self.effects.has(Effects::CHANGES_ROLE)
    }

    /// The same for `search_path`.
    pub(crate) fn may_change_path(&self) -> bool {
        self.effects.has(Effects::CHANGES_PATH)
    }

    /// Code that is sure to set the tenant, in a statement that uses tenants' rows.
    pub(crate) fn tenant_change(&self) -> Option<&TenantChange> {
        self.tenant_change.as_deref()
    }

    /// Code is seen to be able to set the tenant, and it reaches tenants' rows.
    pub(crate) fn may_read_as_another(&self) -> bool {
        self.effects.has(Effects::MAY_CHOOSE_TENANT) && self.effects.has(Effects::TENANT_ROWS)
    }

    /// Such code or dynamic SQL may set the tenant, and it may write.
    pub(crate) fn may_write_as_another(&self) -> bool {
        self.effects.has(Effects::MAY_CHOOSE_TENANT | Effects::DYNAMIC_SQL) && self.may_write()
    }

    /// It is a CALL, a DO or an EXECUTE that ends no transaction, and so does the same in a block as outside one.
    pub(crate) fn runs_code_in_place(&self) -> bool {
        self.effects.has(Effects::RUNS_CODE) && !self.may_end_transaction()
    }

    /// By how many it changes the dblink connections that are open.
    pub(crate) fn foreign_connections(&self) -> i32 {
        i32::from(self.effects.has(Effects::CONNECTS)) - i32::from(self.effects.has(Effects::DISCONNECTS))
    }

    /// It runs a function that keeps its plans, and with them its constants as they were first read.
    pub(crate) fn keeps_plans(&self) -> bool {
        self.effects.has(Effects::KEEPS_PLANS)
    }

    /// It may change one of the settings by which constants are read, if only for the transaction.
    pub(crate) fn may_change_constants(&self) -> bool {
        self.effects.has(Effects::CHANGES_CONSTANTS)
    }

    pub(crate) fn temporary_tables(&self) -> Option<&TemporaryTables> {
        self.temporary.as_deref()
    }

    /// It reaches code whose effects are unknown. The other answers then tell only what could be seen.
    pub(crate) fn is_opaque(&self) -> bool {
        self.effects.has(Effects::OPAQUE)
    }

    /// It is opaque because it names something that the model does not have.
    pub(crate) fn has_unknown_name(&self) -> bool {
        self.effects.has(Effects::UNKNOWN_NAME)
    }

    /// The same, where the name is part of its plan, as one in the body of a DO is not.
    pub(crate) fn plans_unknown_name(&self) -> bool {
        self.effects & Effects::UNKNOWN == Effects::UNKNOWN
    }

    /// It is opaque because it runs SQL that is put together at run time.
    pub(crate) fn runs_dynamic_sql(&self) -> bool {
        self.effects.has(Effects::DYNAMIC_SQL)
    }

    /// It may leave something in the server process that no reset clears.
    pub(crate) fn keeps_process_memory(&self) -> bool {
        self.effects.has(Effects::PROCESS_MEMORY)
    }

    pub(crate) fn notifies(&self) -> bool {
        self.effects.has(Effects::NOTIFIES)
    }

    pub(crate) fn may_write(&self) -> bool {
        self.effects.has(Effects::WRITES)
    }

    /// It may outdate the model.
    pub(crate) fn may_change_schema(&self) -> bool {
        self.effects.has(Effects::CHANGES_SCHEMA)
    }

    /// Its plan may hold a value that depends on the tenant or the client.
    pub(crate) fn has_private_plan(&self) -> bool {
        self.effects.has(Effects::PRIVATE_PLAN)
    }

    /// So may a plan that a function keeps, until DISCARD PLANS.
    pub(crate) fn caches_private_plans(&self) -> bool {
        self.effects.has(Effects::CACHES_PRIVATE_PLANS)
    }
}
