//! How many rows and bytes tenants have. A shared table's bytes are divided by count of rows.

use std::collections::HashMap;
use std::ops::AddAssign;

use tokio_postgres::types::Oid;
use tokio_postgres::{Client, GenericClient};

use super::footprint::Footprint;
use super::table::Table;
use crate::manage::lifecycle::error::{Context, Result};

#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub(crate) rows: u64,
    /// With indexes and TOAST.
    pub(crate) bytes: u64,
}

impl AddAssign for Size {
    fn add_assign(&mut self, more: Self) {
        self.rows += more.rows;
        self.bytes += more.bytes;
    }
}

async fn bytes(client: &Client, table: Oid) -> Result<u64> {
    const BYTES: &str = "
        SELECT coalesce(sum(pg_total_relation_size(relid)), pg_total_relation_size($1::oid))::int8
        FROM pg_partition_tree($1::oid)";
    Ok(client.query_one(BYTES, &[&table]).await?.get::<_, Option<i64>>(0).unwrap_or(0).unsigned_abs())
}

/// Whether a table may have rows. It needs no right to read them.
pub(super) async fn has_pages(client: &impl GenericClient, table: Oid) -> Result<bool> {
    const HAS_PAGES: &str = "
        SELECT coalesce(sum(pg_relation_size(relid)), pg_relation_size($1::oid)) > 0
        FROM pg_partition_tree($1::oid)";
    Ok(client.query_one(HAS_PAGES, &[&table]).await?.get(0))
}

/// The tables that are wholly one tenant's.
pub(crate) async fn own_size(client: &Client, footprint: &Footprint) -> Result<Size> {
    let mut size = Size::default();
    for table in footprint.tables().filter(|table| table.whole) {
        size += Size { rows: table.count(client).await?, bytes: bytes(client, table.oid).await? };
    }
    Ok(size)
}

/// A count of the shared tables' rows by tenant id.
pub(crate) struct SharedRowCounts<'a> {
    tables: Vec<(&'a Table, HashMap<String, u64>)>,
}

impl<'a> SharedRowCounts<'a> {
    /// Counts the tables in which we see every tenant, each in one pass.
    pub(crate) async fn begin(client: &Client, footprint: &'a Footprint) -> Result<Self> {
        let shared = footprint.tables().filter(|table| !table.whole);
        let mut counts = Self { tables: shared.map(|table| (table, HashMap::new())).collect() };
        let blind = counts.needs_each_tenant();
        counts.count(client, |table| !blind || is_open(table)).await?;
        Ok(counts)
    }

    /// Whether row security shows us one tenant at a time.
    pub(crate) fn needs_each_tenant(&self) -> bool {
        self.tables.iter().any(|(table, _)| table.secured)
    }

    /// Counts the other tables, for the tenant that `client` now acts as.
    pub(crate) async fn count_visible(&mut self, client: &Client) -> Result<()> {
        self.count(client, |table| !is_open(table)).await
    }

    async fn count(&mut self, client: &Client, wanted: impl Fn(&Table) -> bool) -> Result<()> {
        for (table, counts) in self.tables.iter_mut().filter(|entry| wanted(entry.0)) {
            let sql = format!("SELECT {}::text, count(*) FROM {} GROUP BY 1", table.owner, table.all_rows());
            for row in client.query(&sql, &[]).await.context(|| format!("cannot read {}", table.label))? {
                if let Some(id) = row.get(0) {
                    counts.insert(id, row.get::<_, i64>(1).unsigned_abs());
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn sizes(self, client: &Client) -> Result<HashMap<String, Size>> {
        let mut sizes: HashMap<String, Size> = HashMap::new();
        for (table, counts) in self.tables {
            let (all_rows, all_bytes) = (counts.values().sum::<u64>(), bytes(client, table.oid).await?);
            for (id, rows) in counts {
                let bytes = (u128::from(all_bytes) * u128::from(rows) / u128::from(all_rows)) as u64;
                *sizes.entry(id).or_default() += Size { rows, bytes };
            }
        }
        Ok(sizes)
    }
}

/// Whether its rows' owners can be read whatever tenant we act as.
fn is_open(table: &Table) -> bool {
    !table.secured && table.key.is_some()
}
