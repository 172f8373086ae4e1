//! How closely a value in a policy follows the current tenant.

use foldhash::HashMap;

use super::catalog::{Catalog, Oid};
use super::code::Code;
use super::effects::Effects;
use super::expression::{Expression, Value};
use super::graph::Closure;
use super::names::{Names, Reference, Target};

/// A longer chain of getters, or a cycle, counts as [`TenantSource::Derived`].
const MAX_DEPTH: usize = 16;

const BOOLEAN: Oid = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TenantSource {
    /// The tenant plays a part in it, as in a look-up.
    Derived,
    /// It is the tenant, but may be something else when there is none.
    WithFallback,
    Exact,
}

pub(super) struct TenantSources<'a> {
    catalog: &'a Catalog,
    names: &'a Names,
    code: &'a Code,
    closure: &'a Closure,
    known: HashMap<Reference, TenantSource>,
}

impl<'a> TenantSources<'a> {
    pub(super) fn new(
        catalog: &'a Catalog,
        names: &'a Names,
        (code, closure): (&'a Code, &'a Closure),
    ) -> Self {
        Self { catalog, names, code, closure, known: HashMap::default() }
    }

    /// None if the tenant plays no part in it.
    pub(super) fn of_value(&mut self, value: &Value) -> Option<TenantSource> {
        match value {
            Value::Setting(name) => (*name == self.names.tenant_setting).then_some(TenantSource::Exact),
            Value::Call(oid) => self.of_function(Reference::Object(self.names.functions.position(*oid)?), 0),
            Value::Computed(expression) => {
                let is_plain = expression.has_branches
                    && expression.relations.is_empty()
                    && expression.reads.iter().all(|name| *name == self.names.tenant_setting);
                let best = if is_plain { TenantSource::WithFallback } else { TenantSource::Derived };
                let calls = expression.functions.iter().filter_map(|oid| self.of_value(&Value::Call(*oid)));
                let source = calls.fold(best, TenantSource::min);
                self.is_read_by(expression).then_some(source)
            }
        }
    }

    /// Whether `expression` reads the tenant, itself or through a function.
    pub(super) fn is_read_by(&self, expression: &Expression) -> bool {
        let mut functions = expression.functions.iter().filter_map(|oid| self.names.functions.position(*oid));
        expression.reads.contains(&self.names.tenant_setting)
            || functions.any(|position| self.reads_tenant(Reference::Object(position)))
    }

    /// Whether `function` is `landlord.is_exempt`.
    pub(super) fn is_exemption(&self, function: Oid) -> bool {
        let schema = self.names.schemas.get(&b"landlord"[..]);
        let function = self.names.functions.position(function).map(|at| &self.catalog.functions[at]);
        function.is_some_and(|it| &*it.name == "is_exempt" && schema == Some(&it.schema))
    }

    fn reads_tenant(&self, function: Reference) -> bool {
        self.closure.of(self.names, Target::Function(function)).effects.has(Effects::READS_TENANT)
    }

    fn of_function(&mut self, function: Reference, depth: usize) -> Option<TenantSource> {
        if !self.reads_tenant(function) {
            return None;
        }
        if self.known.contains_key(&function) || depth > MAX_DEPTH {
            return Some(self.known.get(&function).copied().unwrap_or(TenantSource::Derived));
        }
        self.known.insert(function, TenantSource::Derived);
        let source = match function {
            Reference::Object(position) => self.of_body(position, depth),
            Reference::Name(name, schema) => {
                let members = self.names.functions.members(name, schema);
                members.filter_map(|at| self.of_function(Reference::Object(at), depth + 1)).min()?
            }
        };
        self.known.insert(function, source);
        Some(source)
    }

    fn of_body(&mut self, position: usize, depth: usize) -> TenantSource {
        // Only `landlord.tenant_id()` reads the tenant and has no body here.
        let Some(body) = self.code.functions.get(&position) else { return TenantSource::Exact };
        let is_derived = !body.findings.mentions.is_empty()
            || body.findings.effects.has(Effects::OPAQUE)
            || self.catalog.functions[position].result == BOOLEAN;
        let own = match body.findings.has_branches {
            _ if is_derived => TenantSource::Derived,
            true => TenantSource::WithFallback,
            false => TenantSource::Exact,
        };
        let of_target = |target: &Target| match target {
            Target::Function(function) => self.of_function(*function, depth + 1),
            _ => Some(TenantSource::Derived),
        };
        body.targets.iter().filter_map(of_target).fold(own, TenantSource::min)
    }
}
