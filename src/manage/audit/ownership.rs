//! Extends the model's tenant tables by those that would stay open without a change: the table of the tenants
//! themselves, and the tables whose rows belong to tenants' rows by foreign keys.

use std::collections::{BTreeSet, HashSet};

use super::inventory::{Backfill, Inventory, Origin, TenantColumn};
use super::snapshot::{Column, ForeignKey, Relation, RelationKind};
use crate::protocol::model::Evidence;
use crate::protocol::model::catalog::Oid;

/// The comment of a column that a fix has added, by which a later plan knows that it may fill it.
pub(super) const ADDED: &str = "The tenant of the row. Added by Landlord.";

/// How well a table's foreign keys tell whose its rows are, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    /// A key that every row has leads to a tenant.
    Required,
    /// Optional keys do, and no other parent is still to get its tenant column.
    Optional,
    /// Optional keys do, but others may yet.
    Partial,
}

impl<'a> Inventory<'a> {
    pub(super) fn follow_foreign_keys(&mut self, configured: &str) {
        for (table, column) in self.tables_of_tenants(configured) {
            self.assign(table, column.clone(), Origin::Tenants);
        }
        let awaits = |table: &&Relation| self.is_unclaimed(table) || self.is_unfilled(table);
        let mut pending: Vec<&'a Relation> = self.snapshot.relations.iter().filter(awaits).collect();
        loop {
            let waiting: HashSet<Oid> = pending.iter().map(|table| table.oid).collect();
            let near = pending.iter().filter(|table| !self.parents(table, &waiting).is_empty());
            let near: HashSet<Oid> = near.map(|table| table.oid).collect();
            let links: Vec<_> = pending.iter().map(|table| self.link(table, &waiting, &near)).collect();
            let Some(best) = links.iter().flatten().min().copied() else { break };
            for (table, link) in std::mem::take(&mut pending).into_iter().zip(links) {
                match link == Some(best) {
                    true => self.claim(table, &waiting, configured),
                    false => pending.push(table),
                }
            }
        }
    }

    /// Whether it is an ordinary table of which nothing says whose it is.
    pub(super) fn is_unclaimed(&self, table: &Relation) -> bool {
        let is_marked = self.is_ignored(table) || self.model.is_common(table.oid);
        table.kind == RelationKind::Table
            && table.parent.is_none()
            && !(is_marked || table.row_security || table.in_extension)
            && !self.tenant_columns.contains_key(&table.oid)
    }

    /// Whether it has the tenant column already, and rows that lack a value should get their parent's.
    fn is_unfilled(&self, table: &Relation) -> bool {
        let Some(column) = self.sure_column(table).filter(|it| !it.not_null) else { return false };
        let holds_it = |key: &ForeignKey| key.pairs.iter().any(|(from, _)| *from == column.name);
        let has_parent = |key: &ForeignKey| {
            let target = self.relation(key.target).filter(|_| !key.ignored && key.target != table.oid);
            table.requires(key) && target.is_some_and(|it| self.sure_column(it).is_some())
        };
        let keys = || table.foreign_keys.iter();
        let may_become_null = keys().any(|key| holds_it(key) && key.definition.contains(" SET NULL"));
        !table.row_security
            && table.parent.is_none()
            && (column.comment.as_deref() == Some(ADDED) || !may_become_null && keys().any(has_parent))
    }

    /// Those that tenant columns refer to or, with no such key, the one that the column is named after.
    fn tables_of_tenants(&self, configured: &str) -> Vec<(&'a Relation, &'a Column)> {
        let owned =
            self.tenant_tables().filter(|(it, _)| self.origin(it) == Some(Origin::Model(Evidence::Owner)));
        let owned: Vec<_> = owned.collect();
        let keys = owned.iter().flat_map(|(table, column)| {
            table
                .foreign_keys
                .iter()
                .filter(|key| !key.ignored && key.pairs.len() == 1 && key.pairs[0].0 == column.name)
        });
        let mut found: Vec<_> = keys
            .filter_map(|key| {
                self.relation(key.target).and_then(|it| Some((it, it.column(&key.pairs[0].1)?)))
            })
            .collect();
        if let Some((_, sample)) = owned.iter().find(|(_, it)| found.is_empty() && it.bare_name == configured)
        {
            let named = self.snapshot.relations.iter().filter(|table| is_named_after(table, configured));
            let keyed = named.filter_map(|table| Some((table, table.primary_column()?)));
            found.extend(keyed.filter(|(_, key)| is_comparable(key, sample)));
        }
        found.retain(|(table, _)| self.is_unclaimed(table));
        found
    }

