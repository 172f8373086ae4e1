//! Where to look for a tenant's rows.

use serde::{Deserialize, Serialize};

use super::model::ModelCache;
use crate::config::ServerUrl;

/// How much of a database a tenant has to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Extent {
    Rows,
    Schema,
    Database,
}

/// How a move changes the schema in which the tenant's unqualified names are found. Tables are then paired by those.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SchemaChange {
    /// Each end is one schema. Tables in any other stay where they are.
    WithinDatabase,
    /// From or to `public`, which the end that has a schema leaves out.
    BetweenDatabases,
}

#[derive(Clone)]
pub(crate) struct Scope {
    /// How much is taken as the tenant's. In a move that may be less than it has to itself.
    pub(crate) extent: Extent,
    pub(crate) own_extent: Extent,
    pub(crate) tenant_id: String,
    pub(crate) tenant_column: String,
    pub(crate) tenant_setting: String,
    pub(crate) model: ModelCache,
    /// The same database with the server role, which owns the tenant's large objects.
    pub(crate) server_url: ServerUrl,
    /// The schema that the tenant is placed in.
    pub(crate) schema: Option<String>,
    /// Schemas that belong to other tenants.
    pub(crate) foreign_schemas: Vec<String>,
    pub(crate) schema_change: Option<SchemaChange>,
}

impl Scope {
    /// The schema in which the tenant's unqualified names are looked up first.
    pub(crate) fn first_schema(&self) -> &str {
        self.schema.as_deref().unwrap_or("public")
    }

    /// Whether the source and the destination of the move are two schemas of one database.
    pub(crate) fn is_within_database(&self) -> bool {
        self.schema_change == Some(SchemaChange::WithinDatabase)
    }

    /// Whether a schema that is no other tenant's is searched for rows.
    pub(super) fn searches(&self, schema: &str) -> bool {
        match self.schema_change {
            None => true,
            Some(SchemaChange::WithinDatabase) => schema == self.first_schema(),
            Some(SchemaChange::BetweenDatabases) => schema == self.first_schema() || schema != "public",
        }
    }

    /// A relation's name in reports and exports: without the tenant's schema, which may differ at a restore.
    pub(super) fn label(&self, schema: &str, name: &str) -> String {
        let is_bare =
            self.schema.as_deref() == Some(schema) || self.schema_change.is_some() && schema == "public";
        if is_bare { name.to_owned() } else { format!("{schema}.{name}") }
    }

    /// Whether the move is between a schema and a database. The database needs the common tables, and the schema may
    /// find them in `public`, so they are not copied.
    pub(crate) fn leaves_common_data(&self) -> bool {
        self.extent == Extent::Schema && self.schema_change == Some(SchemaChange::BetweenDatabases)
    }

    /// Whether all that is in `schema` is taken as the tenant's.
    pub(super) fn owns(&self, schema: &str) -> bool {
        self.covers(self.extent, schema)
    }

    /// Whether no other tenant uses `schema`.
    pub(super) fn has_to_itself(&self, schema: &str) -> bool {
        self.covers(self.own_extent, schema)
    }

    fn covers(&self, extent: Extent, schema: &str) -> bool {
        match extent {
            Extent::Rows => false,
            Extent::Schema => self.first_schema() == schema,
            Extent::Database => true,
        }
    }
}
