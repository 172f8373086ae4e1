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
    /// Whose data may be in the process's memory, which no reset clears: a dblink connection, or PL/Perl's globals.
    pub memory: Option<Arc<Context>>,
}

impl Leftovers {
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
