//! Puts into words how a relation shows other tenants' rows, and how to mend it.

use std::fmt;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::access::Access;
use super::catalog::{Command, FIRST_USER_OID, Oid, RelationKind};
use super::names::{Reference, UseTarget};
use super::{Model, Reach, Viewer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    NoRowSecurity,
    /// A partition or child that is named directly is judged by its own policies alone.
    UnprotectedChild,
    NotForced,
    RoleBypasses,
    OpenPolicy,
    ViewOwnerBypasses,
    MaterializedView,
    /// It lies in the schema of a tenant other than the statement's.
    OtherSchema,
    /// The tenant's rows are in the table of that name in its own schema.
    Shadowed,
    Truncate,
    // The rest are warnings.
    UnreadablePolicy,
    SecurityDefiner,
    FilteringView,
    ForeignTable,
    PossibleTenantTable,
}

impl Cause {
    pub(crate) fn is_certain(self) -> bool {
        self <= Self::Truncate
    }
}

/// An exposure, by positions in the catalog's lists.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub table: usize,
    pub cause: Cause,
    /// The policy, relation or function that the cause speaks of.
    pub through: Option<usize>,
}

impl Fault {
    pub(super) fn new(table: usize, cause: Cause) -> Self {
        Self { table, cause, through: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Exposure {
    /// The table or view that is at fault, with its schema, as SQL would write it.
    pub relation: String,
    pub oid: Oid,
    pub cause: Cause,
    /// A clause that goes on from the relation's name.
    pub problem: String,
    /// A sentence, fit for an error's hint.
    pub fix: String,
}

impl fmt::Display for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.relation, self.problem)
    }
}

/// After a dot, even a keyword needs no quotes.
pub(super) fn qualified(schema: &str, name: &str) -> String {
    let quoted = |name: &str| {
        let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        let is_plain = name.bytes().all(is_plain) && !name.starts_with(|first: char| first.is_ascii_digit());
        if is_plain { name.to_owned() } else { escape_identifier(name) }
    };
    format!("{}.{}", quoted(schema), quoted(name))
}

impl Model {
    /// The relations that are certain to show `role` other tenants' rows, whether or not they are refused.
    pub(crate) fn exposures(&self, role: &str) -> Vec<Exposure> {
        self.list(role, true)
    }

    /// Those that may, and are served.
    pub(crate) fn warnings(&self, role: &str) -> Vec<Exposure> {
        self.list(role, false)
    }

    fn list(&self, role: &str, is_certain: bool) -> Vec<Exposure> {
        let mut access = Access::new(self, &Viewer { role, search_path: None });
        let Some(context) = access.context() else { return Vec::new() };
        let may_use = |schema| {
            self.roles.schema(&self.catalog, schema).is_some_and(|it| context.caller.are_granted(&it.users))
        };
        let relations = self.catalog.relations.iter().enumerate();
        let relations = relations.filter(|(_, it)| it.oid >= FIRST_USER_OID && may_use(it.schema));
        let commands = [Command::Select, Command::Insert, Command::Update, Command::Delete];
        let relations =
            relations.flat_map(|(at, _)| commands.map(|it| UseTarget::Relation(Reference::Object(at), it)));
        let functions = self.catalog.functions.iter().enumerate();
        let definers = functions.filter(|(_, it)| it.is_security_definer && may_use(it.schema));
        let targets = relations.chain(definers.map(|(at, _)| UseTarget::Function(Reference::Object(at))));
        let faults = targets.filter_map(|target| access.target(target, context).fault);
        let mut found: Vec<Exposure> = faults
            .filter(|fault| fault.cause.is_certain() == is_certain)
            .map(|it| self.describe(it))
            .collect();
        found.sort_unstable();
        found.dedup();
        found
    }

    fn relation_name(&self, position: usize) -> String {
        let relation = &self.catalog.relations[position];
        qualified(self.schema_name(relation.schema), &relation.name)
    }

    /// A table that a statement reaches in the schema of a tenant other than the one whose schema is `own`.
    pub(crate) fn other_schema(&self, reach: &Reach, own: Option<&str>) -> Option<Exposure> {
        let mut tables =
            reach.private_tables.positions().filter_map(|at| Some((at, self.catalog.relations.get(at)?)));
        let (position, _) = tables.find(|(_, it)| Some(self.schema_name(it.schema)) != own)?;
        Some(self.describe(Fault::new(position, Cause::OtherSchema)))
    }

