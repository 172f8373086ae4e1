//! Which tables hold tenants' rows, and how far their policies confine a role.
//!
//! A table's tenant column is the first of these that it has:
//! 1. a column that one of its policies compares with the tenant;
//! 2. a column with the configured name, or with the name of a column of the first kind;
//! 3. the tenant column of its parent, or a column that refers to another table's tenant column.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::catalog::{Catalog, Column, Command, FIRST_USER_OID, Object, Oid, RelationKind, RowPolicy};
use super::code::Code;
use super::exposure::qualified;
use super::expression::{Expression, Predicate};
use super::graph::Closure;
use super::names::Names;
use super::roles::Rights;
use super::tenant_source::{TenantSource, TenantSources};
use super::{OWN_SCHEMAS, Policy};

/// How well a condition keeps to the current tenant's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Confinement {
    /// It is always true.
    Open,
    Unreadable,
    /// It rests on the tenant or is marked `landlord:ignore`, and may admit rows when there is no tenant.
    Trusted,
    ToTenant,
    /// It admits no row.
    Closed,
}

struct JudgedPolicy {
    /// In the catalog's list.
    position: usize,
    using: Option<Confinement>,
    check: Option<Confinement>,
}

#[derive(Default)]
pub(super) struct Table {
    /// A position among its columns. A table has none if its policies find the tenant through another table.
    pub column: Option<usize>,
    /// False if its column is only compared with something that is derived from the tenant, or named like one.
    pub is_certain: bool,
    pub is_private: bool,
    pub is_ignored: bool,
    /// As SQL would write it. Only a table with policies needs it.
    pub name: Option<Arc<str>>,
    policies: Vec<JudgedPolicy>,
}

impl Table {
    /// What the policies together let `rights` do, and the position of the most open permissive one.
    pub(super) fn confinement(
        &self,
        catalog: &Catalog,
        rights: Rights<'_>,
        command: Command,
    ) -> (Confinement, usize) {
        let (mut widest, mut narrowest) = ((Confinement::Closed, 0), Confinement::Open);
        for judged in &self.policies {
            let policy = &catalog.policies[judged.position];
            let applies = policy.command.is_none_or(|own| own == command)
                && policy.roles.iter().any(|it| rights.include(*it));
            let clause = judged.check.filter(|_| command == Command::Insert).or(judged.using);
            match clause.filter(|_| applies) {
                Some(clause) if policy.is_permissive => widest = widest.min((clause, judged.position)),
                Some(clause) => narrowest = narrowest.max(clause),
                None => {}
            }
        }
        (widest.0.max(narrowest), widest.1)
    }
}

#[derive(Default)]
pub(super) struct Tenancy {
    /// All by position in the catalog's list of relations.
    pub tables: HashMap<usize, Table>,
    /// The tables that TRUNCATE empties along with each.
    pub dependents: HashMap<usize, Vec<usize>>,
    pub children: HashSet<usize>,
    /// The views whose writes go to a trigger or a rule.
    pub redirected: HashSet<usize>,
    /// By oid.
    pub private_schemas: HashSet<Oid>,
    columns: HashMap<usize, usize>,
}

