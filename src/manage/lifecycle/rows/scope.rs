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

#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) extent: Extent,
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
}

impl Scope {
    /// A relation's name in reports and exports: without the tenant's schema, which may differ at a restore.
    pub(super) fn label(&self, schema: &str, name: &str) -> String {
        if self.schema.as_deref() == Some(schema) { name.to_owned() } else { format!("{schema}.{name}") }
    }

    /// Whether all that is in `schema` is the tenant's.
    pub(super) fn owns(&self, schema: &str) -> bool {
        match self.extent {
            Extent::Rows => false,
            Extent::Schema => self.schema.as_deref() == Some(schema),
            Extent::Database => true,
        }
    }
}
