//! What shows that a table holds tenants' rows when no policy and no column's name does.
//!
//! A migration tool that drops the policies which it does not know also drops the best evidence.

use foldhash::HashMap;

use super::{Evidence, Table, Tenancy, is_table};
use crate::protocol::model::catalog::{Catalog, Command, ForeignKey, Object, Oid};
use crate::protocol::model::marks::Marks;
use crate::protocol::model::names::Names;
use crate::protocol::model::policies::parents;
use crate::protocol::model::tenant_source::TenantSources;

/// The tables that policies have confined since the database was first read, each with its tenant column's number.
#[derive(Default)]
pub(in crate::protocol::model) struct Remembered(HashMap<Oid, Option<i16>>);

impl Tenancy {
    fn column_at(&self, catalog: &Catalog, relation: usize, number: i16) -> Option<usize> {
        let kind = &catalog.relations[relation];
        let columns = self.columns(catalog, relation);
        columns.iter().position(|it| it.number == number).filter(|_| is_table(kind.oid, kind.kind))
    }

    /// Those whose comment says `landlord:tenant`, as `landlord.protect` has it do.
    pub(super) fn find_marked_columns(&mut self, catalog: &Catalog, names: &Names) {
        for (oid, number) in catalog.tenant_columns.iter() {
            if let Some(relation) = names.relations.position(*oid)
                && let Some(column) = self.column_at(catalog, relation, *number)
            {
                self.offer(relation, column, Evidence::Owner);
            }
        }
    }

    /// Those whose default is the tenant, and those of the readings before.
    pub(super) fn find_former_columns(
        &mut self,
        catalog: &Catalog,
        names: &Names,
        sources: &mut TenantSources<'_>,
        remembered: &Remembered,
    ) {
        for default in catalog.attachments.iter().filter(|it| it.column != 0) {
            if let Some(value) = default.expression.as_ref().filter(|it| sources.is_tenant(it))
                && let Some(relation) = names.relations.position(default.relation)
                && let Some(column) = self.column_at(catalog, relation, default.column)
                // An optional column of a table that never had row security may only note who wrote a row.
                && (self.columns(catalog, relation)[column].is_required
                    || catalog.relations[relation].forces_row_security
                    || value.functions.iter().any(|oid| sources.is_ours(*oid, "tenant_id")))
            {
                self.offer(relation, column, Evidence::Certain);
            }
        }
        for (oid, number) in &remembered.0 {
            let Some(relation) = names.relations.position(*oid) else { continue };
            match number.map(|number| self.column_at(catalog, relation, number)) {
                Some(Some(column)) => _ = self.offer(relation, column, Evidence::Certain),
                Some(None) => {}
                None => _ = self.confirm(relation),
            }
        }
    }

    /// Makes certain a table that has no tenant column. Returns whether that is news.
    fn confirm(&mut self, relation: usize) -> bool {
        if self.common.contains(&relation) {
            return false;
        }
        let table = self.tables.entry(relation).or_default();
        let is_news = table.column.is_none() && !table.is_certain();
        if is_news {
            table.evidence = Evidence::Certain;
        }
        is_news
    }

    /// Tables whose rows belong to those of a tenant table, and which were meant to be confined by it: a policy
    /// looks the parent up, or the key is required and row security, though off, is still forced.
    pub(super) fn find_children(&mut self, catalog: &Catalog, names: &Names) {
        let lookups =
            catalog.policies.iter().flat_map(|it| parents(it, Command::Select).map(|to| (it.relation, to)));
        let lookups: foldhash::HashSet<(Oid, Oid)> = lookups.collect();
        let position = |oid| names.relations.position(oid);
        let link = |key: &ForeignKey| {
            let (child, parent) = position(key.relation).zip(position(key.target))?;
            let columns = self.columns(catalog, child);
            let is_required =
                |pair: &(i16, i16)| columns.iter().any(|it| it.number == pair.0 && it.is_required);
            let relation = &catalog.relations[child];
            let was_secured = relation.forces_row_security && !relation.has_row_security;
            let belongs = lookups.contains(&(key.relation, key.target))
                || was_secured && key.pairs.iter().all(is_required);
            belongs.then_some((parent, child))
        };
        let mut children: HashMap<usize, Vec<usize>> = HashMap::default();
        for (parent, child) in catalog.foreign_keys.iter().filter_map(link) {
            children.entry(parent).or_default().push(child);
        }
        let is_certain = |at: &usize| self.tables.get(at).is_some_and(Table::is_certain);
        let mut pending: Vec<usize> = children.keys().copied().filter(is_certain).collect();
        while let Some(parent) = pending.pop() {
            pending.extend(children.get(&parent).into_iter().flatten().filter(|child| self.confirm(**child)));
        }
    }

    pub(super) fn remember(&mut self, catalog: &Catalog, before: &Remembered) {
        let entry = |(position, table): (&usize, &Table)| {
            let oid = catalog.relations[*position].oid;
            let is_kept =
                table.is_certain() && (table.policies.rest_on_tenant() || before.0.contains_key(&oid));
            is_kept.then(|| (oid, table.column.map(|at| self.columns(catalog, *position)[at].number)))
        };
        self.remembered = Remembered(self.tables.iter().filter_map(entry).collect());
    }

    /// A query of a parent shows its heirs' rows under the parent's policies alone.
    pub(super) fn find_parents(&mut self, catalog: &Catalog, names: &Names, marks: &Marks) {
        let mut parents: HashMap<usize, Vec<usize>> = HashMap::default();
        for link in catalog.parents.iter().filter(|it| !marks.ignored.contains(&Object::Relation(it.child))) {
            if let Some((child, parent)) =
                names.relations.position(link.child).zip(names.relations.position(link.parent))
            {
                parents.entry(child).or_default().push(parent);
            }
        }
        let holds_rows = |at: &usize| {
            self.tables.get(at).is_some_and(Table::is_certain)
                || self.private_schemas.contains(&catalog.relations[*at].schema)
        };
        let mut pending: Vec<usize> = parents.keys().copied().filter(holds_rows).collect();
        pending.sort_unstable();
        while let Some(child) = pending.pop() {
            for parent in parents.get(&child).into_iter().flatten() {
                if self.confirm(*parent) {
                    self.tables.entry(*parent).or_default().has_heir = true;
                    pending.push(*parent);
                }
            }
        }
    }
}
