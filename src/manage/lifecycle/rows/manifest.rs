//! The first line of an export: what the file holds, with checksums.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio_postgres::GenericClient;
use tokio_postgres::types::Oid;

use super::scope::Extent;
use super::table::{Table, list};
use crate::manage::lifecycle::error::{Context, Result};

/// Format 1 lacks the fields that have a default.
pub(super) const FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(super) landlord_export: u32,
    pub(crate) tenant_id: String,
    pub(crate) extent: Extent,
    pub(crate) tables: Vec<Section>,
    pub(super) sequences: BTreeMap<String, i64>,
    #[serde(default)]
    pub(crate) large_objects: Vec<Oid>,
    /// The tenant's own that were populated.
    #[serde(default)]
    pub(super) materialized_views: Vec<String>,
    #[serde(default)]
    pub(super) common_rows: Vec<Reference>,
}

#[derive(Serialize, Deserialize, PartialEq, Eq)]
pub(crate) struct Section {
    pub(crate) table: String,
    pub(super) columns: Vec<String>,
    pub(crate) rows: u64,
    checksum: String,
}

/// Rows that are not the tenant's, and that its rows refer to.
#[derive(Serialize, Deserialize)]
pub(super) struct Reference {
    pub(super) table: String,
    pub(super) key_columns: Vec<String>,
    /// A JSON array with an object for each row. It stays text, so that no number is rounded.
    pub(super) keys: String,
    pub(super) columns: Vec<String>,
    pub(super) checksum: String,
}

/// An aggregate that sums row hashes, so that row order does not matter.
pub(super) fn checksum(columns: &[String]) -> String {
    let hash = format!("encode(sha256(convert_to(ROW({})::text, 'UTF8')), 'hex')", list(columns));
    format!("coalesce(sum(('x' || left({hash}, 16))::bit(64)::int8), 0)::text")
}

impl Section {
    /// Sums up the tenant's rows of `table` as they are now.
    pub(super) async fn measure(
        client: &impl GenericClient,
        table: &Table,
        columns: &[String],
    ) -> Result<Self> {
        Self::measure_where(client, table, columns, &table.filter).await
    }

    pub(super) async fn measure_where(
        client: &impl GenericClient,
        table: &Table,
        columns: &[String],
        condition: &str,
    ) -> Result<Self> {
        let sql = format!("SELECT count(*), {} FROM {}", checksum(columns), table.rows_where(condition));
        let row = client.query_one(&sql, &[]).await.context(|| format!("cannot read {}", table.label))?;
        let rows = row.get::<_, i64>(0).unsigned_abs();
        Ok(Self { table: table.label.clone(), columns: columns.to_vec(), rows, checksum: row.get(1) })
    }
}
