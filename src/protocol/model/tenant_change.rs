//! Code that sets the tenant in the very statement that uses tenants' rows, where the pooler cannot come between.

use foldhash::HashSet;

use super::Model;
use super::effects::Effects;
use super::names::{Reference, UseTarget};
use super::settings::{Findings, NewValue};

/// Past this many, further constants are not told apart. Two that differ already refuse every tenant.
const MAX_CONSTANTS: usize = 2;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct TenantChange {
    constants: Vec<Box<[u8]>>,
    is_computed: bool,
    /// The code restores the tenant or commits, so that a check afterwards comes too late.
    is_hidden: bool,
}

impl TenantChange {
    /// Whether the code may only set the tenant to `id`, which it already is. `values` are the constants and
    /// parameters of the statement.
    pub(crate) fn may_keep(&self, id: &[u8], values: impl Iterator<Item = impl AsRef<[u8]>>) -> bool {
        let (mut has_id, mut has_other) = (false, false);
        values.for_each(|value| if value.as_ref() == id { has_id = true } else { has_other = true });
        self.constants.iter().all(|constant| **constant == *id)
            && (!self.is_computed || has_id && !(self.is_hidden && has_other))
    }

    fn add(&mut self, findings: &Findings) {
        let effects = findings.effects | findings.tenant_change();
        self.is_hidden |= effects.has(Effects::HIDES_TENANT);
        for value in findings.tenants.iter().filter(|_| effects.has(Effects::SURELY_SETS_TENANT)) {
            match value {
                // No tenant's rows are reached with none.
                NewValue::Constant(id) if id.is_empty() || self.constants.contains(id) => {}
                NewValue::Constant(id) if self.constants.len() < MAX_CONSTANTS => {
                    self.constants.push(id.clone())
                }
                NewValue::Computed => self.is_computed = true,
                _ => {}
            }
        }
    }
}

impl Model {
    /// `setters` are what the statement surely uses that sets the tenant, and `effects` all that it may do.
    pub(super) fn tenant_change(
        &self,
        own: &Findings,
        mut setters: Vec<UseTarget>,
        effects: Effects,
    ) -> Option<TenantChange> {
        let uses_rows = |effects: Effects| {
            effects.has(Effects::TENANT_ROWS)
                || effects.has(Effects::HIDES_TENANT) && effects.has(Effects::DYNAMIC_SQL)
        };
        if !uses_rows(effects) {
            return None;
        }
        let (mut change, mut seen) = (TenantChange::default(), HashSet::default());
        change.add(own);
        while let Some(target) = setters.pop() {
            let effects = self.closure.of(&self.names, target).effects;
            if !effects.has(Effects::SURELY_SETS_TENANT) || !seen.insert(target) {
                continue;
            }
            match target {
                UseTarget::Function(Reference::Name(name, schema)) => {
                    let members = self.names.functions.members(name, schema);
                    setters.extend(members.map(|at| UseTarget::Function(Reference::Object(at))));
                }
                UseTarget::Function(Reference::Object(position)) => {
                    // A SET clause holds only for what its function does.
                    let has_clause =
                        self.catalog.functions[position].setting(&self.names.tenant_setting).is_some();
                    if let Some(body) =
                        self.code.functions.get(&position).filter(|_| !has_clause || uses_rows(effects))
                    {
                        change.add(&body.findings);
                        setters.extend(&body.targets);
                    }
                }
                UseTarget::Relation(reference, command) => {
                    let positions = match reference {
                        Reference::Object(position) => vec![position],
                        Reference::Name(name, schema) => self.names.relations.members(name, schema).collect(),
                    };
                    for position in positions {
                        setters.extend(
                            self.code.views.get(&position).into_iter().flat_map(|view| &view.targets),
                        );
                        let triggers = self.code.triggers.get(&(position, command)).into_iter().flatten();
                        // What a trigger leaves set is found by the check after the statement.
                        let hides = |it: &UseTarget| {
                            self.closure.of(&self.names, *it).effects.has(Effects::HIDES_TENANT)
                        };
                        setters.extend(
                            triggers.map(|at| UseTarget::Function(Reference::Object(*at))).filter(hides),
                        );
                    }
                }
                UseTarget::Other(_) => {}
            }
        }
        change.is_hidden |= effects.has(Effects::ENDS_TRANSACTION);
        (change.is_computed || !change.constants.is_empty()).then_some(change)
    }
}