impl Tenancy {
    pub(super) fn new(
        catalog: &Catalog,
        names: &Names,
        code: (&Code, &Closure),
        ignored: &HashSet<Object>,
        policy: &Policy,
    ) -> Self {
        let position = |oid| names.relations.position(oid);
        let schema = |name: &str| names.schemas.get(name.as_bytes()).copied();
        let columns = catalog.columns.iter().enumerate();
        let mut tenancy = Self {
            columns: columns.filter_map(|(at, it)| Some((position(it.relation)?, at))).collect(),
            private_schemas: policy.private_schemas.iter().filter_map(|name| schema(name)).collect(),
            ..Self::default()
        };
        tenancy.judge_policies(catalog, names, &mut TenantSources::new(catalog, names, code), ignored);
        tenancy.find_named_columns(catalog, &policy.tenant_column);
        tenancy.find_inherited_columns(catalog, names);

        let own_schemas = OWN_SCHEMAS.map(schema);
        let schema_names: HashMap<_, _> = catalog.schemas.iter().map(|it| (it.oid, &*it.name)).collect();
        tenancy.tables.retain(|position, table| {
            let relation = &catalog.relations[*position];
            table.is_private = policy.is_dedicated || tenancy.private_schemas.contains(&relation.schema);
            table.is_ignored = ignored.contains(&Object::Relation(relation.oid));
            let schema = schema_names.get(&relation.schema).filter(|_| !table.policies.is_empty());
            table.name = schema.map(|schema| qualified(schema, &relation.name).into());
            !own_schemas.contains(&Some(relation.schema))
        });
        let writes = catalog.rules.iter().chain(&*catalog.attachments).filter(|it| {
            *it.commands != [Command::Select]
                && position(it.relation).is_some_and(|at| catalog.relations[at].kind == RelationKind::View)
        });
        tenancy.redirected = writes.filter_map(|it| position(it.relation)).collect();
        tenancy
    }

    pub(super) fn columns<'a>(&self, catalog: &'a Catalog, relation: usize) -> &'a [Column] {
        self.columns.get(&relation).map_or(&[], |position| &catalog.columns[*position].list)
    }

    pub(super) fn column_grantees<'a>(&self, catalog: &'a Catalog, relation: usize) -> &'a [Oid] {
        self.columns.get(&relation).map_or(&[], |position| &catalog.columns[*position].grantees)
    }

    fn judge_policies(
        &mut self,
        catalog: &Catalog,
        names: &Names,
        sources: &mut TenantSources<'_>,
        ignored: &HashSet<Object>,
    ) {
        for (position, policy) in catalog.policies.iter().enumerate() {
            let Some(relation) = names.relations.position(policy.relation) else { continue };
            let columns = self.columns(catalog, relation);
            let table = self.tables.entry(relation).or_default();
            if let Some((source, number)) = compared_column(policy, sources)
                && (table.column.is_none() || !table.is_certain)
            {
                table.column = columns.iter().position(|column| column.number == number);
                table.is_certain = source > TenantSource::Derived;
            }
            let is_excused = ignored.contains(&Object::Policy(policy.oid));
            let floor = if is_excused { Confinement::Trusted } else { Confinement::Open };
            let [using, check] = [&policy.using, &policy.check]
                .map(|clause| clause.as_deref().map(|clause| judge_clause(clause, sources).max(floor)));
            table.policies.push(JudgedPolicy { position, using, check });
        }
    }

    fn find_named_columns(&mut self, catalog: &Catalog, configured: &str) {
        let mut names = HashMap::default();
        for (position, table) in &self.tables {
            // The table of tenants itself is keyed by `id`, which says nothing about other columns of that name.
            let name = table
                .column
                .map(|at| &*self.columns(catalog, *position)[at].name)
                .filter(|name| *name != "id");
            name.inspect(|name| *names.entry(*name).or_insert(false) |= table.is_certain);
        }
        for (position, _) in catalog.relations.iter().enumerate().filter(|(_, it)| is_table(it.oid, it.kind))
        {
            let rank = |(at, column): (usize, &Column)| match column.name == configured {
                true => Some(((true, true), at)),
                false => names.get(&*column.name).map(|is_certain| ((*is_certain, false), at)),
            };
            if let Some(((is_certain, _), column)) =
                self.columns(catalog, position).iter().enumerate().filter_map(rank).max()
            {
                self.offer(position, column, is_certain);
            }
        }
    }

    /// Gives a table a tenant column, unless it has one that is as certain. Returns whether it did.
    fn offer(&mut self, relation: usize, column: usize, is_certain: bool) -> bool {
        let table = self.tables.entry(relation).or_default();
        let is_better = table.column.is_none() || is_certain && !table.is_certain;
        if is_better {
            (table.column, table.is_certain) = (Some(column), is_certain);
        }
        is_better
    }

    fn find_inherited_columns(&mut self, catalog: &Catalog, names: &Names) {
        let position = |oid| names.relations.position(oid);
        let mut heirs: HashMap<usize, Vec<_>> = HashMap::default();
        let children = catalog.parents.iter().map(|link| (link.parent, link.child, None));
        let keys = catalog.foreign_keys.iter().map(|key| (key.target, key.relation, Some(&key.pairs)));
        for (from, to, pairs) in children.chain(keys) {
            let Some((from, to)) = position(from).zip(position(to)) else { continue };
            heirs.entry(from).or_default().push((to, pairs));
            self.dependents.entry(from).or_default().push(to);
            self.children.extend(pairs.is_none().then_some(to));
        }
        let mut pending: Vec<usize> = self.tables.keys().copied().collect();
        pending.sort_unstable();
        while let Some(from) = pending.pop() {
            let Table { column: Some(column), is_certain, .. } = self.tables[&from] else { continue };
            let column = &self.columns(catalog, from)[column];
            for (to, pairs) in heirs.get(&from).into_iter().flatten() {
                let is_heir = |heir: &Column| match pairs {
                    Some(pairs) => pairs.contains(&(heir.number, column.number)),
                    None => heir.name == column.name,
                };
                let heir = self.columns(catalog, *to).iter().position(is_heir);
                pending.extend(heir.filter(|heir| self.offer(*to, *heir, is_certain)).map(|_| *to));
            }
        }
        // With no column, only a policy that rests on the tenant shows that the rows are tenants'.
        let rests_on_tenant = |judged: &JudgedPolicy| judged.using == Some(Confinement::Trusted);
        self.tables.retain(|_, table| table.column.is_some() || table.policies.iter().any(rests_on_tenant));
    }
}

