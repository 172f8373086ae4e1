//! The schema model of a database, joined with the details that the audit needs to word its findings.

use std::collections::{HashMap, HashSet};

use super::snapshot::{Column, Relation, Role, Snapshot};
use super::target::AuditLogin;
use crate::protocol::model::catalog::{Object, Oid};
use crate::protocol::model::{Evidence, Leak, Model, Policy};

pub(super) struct Inventory<'a> {
    pub snapshot: &'a Snapshot,
    pub model: Model,
    relations: HashMap<Oid, &'a Relation>,
    tenant_columns: HashMap<Oid, (&'a Column, Evidence)>,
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
            Some((table.oid, (column, table.evidence)))
        });
        Inventory { tenant_columns: tenant_columns.collect(), snapshot, model, relations }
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

    /// None unless it is a tenant table that is not marked `landlord:ignore`.
    pub(super) fn tenant_column(&self, table: &Relation) -> Option<&'a Column> {
        self.tenant_columns.get(&table.oid).filter(|_| !self.is_ignored(table)).map(|(column, _)| *column)
    }

    pub(super) fn tenant_tables(&self) -> impl Iterator<Item = (&'a Relation, &'a Column)> {
        self.snapshot.relations.iter().filter_map(|table| Some((table, self.tenant_column(table)?)))
    }

    /// The tables that are certain to be tenants', and the views with a column that is named like theirs.
    pub(super) fn probed(&self, configured: &str) -> Vec<(&'a Relation, &'a Column)> {
        let owners = self.tenant_columns.values().filter(|(_, evidence)| *evidence == Evidence::Owner);
        let learned = owners.map(|(column, _)| &*column.bare_name).filter(|name| *name != "id");
        let names: HashSet<&str> = learned.chain([configured]).collect();
        let column = |relation: &'a Relation| match self.tenant_columns.get(&relation.oid) {
            Some((column, evidence)) => (*evidence >= Evidence::Certain).then_some(*column),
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
