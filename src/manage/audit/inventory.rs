//! The schema model of a database, joined with the details that the audit needs to word its findings.

use std::collections::{HashMap, HashSet};

use super::snapshot::{Column, ForeignKey, Relation, Role, Snapshot};
use super::target::AuditLogin;
use crate::protocol::model::catalog::{Object, Oid};
use crate::protocol::model::{Evidence, Leak, Model, Policy};

pub(super) struct Inventory<'a> {
    pub snapshot: &'a Snapshot,
    pub model: Model,
    relations: HashMap<Oid, &'a Relation>,
    pub tenant_columns: HashMap<Oid, TenantColumn>,
    /// Parents come before their children.
    pub backfills: Vec<Backfill<'a>>,
}

pub(super) struct TenantColumn {
    pub column: Column,
    pub origin: Origin,
}

/// Why a column counts as a table's tenant column. The model knows the others only once the table is protected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Model(Evidence),
    /// It is the key of the table of the tenants themselves.
    Tenants,
    /// It refers to that key.
    Reference,
    /// The table is yet to get it.
    Missing,
}

/// A table whose tenant column is to be filled from the first of these keys that a row has.
pub(super) struct Backfill<'a> {
    pub table: &'a Relation,
    pub keys: Vec<&'a ForeignKey>,
}

impl AuditLogin {
    pub(super) fn survey<'a>(&self, snapshot: &'a Snapshot) -> Inventory<'a> {
        let policy = Policy {
            tenant_setting: self.tenant_setting.clone(),
            tenant_column: self.tenant_column.clone(),
            private_schemas: self.schemas.private().into_iter().map(str::to_owned).collect(),
            is_dedicated: self.is_dedicated,
            ..Policy::default()
        };
        let model = Model::new(&snapshot.catalog, &policy);
        let relations: HashMap<_, _> = snapshot.relations.iter().map(|it| (it.oid, it)).collect();
        let tenant_columns = model.tenant_tables().filter_map(|table| {
            let column = relations.get(&table.oid)?.columns.iter().find(|it| it.bare_name == table.column)?;
            Some((table.oid, TenantColumn { column: column.clone(), origin: Origin::Model(table.evidence) }))
        });
        let tenant_columns = tenant_columns.collect();
        let mut inventory = Inventory { tenant_columns, snapshot, model, relations, backfills: Vec::new() };
        inventory.follow_foreign_keys(&self.tenant_column);
        inventory
    }
}

impl<'a> Inventory<'a> {
    pub(super) fn relation(&self, oid: Oid) -> Option<&'a Relation> {
        self.relations.get(&oid).copied()
    }

    pub(super) fn is_ignored(&self, relation: &Relation) -> bool {
        self.model.is_ignored(Object::Relation(relation.oid))
    }

    /// Tables and views, less those marked `landlord:ignore`.
    pub(super) fn relations(&self) -> impl Iterator<Item = &'a Relation> {
        self.snapshot.relations.iter().filter(|relation| !self.is_ignored(relation))
    }

    /// A table with its partitions and children, at every level.
    pub(super) fn tree(&self, table: &Relation) -> Vec<&'a Relation> {
        let (mut tree, mut next) = (Vec::from_iter(self.relation(table.oid)), 0);
        while let Some(member) = tree.get(next).copied() {
            tree.extend(member.children.iter().filter_map(|oid| self.relation(*oid)));
            next += 1;
        }
        tree
    }

    /// None unless it is a tenant table that is not marked `landlord:ignore`.
    pub(super) fn tenant_column(&self, table: &Relation) -> Option<&Column> {
        self.tenant_columns.get(&table.oid).filter(|_| !self.is_ignored(table)).map(|it| &it.column)
    }

    pub(super) fn origin(&self, table: &Relation) -> Option<Origin> {
        self.tenant_columns.get(&table.oid).map(|it| it.origin)
    }

    pub(super) fn tenant_tables(&self) -> impl Iterator<Item = (&'a Relation, &Column)> {
        self.snapshot.relations.iter().filter_map(|table| Some((table, self.tenant_column(table)?)))
    }

    /// The tables that are certain to be tenants', and the views with a column that is named like theirs.
    pub(super) fn probed(&self, configured: &str) -> Vec<(&'a Relation, &Column)> {
        let owners = self.tenant_columns.values().filter(|it| it.origin == Origin::Model(Evidence::Owner));
        let learned = owners.map(|it| &*it.column.bare_name).filter(|name| *name != "id");
        let names: HashSet<&str> = learned.chain([configured]).collect();
        let column = |relation: &'a Relation| match self.tenant_columns.get(&relation.oid) {
            Some(TenantColumn { column, origin }) => {
                matches!(origin, Origin::Model(Evidence::Certain | Evidence::Owner)).then_some(column)
            }
            None => relation.columns.iter().find(|it| relation.is_view() && names.contains(&*it.bare_name)),
        };
        self.relations().filter_map(|relation| Some((relation, column(relation)?))).collect()
    }

    /// The permissive policies of `table` that apply to a role that tenants can act as.
    pub(super) fn admissions(&self, table: &Relation, role: &Role) -> Vec<(&str, Option<Leak>)> {
        let is_server_role = self.snapshot.landlord.as_ref().is_some_and(|it| it.names_login == Some(true));
        self.model.admissions(table.oid, role.oid, !is_server_role)
    }
}