    pub(super) fn describe(&self, fault: Fault) -> Exposure {
        let is_view =
            matches!(fault.cause, Cause::ViewOwnerBypasses | Cause::MaterializedView | Cause::FilteringView);
        let position = fault.through.filter(|_| is_view).unwrap_or(fault.table);
        let relation = self.relation_name(position);
        let (problem, fix) = self.wording(fault, &relation);
        Exposure { relation, oid: self.catalog.relations[position].oid, cause: fault.cause, problem, fix }
    }

    fn wording(&self, fault: Fault, relation: &str) -> (String, String) {
        let (table, through) = (self.relation_name(fault.table), fault.through.unwrap_or(0));
        let column = self.tenancy.tables.get(&fault.table).and_then(|table| table.column);
        let column = column.map_or("", |at| &self.tenancy.columns(&self.catalog, fault.table)[at].name);
        let protect = match column {
            "" => format!("Enable row security on {table}, with a policy that confines it to the tenant"),
            _ => {
                format!("Run SELECT landlord.protect({}, {})", escape_literal(&table), escape_literal(column))
            }
        };
        let has_heir = self.tenancy.tables.get(&fault.table).is_some_and(|table| table.has_heir);
        let policy = || escape_identifier(&self.catalog.policies[through].name);
        let (problem, fix): (String, String) = match fault.cause {
            Cause::NoRowSecurity if has_heir => (
                "has no row security, and shows the tenants' rows of the tables that inherit from it".into(),
                protect,
            ),
            Cause::OtherSchema => (
                "is in the schema of a tenant that this statement does not run as".into(),
                "Choose that tenant first".into(),
            ),
            Cause::Shadowed => (
                format!("is a shared table, and this tenant's own is {}", self.relation_name(through)),
                "Name the table without a schema".into(),
            ),
            Cause::NoRowSecurity => ("holds tenants' rows but has no row security".into(), protect),
            Cause::UnprotectedChild => {
                ("has no row security, and naming it skips the policies of its parent".into(), protect)
            }
            Cause::NotForced => (
                "does not force row security, and is read with the rights of its owner".into(),
                format!("Run ALTER TABLE {table} FORCE ROW LEVEL SECURITY"),
            ),
            Cause::RoleBypasses => (
                "is read by a role that bypasses row security".into(),
                "Use a server role with neither SUPERUSER nor BYPASSRLS".into(),
            ),
            Cause::OpenPolicy => (
                format!("has the policy {}, which admits every tenant's rows", policy()),
                format!("Run DROP POLICY {} ON {table}", policy()),
            ),
            Cause::ViewOwnerBypasses if self.catalog.relations[through].kind != RelationKind::View => (
                format!("has a rule that reads {table} as its owner, whom no policy confines"),
                format!("Give {relation} an owner whom the policies confine"),
            ),
            Cause::ViewOwnerBypasses => (
                format!("reads {table} as its owner, whom no policy confines"),
                match self.catalog.major_version {
                    ..15 => format!("Give {relation} an owner whom the policies confine"),
                    _ => format!("Run ALTER VIEW {relation} SET (security_invoker = true)"),
                },
            ),
            Cause::MaterializedView => (
                format!("holds a copy of tenants' rows of {table}"),
                "Read it through a view that filters by tenant".into(),
            ),
            Cause::Truncate => ("would lose every tenant's rows to TRUNCATE".into(), "Use DELETE".into()),
            Cause::UnreadablePolicy => {
                (format!("has the policy {}, which may admit other tenants' rows", policy()), protect)
            }
            Cause::SecurityDefiner => {
                let function = &self.catalog.functions[through];
                let name = qualified(self.schema_name(function.schema), &function.name);
                (
                    format!("is open to the owner of {name}, as whom it runs"),
                    format!("Make {name} SECURITY INVOKER"),
                )
            }
            Cause::FilteringView => (
                format!("has only its own filter to keep it from others' rows of {table}"),
                "Check the filter".into(),
            ),
            Cause::ForeignTable => {
                ("is a foreign table, which cannot have row security".into(), "Revoke its grants".into())
            }
            Cause::PossibleTenantTable => {
                ("may hold tenants' rows, and no policy confines it".into(), protect)
            }
        };
        (problem, format!("{fix}. If tenants are meant to share it, put landlord:ignore in its comment."))
    }
}
