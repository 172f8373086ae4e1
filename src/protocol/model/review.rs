//! What `landlord check` and the tenant commands ask of the model. Objects go by their oids.

use super::access::Access;
use super::catalog::{Object, Oid};
use super::effects::Effects;
use super::exposure::Cause;
use super::graph::is_misdeclared;
use super::names::{Reference, UseTarget};
use super::policies::{Confinement, Gate, Subject, Trust};
use super::tenancy::Evidence;
use super::{Model, Viewer};

/// A table that holds tenants' rows.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TenantTable<'a> {
    pub oid: Oid,
    pub schema: Oid,
    /// Not quoted.
    pub column: &'a str,
    pub evidence: Evidence,
    /// Whether its schema or database is one tenant's alone.
    pub is_private: bool,
}

/// How a permissive policy lets other tenants' rows through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Leak {
    /// It is not known to depend on the tenant.
    Open,
    /// It believes the tenant's setting, which SQL can overwrite.
    Forgeable,
}

/// What makes the result of an IMMUTABLE function vary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dependency {
    /// It reads the tenant, or tenants' rows.
    Tenant,
    /// It reads another setting, or runs code that cannot be read.
    Session,
    /// It reads another table, or calls a function that is not immutable.
    Database,
}

impl Model {
    /// The one definition of a tenant table. It leaves out views, and includes what is marked `landlord:ignore`.
    pub(crate) fn tenant_tables(&self) -> impl Iterator<Item = TenantTable<'_>> {
        self.catalog.relations.iter().enumerate().filter_map(|(position, relation)| {
            let table = self.tenancy.tables.get(&position)?;
            Some(TenantTable {
                oid: relation.oid,
                schema: relation.schema,
                column: &self.tenancy.columns(&self.catalog, position)[table.column?].name,
                evidence: table.evidence,
                is_private: table.is_private,
            })
        })
    }

    /// Whether its comment, or its schema's, says `landlord:ignore`.
    pub(crate) fn is_ignored(&self, object: Object) -> bool {
        self.marks.ignored.contains(&object)
    }

    /// Whether its comment, or its schema's, says `landlord:common`.
    pub(crate) fn is_common(&self, relation: Oid) -> bool {
        self.marks.common.contains(&Object::Relation(relation))
    }

    /// The permissive policies of a tenant table that apply to `role`, by name, once for each command that they cover.
    pub(crate) fn admissions(&self, table: Oid, role: Oid, may_be_exempt: bool) -> Vec<(&str, Option<Leak>)> {
        let table = self.names.relations.position(table).and_then(|at| self.tenancy.tables.get(&at));
        let Some((table, rights)) = table.zip(self.roles.with_oid(&self.catalog, role)) else {
            return Vec::new();
        };
        let subject = Subject { rights, may_be_exempt, server_role: &self.roles.server_role };
        let admitted = |gate, trust| table.policies.admissions(&self.catalog, subject, gate, trust);
        let pairs = Gate::all().flat_map(|it| admitted(it, Trust::Setting).zip(admitted(it, Trust::Seal)));
        let admissions = pairs.map(|((believing, policy), (sealed, _))| {
            let leak = if believing < Confinement::Trusted { Leak::Open } else { Leak::Forgeable };
            (&*self.catalog.policies[policy].name, (sealed < Confinement::Trusted).then_some(leak))
        });
        admissions.collect()
    }

    /// Whether no policy is known to confine `role` on a tenant table.
    pub(crate) fn is_open_to(&self, table: Oid, role: Oid, may_be_exempt: bool) -> bool {
        let table_and_role =
            self.names.relations.position(table).zip(self.roles.with_oid(&self.catalog, role));
        table_and_role.is_some_and(|(position, rights)| self.bypass(position, rights).is_some())
            || self.admissions(table, role, may_be_exempt).iter().any(|(_, leak)| *leak == Some(Leak::Open))
    }

    /// A tenant table that a SECURITY DEFINER function reaches as an owner whom no policy confines.
    pub(crate) fn table_opened_by(&self, function: Oid, caller: &str) -> Option<Oid> {
        let position = self.names.functions.position(function)?;
        let mut access = Access::new(self, &Viewer { role: caller, search_path: None });
        let context = access.context()?;
        let fault = access.target(UseTarget::Function(Reference::Object(position)), context).fault;
        let own = fault.filter(|it| it.cause == Cause::SecurityDefiner && it.through == Some(position));
        own.map(|fault| self.catalog.relations[fault.table].oid).or_else(|| {
            // Dynamic SQL may name any table, and a name may mean any after a change of the path or the schema.
            let effects = self.effects_of(function);
            let may_reach_any = effects.has(Effects::DYNAMIC_SQL)
                || effects.has(Effects::TENANT_ROWS)
                    && effects.has(Effects::CHANGES_VIEWER | Effects::CHANGES_SCHEMA);
            let owner = Some(self.catalog.functions[position].owner).filter(|_| may_reach_any)?;
            let mut shared = self.tenant_tables().filter(|it| !it.is_private).map(|it| it.oid);
            shared.find(|it| !self.is_ignored(Object::Relation(*it)) && self.is_open_to(*it, owner, true))
        })
    }

    pub(crate) fn reads_tenant(&self, function: Oid) -> bool {
        self.effects_of(function).has(Effects::READS_TENANT)
    }

    /// None unless the function is IMMUTABLE and its result varies, which makes the plans that call it private.
    pub(crate) fn hidden_dependency(&self, function: Oid) -> Option<Dependency> {
        let effects = self.effects_of(function);
        let function = &self.catalog.functions[self.names.functions.position(function)?];
        is_misdeclared(function, effects).then(|| match effects {
            _ if effects.has(Effects::READS_TENANT | Effects::TENANT_ROWS) => Dependency::Tenant,
            _ if effects.has(Effects::READS_SETTING | Effects::OPAQUE) => Dependency::Session,
            _ => Dependency::Database,
        })
    }

    pub(super) fn effects_of(&self, function: Oid) -> Effects {
        let target =
            self.names.functions.position(function).map(|at| UseTarget::Function(Reference::Object(at)));
        target.map_or(Effects::NONE, |target| self.closure.of(&self.names, target).effects)
    }
}
