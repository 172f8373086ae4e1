//! The tables that hold one tenant's rows, from the schema model and the system catalogs.

use std::collections::HashSet;
use std::sync::Arc;

use tokio_postgres::GenericClient;
use tokio_postgres::types::Oid;

use super::scope::Scope;
use super::table::{ForeignKey, OnDelete, Selection, Table};
use super::{attribution, order};
use crate::manage::lifecycle::error::{Result, refuse};
use crate::protocol::model::catalog::Object;
use crate::protocol::model::{Evidence, Model};

/// The tables of one database that hold a tenant's rows, each with the condition that selects them.
pub(crate) struct Footprint {
    pub(crate) scope: Scope,
    pub(super) model: Arc<Model>,
    /// The schemas that are not other tenants'.
    pub(super) schemas: Vec<Oid>,
    /// Parents before children; see [`order::parents_first`].
    pub(super) groups: Vec<Vec<Table>>,
    pub(super) foreign_keys: Vec<ForeignKey>,
    /// The tables whose rows cannot be attributed to a tenant.
    pub(crate) common: Vec<Table>,
}

impl Footprint {
    pub(crate) async fn discover(client: &impl GenericClient, scope: &Scope) -> Result<Self> {
        Self::with_model(client, scope, scope.model.current(client.client()).await?).await
    }

    pub(crate) async fn with_model(
        client: &impl GenericClient,
        scope: &Scope,
        model: Arc<Model>,
    ) -> Result<Self> {
        const SCHEMAS: &str = include_str!("../../../../sql/footprint_schemas.sql");
        const TABLES: &str = include_str!("../../../../sql/footprint_tables.sql");
        const FOREIGN_KEYS: &str = include_str!("../../../../sql/footprint_foreign_keys.sql");
        let rows = client.query(SCHEMAS, &[&scope.foreign_schemas, &scope.schema]).await?;
        let schemas: Vec<Oid> =
            rows.iter().filter(|row| scope.searches(row.get(1))).map(|row| row.get(0)).collect();
        let searched: HashSet<&Oid> = schemas.iter().collect();
        // A column with less evidence is no ground for deleting a row.
        let keyed = model
            .tenant_tables()
            .filter(|it| it.evidence == Evidence::Owner && searched.contains(&it.schema));
        let (keyed, keys): (Vec<Oid>, Vec<&str>) = keyed.map(|table| (table.oid, table.column)).unzip();
        let rows = client.query(TABLES, &[&schemas, &keyed, &keys]).await?;
        let all: Vec<_> = rows.iter().map(|row| Table::from_row(row, scope, &model)).collect();
        let oids: Vec<_> = all.iter().map(|table| table.oid).collect();
        let rows = client.query(FOREIGN_KEYS, &[&oids]).await?;
        let foreign_keys: Vec<_> = rows.iter().map(|row| ForeignKey::from_row(row, scope)).collect();

        let (owned, common) = attribution::attribute(all, &foreign_keys, &scope.tenant_id);
        if let Some(table) = owned.iter().find(|table| !table.visible) {
            return hidden(table);
        }
        Ok(Self {
            scope: scope.clone(),
            model,
            schemas,
            groups: arrange(owned, &foreign_keys),
            foreign_keys,
            common,
        })
    }

    /// Parents before children.
    pub(crate) fn tables(&self) -> impl DoubleEndedIterator<Item = &Table> {
        self.groups.iter().flatten()
    }

    pub(super) fn table(&self, oid: Oid) -> Option<&Table> {
        self.tables().find(|table| table.oid == oid)
    }

    pub(super) fn oids(&self) -> Vec<Oid> {
        self.tables().map(|table| table.oid).collect()
    }

    /// Statements to run before a snapshot is taken: a table that is rewritten after it would read as empty.
    pub(super) fn share_locks(&self) -> String {
        self.tables().map(|table| format!("LOCK {} IN ACCESS SHARE MODE;", table.only())).collect()
    }

    /// All of the tenant's rows.
    pub(super) fn everything(&self) -> Selection {
        self.tables().map(|table| (table.oid, table.filter.clone())).collect()
    }

    /// These tables, and those whose statement triggers and rules a key's action fires although it finds no row.
    pub(super) fn reached_from(&self, tables: &[Oid]) -> Vec<Oid> {
        let acts = |fk: &&ForeignKey| matches!(fk.on_delete, OnDelete::Cascade | OnDelete::Detach);
        let incoming = self.foreign_keys.iter().filter(|fk| tables.contains(&fk.parent));
        incoming.filter(acts).map(|fk| fk.child).chain(tables.iter().copied()).collect()
    }

    /// Whether a table, view or sequence is marked so that what cannot be attributed in it is left alone.
    pub(super) fn is_excused(&self, relation: Oid) -> bool {
        self.model.is_common(relation) || self.model.is_ignored(Object::Relation(relation))
    }

    /// The tenant's rows in each table, parents before children.
    pub(crate) async fn counts(&self, client: &impl GenericClient) -> Result<Vec<(String, u64)>> {
        let mut counts = Vec::new();
        for table in self.tables() {
            counts.push((table.label.clone(), table.count(client).await?));
        }
        Ok(counts)
    }

    /// Whether the key can lead from one of the tenant's rows to somebody else's, or the other way.
    pub(super) fn may_cross(&self, fk: &ForeignKey) -> bool {
        let ends = self.table(fk.child).zip(self.table(fk.parent));
        !ends.is_some_and(|(child, parent)| fk.stays_within_tenant(child, parent))
    }

    /// A condition that holds for the rows of a table that are not the tenant's.
    pub(super) fn others(&self, table: Oid) -> String {
        self.table(table).map_or_else(|| "true".to_owned(), |table| format!("({}) IS NOT TRUE", table.filter))
    }
}

pub(super) fn hidden<T>(table: &Table) -> Result<T> {
    refuse!(
        "the policies on {} may hide some of the tenant's rows from the role in owner_url; \
         give that role BYPASSRLS, or a policy on the tenant column alone",
        table.label
    )
}

fn arrange(tables: Vec<Table>, foreign_keys: &[ForeignKey]) -> Vec<Vec<Table>> {
    let place = |oid| tables.iter().position(|table| table.oid == oid);
    let pairs: Vec<_> = foreign_keys.iter().filter_map(|fk| place(fk.child).zip(place(fk.parent))).collect();
    let groups = order::parents_first(tables.len(), &pairs);
    let mut tables: Vec<_> = tables.into_iter().map(Some).collect();
    groups.iter().map(|group| group.iter().filter_map(|&place| tables[place].take()).collect()).collect()
}
