//! Which tables hold tenants' rows.
//!
//! A table's tenant column is the one with the strongest [`Evidence`], and among equals the first of these:
//! 1. a column that one of its policies compares with the tenant;
//! 2. a column with the configured name, or with the name of a column of the first kind;
//! 3. a column that still shows that it once was one: see [`traces`];
//! 4. the tenant column of its parent, or a column that refers to another table's tenant column.

mod traces;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

pub(super) use self::traces::Remembered;
use super::catalog::{Catalog, Column, Command, FIRST_USER_OID, Object, Oid, RelationKind, RowPolicy};
use super::code::Code;
use super::exposure::qualified;
use super::expression::Predicate;
use super::graph::Closure;
use super::marks::Marks;
use super::names::Names;
use super::policies::Policies;
use super::tenant_source::{TenantSource, TenantSources};
use super::{OWN_SCHEMAS, Policy};

/// How sure it is that a column tells tenants apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    /// It is only compared with something that is derived from the tenant, or is like such a column.
    #[default]
    Possible,
    /// Enough to refuse a statement, but not to say whose a row is. The column is named like a tenant column or
    /// refers to one, is one of several that are compared with the tenant, or holds something other than the id.
    Certain,
    /// It holds the id of the row's owner: the table's own policies say so, or it has the configured name.
    Owner,
}

#[derive(Default)]
pub(super) struct Table {
    /// A position among its columns. A table has none if its policies find the tenant through another table.
    pub column: Option<usize>,
    pub evidence: Evidence,
    pub is_private: bool,
    pub is_ignored: bool,
    /// It has no tenant column, but shows the rows of a table that inherits from it.
    pub has_heir: bool,
    /// As SQL would write it. Only a table with policies needs it.
    pub name: Option<Arc<str>>,
    pub policies: Policies,
}

impl Table {
    pub(super) fn is_certain(&self) -> bool {
        self.evidence >= Evidence::Certain
    }
}

/// A policy's comparison of a column with the tenant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Comparison {
    /// Whether `landlord.protect` made the policy.
    is_ours: bool,
    source: TenantSource,
    column: i16,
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
    /// By oid. Empty in a database that is one tenant's.
    pub private_schemas: HashSet<Oid>,
    /// What the next reading must not forget.
    pub remembered: Remembered,
    /// The tables marked `landlord:common`.
    common: HashSet<usize>,
    columns: HashMap<usize, usize>,
}

