//! What a statement may do, through all the code that it reaches.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::effects::Effects;
use super::exposure::Exposure;

/// A statement that sets more custom settings than this counts as setting a computed name.
const MAX_SETTINGS: usize = 1_000;

/// The default is that of a statement which does nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reach {
    pub(super) effects: Effects,
    pub(super) settings: BTreeSet<Arc<str>>,
    pub(super) exposure: Option<Arc<Exposure>>,
    pub(super) needs_tenant: Option<Arc<str>>,
}

impl Reach {
    /// Adds what a later statement may do.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.effects |= other.effects;
        other.settings.iter().for_each(|name| self.add_setting(name.clone()));
        self.exposure = self.exposure.take().or_else(|| other.exposure.clone());
        self.needs_tenant = self.needs_tenant.take().or_else(|| other.needs_tenant.clone());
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

    /// The same statement, where the model may be out of date.
    pub(crate) fn suspected(self) -> Self {
        Self { effects: self.effects | Effects::UNKNOWN, ..self }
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

    /// It may change the role or `search_path`, if only for the transaction.
    pub(crate) fn may_change_viewer(&self) -> bool {
        self.effects.has(Effects::CHANGES_VIEWER)
    }

    /// It reaches code whose effects are unknown. The other answers then tell only what could be seen.
    pub(crate) fn is_opaque(&self) -> bool {
        self.effects.has(Effects::OPAQUE)
    }

    /// It is opaque because it names something that the model does not have.
    pub(crate) fn has_unknown_name(&self) -> bool {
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
