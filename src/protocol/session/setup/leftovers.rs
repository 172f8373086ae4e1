//! What clients' statements may have left on a server, by the schema model.

use std::sync::Arc;

use crate::protocol::model::Reach;
use crate::protocol::session::rules::Context;

#[derive(Clone, Default)]
pub(super) struct Leftovers {
    /// Something that the next client could notice, even a client of the same tenant.
    pub state: bool,
    /// SQL may have replaced or removed prepared statements.
    pub statements: bool,
    /// A plan that a function keeps may have a tenant's or a client's value baked in.
    pub plans: bool,
    /// A digest of the settings under which functions have read the constants in the plans that they keep.
    pub constants: Option<u64>,
    /// A statement has changed one of those settings, so the digest may not tell them.
    pub has_changed_constants: bool,
    /// Whose data may be in the process's memory, which no reset clears: a dblink connection, or PL/Perl's globals.
    pub memory: Option<Arc<Context>>,
}

impl Leftovers {
    /// `constants` gives the digest of the settings that the server was given.
    pub fn note_plans(&mut self, reach: &Reach, constants: impl FnOnce() -> u64) {
        self.has_changed_constants |= reach.may_change_constants();
        if reach.keeps_plans() {
            let constants = constants();
            self.plans |= *self.constants.get_or_insert(constants) != constants || self.has_changed_constants;
        }
    }

    /// A pinned client has objects of its own, such as temporary views, that the model does not know.
    pub fn note(&mut self, reach: &Reach, is_pinned: bool, context: &Arc<Context>) {
        self.statements |=
            is_pinned || reach.is_opaque() || reach.may_change_schema() || reach.may_leave_temp_object();
        self.plans |=
            reach.caches_private_plans() || reach.has_private_plan() && (is_pinned || reach.is_opaque());
        self.state |= self.statements || self.plans || reach.leaves_state();
        if reach.keeps_process_memory() && self.memory.as_ref().is_none_or(|owner| owner.tenant.is_empty()) {
            self.memory = Some(context.clone());
        }
    }

    /// Work with no tenant is told apart by its login.
    pub fn allow(&self, next: &Context) -> bool {
        self.memory.as_ref().is_none_or(|owner| match &*owner.tenant {
            "" => owner.login == next.login,
            tenant => *tenant == *next.tenant,
        })
    }
}
