//! How much a move would copy, and for how long it would hold the tenant.

use std::time::{Duration, Instant};

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Client;

use super::layout::Key;
use super::objects::hashes;
use crate::manage::lifecycle::error::Result;
use crate::manage::lifecycle::rows::footprint::Footprint;
use crate::manage::lifecycle::rows::large_objects;
use crate::manage::lifecycle::rows::manifest::Section;
use crate::manage::lifecycle::rows::size::Size;
use crate::manage::lifecycle::rows::table::Table;
use crate::manage::lifecycle::session;

/// What copying a row costs beyond reading it.
const TIME_PER_ROW: Duration = Duration::from_micros(10);
/// Copying and verifying a table take about as long as this many checksums of it.
const PASSES: u32 = 4;

pub(crate) struct Estimate {
    /// Parents before children.
    pub(crate) tables: Vec<TableEstimate>,
    pub(crate) large_objects: usize,
    /// What the tables with no key and the large objects add to the hold.
    pub(crate) added_hold: Duration,
}

pub(crate) struct TableEstimate {
    pub(crate) label: String,
    /// The bytes are those of the values as they are stored, without indexes.
    pub(crate) size: Size,
    pub(crate) is_copied_in_hold: bool,
}

impl Estimate {
    pub(crate) async fn of(source: &Client, footprint: &Footprint) -> Result<Self> {
        let keys = Key::all(source, footprint, Vec::new()).await?;
        let (mut tables, mut added_hold) = (Vec::new(), Duration::ZERO);
        for table in footprint.tables() {
            let is_copied_in_hold = !keys.contains_key(&table.oid);
            if is_copied_in_hold {
                added_hold += time_to_copy(source, table).await?;
            }
            tables.push(TableEstimate {
                label: table.label.clone(),
                size: size(source, table).await?,
                is_copied_in_hold,
            });
        }
        let objects = large_objects::named(source, footprint, &footprint.everything()).await?;
        if !objects.is_empty() {
            let server = session::connect(&footprint.scope.server_url).await?;
            let began = Instant::now();
            hashes(&server, &objects).await?;
            added_hold += began.elapsed();
        }
        Ok(Self { tables, large_objects: objects.len(), added_hold })
    }
}

async fn size(source: &Client, table: &Table) -> Result<Size> {
    let sizes = table
        .columns
        .iter()
        .map(|column| format!(" + coalesce(pg_column_size({}), 0)", escape_identifier(column)));
    let sizes: String = sizes.collect();
    let sql = format!("SELECT count(*), coalesce(sum(0::int8{sizes}), 0)::int8 FROM {}", table.tenant_rows());
    let row = source.query_one(&sql, &[]).await?;
    Ok(Size { rows: row.get::<_, i64>(0).unsigned_abs(), bytes: row.get::<_, i64>(1).unsigned_abs() })
}

/// Judged by how long the tenant's rows take to find and read.
pub(super) async fn time_to_copy(source: &Client, table: &Table) -> Result<Duration> {
    let began = Instant::now();
    let rows = Section::measure(source, table, &table.columns).await?.rows;
    Ok(PASSES * began.elapsed() + TIME_PER_ROW * u32::try_from(rows).unwrap_or(u32::MAX))
}
