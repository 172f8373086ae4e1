//! The schema model: what a statement can reach in one database, and so what it may do.
//!
//! A statement's text does not say what it does: a function, trigger, view, default or policy acts for it. The
//! model is an allow-list, so a name that it lacks and code that it cannot read are suspect. A refusal is the other
//! way round, and needs certainty.

mod access;
pub(crate) mod catalog;
mod classify;
mod code;
mod compiled;
mod effects;
mod exposure;
mod expression;
mod graph;
mod identifier;
mod links;
mod marks;
mod names;
mod node_tree;
mod policies;
mod reach;
mod review;
mod roles;
mod row_security;
mod scan;
mod sequences;
mod settings;
mod snapshot;
mod tenancy;
mod tenant_change;
mod tenant_source;
#[cfg(test)]
mod tests;

pub(crate) use self::catalog::Catalog;
use self::catalog::{Oid, RelationKind};
use self::code::Code;
use self::effects::Effects;
pub(crate) use self::exposure::{Cause, Exposure};
pub(crate) use self::expression::Expression;
use self::graph::Closure;
pub(crate) use self::identifier::Identifier;
use self::marks::Marks;
use self::names::{Names, Reference, UseTarget};
pub(crate) use self::reach::Reach;
pub(crate) use self::review::{Dependency, Leak};
use self::roles::Roles;
pub(crate) use self::row_security::RowSecurity;
pub(crate) use self::settings::CONSTANT_SETTINGS;
pub use self::snapshot::Snapshot;
pub(crate) use self::tenancy::Evidence;
use self::tenancy::{Remembered, Tenancy};

/// Landlord's own schemas, whose code is known to leave nothing behind and whose tables are no tenant's.
const OWN_SCHEMAS: [&str; 5] =
    ["landlord", "landlord_catalog", "landlord_fence", "landlord_guard", "landlord_migrations"];

/// What the configuration says of a database.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Policy {
    pub tenant_setting: String,
    pub tenant_column: String,
    /// Each holds one tenant's rows.
    pub private_schemas: Vec<String>,
    /// Whether the whole database is one tenant's.
    pub is_dedicated: bool,
    pub unprotected_tables: UnprotectedTables,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum UnprotectedTables {
    #[default]
    Refuse,
    /// No statement has an exposure, though the model still lists them.
    Allow,
}

/// The state of a session that decides what a statement's names mean and which rows it sees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Viewer<'a> {
    pub role: &'a str,
    /// The text of the setting. None for the role's default.
    pub search_path: Option<&'a str>,
}

/// What the session has done that the model cannot see. Each leaves less that is certain.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(crate) struct Doubts<'a> {
    /// It may be another than the viewer's.
    pub role: bool,
    pub path: bool,
    /// The session's temporary tables, which hide others of their names.
    pub temporary: &'a [Identifier],
}

pub struct Model {
    catalog: Catalog,
    names: Names,
    marks: Marks,
    roles: Roles,
    code: Code,
    closure: Closure,
    tenancy: Tenancy,
    is_dedicated: bool,
    has_notifying_code: bool,
    unprotected_tables: UnprotectedTables,
}

impl Model {
    /// This computes for as long as the database is large, so keep it off the threads that serve clients.
    pub(crate) fn new(catalog: &Catalog, policy: &Policy) -> Self {
        Self::build(catalog, policy, &Remembered::default())
    }

    /// The same for a later reading, in which a table is still the tenants' though it has lost its policies.
    pub(crate) fn followed_by(&self, catalog: &Catalog, policy: &Policy) -> Self {
        Self::build(catalog, policy, &self.tenancy.remembered)
    }

    fn build(catalog: &Catalog, policy: &Policy, remembered: &Remembered) -> Self {
        let mut names = Names::new(catalog, &policy.tenant_setting);
        let marks = Marks::new(catalog);
        let (code, graph) = Code::read(catalog, &names);
        let mut closure = graph.close(catalog, &names);
        let tenancy = Tenancy::new(catalog, &names, (&code, &closure), &marks, (policy, remembered));
        // Reading a materialized view runs nothing, so no edge leads from it to the tables that it copies.
        let is_copy = |at: &usize| catalog.relations[*at].kind == RelationKind::MaterializedView;
        let is_private = |at: &usize| tenancy.private_schemas.contains(&catalog.relations[*at].schema);
        let others = (0..catalog.relations.len()).filter(|at| is_copy(at) || is_private(at));
        closure.mark_tenant_rows(&names, tenancy.tables.keys().copied().chain(others));
        let mut overloads = std::mem::take(&mut names.overloads);
        overloads.retain(|at, _| {
            let name = names.functions.name(catalog.functions[*at].name.as_bytes());
            let overloaded = name.map(|name| UseTarget::Function(Reference::Name(name, None)));
            overloaded.is_some_and(|it| closure.of(&names, it).effects.has(Effects::TENANT_ROWS))
        });
        names.overloads = overloads;
        Self {
            catalog: catalog.clone(),
            roles: Roles::new(catalog),
            is_dedicated: policy.is_dedicated,
            has_notifying_code: closure.has_notifying_code(catalog, &names),
            unprotected_tables: policy.unprotected_tables,
            names,
            marks,
            code,
            closure,
            tenancy,
        }
    }

    /// The model of a database that has not been read: everything is suspect, and nothing is refused.
    pub(crate) fn unread(policy: &Policy) -> Self {
        Self::new(&Catalog::default(), policy)
    }

    pub(crate) fn is_read(&self) -> bool {
        self.catalog.is_complete
    }

    /// Whether any function in the database may notify, and so any code that could call it.
    pub(crate) fn has_notifying_code(&self) -> bool {
        self.has_notifying_code
    }

    /// Whether the whole database is one tenant's.
    pub(crate) fn is_dedicated(&self) -> bool {
        self.is_dedicated
    }

    /// Every custom setting but the tenant's that some code in the database reads or sets. In lower case.
    pub(crate) fn custom_settings(&self) -> impl Iterator<Item = &str> {
        self.code.settings.iter().map(String::as_str)
    }

    fn schema_name(&self, oid: Oid) -> &str {
        self.roles.schema(&self.catalog, oid).map_or("", |schema| &schema.name)
    }
}