impl Tenancy {
    pub(super) fn new(
        catalog: &Catalog,
        names: &Names,
        code: (&Code, &Closure),
        marks: &Marks,
        (policy, remembered): (&Policy, &Remembered),
    ) -> Self {
        let position = |oid| names.relations.position(oid);
        let schema = |name: &str| names.schemas.get(name.as_bytes()).copied();
        let columns = catalog.columns.iter().enumerate();
        let is_common = |at: &usize| marks.common.contains(&Object::Relation(catalog.relations[*at].oid));
        let private_schemas = policy.private_schemas.iter().filter(|_| !policy.is_dedicated);
        let mut tenancy = Self {
            columns: columns.filter_map(|(at, it)| Some((position(it.relation)?, at))).collect(),
            private_schemas: private_schemas.filter_map(|name| schema(name)).collect(),
            common: (0..catalog.relations.len()).filter(is_common).collect(),
            ..Self::default()
        };
        let mut sources = TenantSources::new(catalog, names, code);
        tenancy.judge_policies(catalog, names, &mut sources, marks);
        tenancy.find_marked_columns(catalog, names);
        tenancy.find_named_columns(catalog, &policy.tenant_column);
        tenancy.find_former_columns(catalog, names, &mut sources, remembered);
        tenancy.find_inherited_columns(catalog, names);
        tenancy.find_children(catalog, names);
        tenancy.remember(catalog, remembered);
        tenancy.find_parents(catalog, names, marks);

        let own_schemas = OWN_SCHEMAS.map(schema);
        let schema_names: HashMap<_, _> = catalog.schemas.iter().map(|it| (it.oid, &*it.name)).collect();
        tenancy.tables.retain(|position, table| {
            let relation = &catalog.relations[*position];
            table.is_private = policy.is_dedicated || tenancy.private_schemas.contains(&relation.schema);
            table.is_ignored = marks.ignored.contains(&Object::Relation(relation.oid));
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
        marks: &Marks,
    ) {
        let mut compared: HashMap<usize, Vec<Comparison>> = HashMap::default();
        for (position, policy) in catalog.policies.iter().enumerate() {
            let Some(relation) = names.relations.position(policy.relation) else { continue };
            let is_ignored = marks.ignored.contains(&Object::Policy(policy.oid));
            let columns = self.columns(catalog, relation);
            let table = self.tables.entry(relation).or_default();
            table.policies.add((position, policy), (columns, is_ignored), sources);
            compared.entry(relation).or_default().extend(comparisons(policy, sources));
        }
        for (relation, comparisons) in compared {
            let Some((number, evidence)) = best_column(&comparisons) else { continue };
            let column = self.columns(catalog, relation).iter().position(|it| it.number == number);
            self.tables.entry(relation).and_modify(|it| (it.column, it.evidence) = (column, evidence));
        }
    }

    fn find_named_columns(&mut self, catalog: &Catalog, configured: &str) {
        let mut names: HashMap<&str, Evidence> = HashMap::default();
        for (position, table) in &self.tables {
            let name = table.column.map(|at| &*self.columns(catalog, *position)[at].name);
            // The table of tenants itself is keyed by `id`, which says nothing about other columns of that name.
            if let Some(name) = name.filter(|name| *name != "id") {
                let known = names.entry(name).or_default();
                *known = table.evidence.min(Evidence::Certain).max(*known);
            }
        }
        names.insert(configured, Evidence::Owner);
        for (position, _) in catalog.relations.iter().enumerate().filter(|(_, it)| is_table(it.oid, it.kind))
        {
            let columns = self.columns(catalog, position).iter().enumerate();
            let named = columns.filter_map(|(at, column)| Some((*names.get(&*column.name)?, at)));
            if let Some((evidence, column)) = named.max() {
                self.offer(position, column, evidence);
            }
        }
    }

    /// Gives a table a tenant column, unless it has one with as much evidence. Returns whether it did.
    fn offer(&mut self, relation: usize, column: usize, evidence: Evidence) -> bool {
        if evidence < Evidence::Owner && self.common.contains(&relation) {
            return false;
        }
        let table = self.tables.entry(relation).or_default();
        let is_better = table.column.is_none() || evidence > table.evidence;
        if is_better {
            (table.column, table.evidence) = (Some(column), evidence);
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
            let Table { column: Some(column), evidence, .. } = self.tables[&from] else { continue };
            let column = &self.columns(catalog, from)[column];
            for (to, pairs) in heirs.get(&from).into_iter().flatten() {
                let is_heir = |heir: &Column| match pairs {
                    Some(pairs) => pairs.contains(&(heir.number, column.number)),
                    None => heir.name == column.name,
                };
                let heir = self.columns(catalog, *to).iter().position(is_heir);
                let evidence = if pairs.is_some() { evidence.min(Evidence::Certain) } else { evidence };
                pending.extend(heir.filter(|heir| self.offer(*to, *heir, evidence)).map(|_| *to));
            }
        }
        // With no column, only a policy that rests on the tenant shows that the rows are tenants'.
        self.tables.retain(|_, table| {
            table.column.is_some() || table.is_certain() || table.policies.rest_on_tenant()
        });
    }
}

fn is_table(oid: Oid, kind: RelationKind) -> bool {
    use RelationKind::{MaterializedView, Sequence, View};
    oid >= FIRST_USER_OID && !matches!(kind, View | MaterializedView | Sequence)
}

fn comparisons(policy: &RowPolicy, sources: &mut TenantSources<'_>) -> Vec<Comparison> {
    let is_ours = policy.name == "landlord_tenant";
    let (mut found, mut pending) = (Vec::new(), Vec::from_iter(policy.predicates()));
    while let Some(predicate) = pending.pop() {
        match predicate {
            Predicate::And(parts) | Predicate::Or(parts) => pending.extend(parts),
            Predicate::Equals(column, value) | Predicate::Matches(column, value) => {
                found.extend(sources.of_value(value).map(|source| Comparison {
                    is_ours,
                    source,
                    column: *column,
                }))
            }
            _ => {}
        }
    }
    found
}

/// The number of the column given to `landlord.protect`, or else of the one compared with what is nearest the tenant.
fn best_column(comparisons: &[Comparison]) -> Option<(i16, Evidence)> {
    let best = comparisons.iter().max()?;
    let is_rival = |other: &Comparison| {
        other.column != best.column
            && other.is_ours == best.is_ours
            && other.source > TenantSource::Transformed
    };
    let evidence = match best.source {
        TenantSource::Derived => Evidence::Possible,
        TenantSource::Transformed => Evidence::Certain,
        _ if comparisons.iter().any(is_rival) => Evidence::Certain,
        _ => Evidence::Owner,
    };
    Some((best.column, evidence))
}