    /// The keys of `table` that lead to a table whose tenant column is filled, each with that column.
    fn parents(&self, table: &'a Relation, waiting: &HashSet<Oid>) -> Vec<(&'a ForeignKey, Column)> {
        let keys = table.foreign_keys.iter().filter(|key| !key.ignored && !waiting.contains(&key.target));
        keys.filter_map(|key| Some((key, self.sure_column(self.relation(key.target)?)?.clone()))).collect()
    }

    fn link(&self, table: &'a Relation, waiting: &HashSet<Oid>, near: &HashSet<Oid>) -> Option<Link> {
        let is_near = |key: &ForeignKey| key.target != table.oid && near.contains(&key.target);
        near.contains(&table.oid).then(|| match () {
            _ if self.parents(table, waiting).iter().any(|(key, _)| table.requires(key)) => Link::Required,
            _ if table.foreign_keys.iter().any(is_near) => Link::Partial,
            _ => Link::Optional,
        })
    }

    fn claim(&mut self, table: &'a Relation, waiting: &HashSet<Oid>, configured: &str) {
        let mut parents = self.parents(table, waiting);
        let is_required = parents.iter().any(|(key, _)| table.requires(key));
        parents.retain(|(key, _)| !is_required || table.requires(key));
        if self.tenant_column(table).is_none() {
            let reference =
                parents.iter().find_map(|(key, there)| table.column(key.column_for(&there.name)?));
            if let Some(column) = reference {
                return self.assign(table, column.clone(), Origin::Reference);
            }
            let Some((_, there)) = parents.first() else { return };
            self.assign(table, new_column(table, there, configured), Origin::Missing);
        }
        let mut keys: Vec<_> = parents.into_iter().map(|(key, _)| key).collect();
        match is_required {
            true => keys.truncate(1),
            false => {
                keys.extend(table.foreign_keys.iter().filter(|key| key.target == table.oid && !key.ignored))
            }
        }
        self.backfills.push(Backfill { table, keys });
    }

    fn assign(&mut self, table: &'a Relation, column: Column, origin: Origin) {
        for member in self.tree(table) {
            self.tenant_columns
                .entry(member.oid)
                .or_insert_with(|| TenantColumn { column: column.clone(), origin });
        }
    }

    /// The tenant column, if it is safe to protect the table by it without asking.
    pub(super) fn sure_column(&self, table: &Relation) -> Option<&Column> {
        let is_sure = match self.origin(table)? {
            Origin::Model(Evidence::Owner) | Origin::Tenants | Origin::Missing => true,
            Origin::Model(Evidence::Possible) => false,
            Origin::Model(Evidence::Certain) | Origin::Reference => {
                !table.row_security && self.references_to_tenants(table).len() < 2
            }
        };
        self.tenant_column(table).filter(|_| is_sure)
    }

    /// The columns of `table` that refer to a tenant column.
    fn references_to_tenants<'t>(&self, table: &'t Relation) -> BTreeSet<&'t str> {
        let column =
            |key: &'t ForeignKey| key.column_for(&self.tenant_column(self.relation(key.target)?)?.name);
        table.foreign_keys.iter().filter(|key| !key.ignored).filter_map(column).collect()
    }
}

/// It is named as its parent's is, unless the table has another use for that name.
fn new_column(table: &Relation, parent: &Column, configured: &str) -> Column {
    let mut column = Column { not_null: false, is_generated: false, comment: None, ..parent.clone() };
    if parent.bare_name == "id" || table.column(&parent.name).is_some() {
        column.name = postgres_protocol::escape::escape_identifier(configured);
        column.bare_name = configured.to_owned();
    }
    column
}

/// `account` for `account_id` or `accountId`.
pub(super) fn stem(column: &str) -> Option<String> {
    let stem = ["_id", "Id", "ID", "_uuid"].iter().find_map(|suffix| column.strip_suffix(suffix))?;
    Some(stem.trim_end_matches('_').to_lowercase())
}

fn is_named_after(table: &Relation, column: &str) -> bool {
    let Some(stem) = stem(column) else { return false };
    let plurals = [format!("{stem}s"), format!("{stem}es"), format!("{}ies", stem.trim_end_matches('y'))];
    let name = table.bare_name.to_lowercase();
    name == stem || plurals.contains(&name)
}

fn is_comparable(one: &Column, other: &Column) -> bool {
    let families: [&[&str]; 3] =
        [&["smallint", "integer", "bigint"], &["text", "character varying"], &["uuid"]];
    families.iter().any(|family| [one, other].iter().all(|it| family.contains(&&*it.type_name)))
}