fn is_table(oid: Oid, kind: RelationKind) -> bool {
    use RelationKind::{MaterializedView, Sequence, View};
    oid >= FIRST_USER_OID && !matches!(kind, View | MaterializedView | Sequence)
}

/// The number of the column that `policy` compares with what is nearest to the tenant.
fn compared_column(policy: &RowPolicy, sources: &mut TenantSources<'_>) -> Option<(TenantSource, i16)> {
    let (mut best, mut pending) = (None, Vec::from_iter(policy.predicates()));
    while let Some(predicate) = pending.pop() {
        match predicate {
            Predicate::And(parts) | Predicate::Or(parts) => pending.extend(parts),
            Predicate::Equals(column, value) => {
                best = best.max(sources.of_value(value).map(|it| (it, *column)))
            }
            _ => {}
        }
    }
    best
}

/// A condition that cannot be taken apart is given the benefit of the doubt if the tenant plays a part in it.
fn judge_clause(clause: &Expression, sources: &mut TenantSources<'_>) -> Confinement {
    match judge(&clause.predicate, sources) {
        Confinement::Unreadable
            if matches!(clause.predicate, Predicate::Call(_) | Predicate::Other)
                && sources.is_read_by(clause) =>
        {
            Confinement::Trusted
        }
        confinement => confinement,
    }
}

fn judge(predicate: &Predicate, sources: &mut TenantSources<'_>) -> Confinement {
    match predicate {
        Predicate::Constant(true) => Confinement::Open,
        Predicate::Constant(false) => Confinement::Closed,
        Predicate::And(parts) => parts.iter().map(|it| judge(it, sources)).fold(Confinement::Open, Ord::max),
        Predicate::Or(parts) => parts.iter().map(|it| judge(it, sources)).fold(Confinement::Closed, Ord::min),
        Predicate::Equals(_, value) => match sources.of_value(value) {
            Some(TenantSource::Exact) => Confinement::ToTenant,
            Some(_) => Confinement::Trusted,
            None => Confinement::Unreadable,
        },
        // No role that serves a tenant is exempt.
        Predicate::Call(function) if sources.is_exemption(*function) => Confinement::Closed,
        Predicate::Call(_) | Predicate::Other => Confinement::Unreadable,
    }
}
