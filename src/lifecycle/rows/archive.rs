//! The export file: one line of JSON that lists the tables, then each table's rows in COPY's text
//! format, closed by a line `\.`.

use std::collections::BTreeMap;
use std::pin::pin;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio_postgres::{Client, CopyInSink, GenericClient, IsolationLevel};

use super::footprint::{Extent, Footprint, Scope, Table, list};
use super::sequences;
use crate::lifecycle::error::{Context, Result, refuse};

const FORMAT: u32 = 1;
const END_OF_TABLE: &[u8] = b"\\.\n";
const CHUNK: usize = 256 << 10;
/// The longest table list, and the longest row, which is as long as PostgreSQL allows.
const MAX_MANIFEST: u64 = 64 << 20;
const MAX_ROW: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    landlord_export: u32,
    pub(crate) tenant_id: String,
    pub(crate) extent: Extent,
    pub(crate) tables: Vec<Section>,
    pub(super) sequences: BTreeMap<String, i64>,
}

#[derive(Serialize, Deserialize, PartialEq, Eq)]
pub(crate) struct Section {
    pub(crate) table: String,
    pub(super) columns: Vec<String>,
    pub(crate) rows: u64,
    /// A sum of row hashes, so that row order does not matter.
    checksum: String,
}

impl Section {
    /// Sums up the tenant's rows of `table` as they are now.
    pub(super) async fn measure(
        client: &impl GenericClient,
        table: &Table,
        columns: &[String],
    ) -> Result<Self> {
        let hash = format!("encode(sha256(convert_to(ROW({})::text, 'UTF8')), 'hex')", list(columns));
        let sql = format!(
            "SELECT count(*), coalesce(sum(('x' || left({hash}, 16))::bit(64)::int8), 0)::text FROM {}",
            table.tenant_rows()
        );
        let row = client.query_one(&sql, &[]).await.context(|| format!("cannot read {}", table.label))?;
        let rows = row.get::<_, i64>(0).unsigned_abs();
        Ok(Self { table: table.label.clone(), columns: columns.to_vec(), rows, checksum: row.get(1) })
    }
}

/// Writes the tenant's rows as of one snapshot.
pub(crate) async fn save(
    client: &mut Client,
    scope: &Scope,
    file: &mut File,
    progress: &ProgressBar,
) -> Result<Vec<Section>> {
    let footprint = Footprint::discover(client, scope).await?;
    let snapshot = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
    let snapshot = snapshot.read_only(true).start().await?;
    // Before the snapshot is taken: a table that is rewritten after it would read as empty.
    let locks = footprint.tables().map(|table| format!("LOCK {} IN ACCESS SHARE MODE;", table.only()));
    snapshot.batch_execute(&locks.collect::<String>()).await?;
    let footprint = Footprint::discover(&snapshot, scope).await?;
    footprint.ensure_exclusive(&snapshot).await?;
    let mut tables = Vec::new();
    for table in footprint.tables() {
        tables.push(Section::measure(&snapshot, table, &table.columns).await?);
    }
    progress.inc_length(tables.iter().map(|section| section.rows).sum());
    let manifest = Manifest {
        landlord_export: FORMAT,
        tenant_id: scope.tenant_id.clone(),
        extent: scope.extent,
        tables,
        sequences: sequences::reached(&snapshot, &footprint).await?,
    };

    let mut out = BufWriter::with_capacity(CHUNK, file);
    out.write_all(&serde_json::to_vec(&manifest).map_err(std::io::Error::from)?).await?;
    out.write_all(b"\n").await?;
    for table in footprint.tables() {
        progress.set_message(table.label.clone());
        let copy = format!("COPY (SELECT {} FROM {}) TO STDOUT", list(&table.columns), table.tenant_rows());
        let mut rows = pin!(snapshot.copy_out(&copy).await?);
        while let Some(row) = rows.try_next().await? {
            out.write_all(&row).await?;
            progress.inc(1);
        }
        out.write_all(END_OF_TABLE).await?;
    }
    out.flush().await?;
    snapshot.commit().await?;
    Ok(manifest.tables)
}

/// An export being read.
pub(crate) struct Archive {
    pub(crate) manifest: Manifest,
    pub(super) rows: Rows,
}

pub(super) struct Rows(BufReader<File>);

impl Archive {
    pub(crate) async fn open(file: File) -> Result<Self> {
        let mut reader = BufReader::with_capacity(CHUNK, file);
        let mut line = Vec::new();
        (&mut reader).take(MAX_MANIFEST).read_until(b'\n', &mut line).await?;
        let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        let manifest: Manifest = serde_json::from_slice(json)
            .context(|| "the file does not begin as one from `landlord tenant export` does".to_owned())?;
        if manifest.landlord_export != FORMAT {
            refuse!("the export has format {}; this Landlord reads {FORMAT}", manifest.landlord_export);
        }
        Ok(Self { manifest, rows: Rows(reader) })
    }
}

impl Rows {
    /// Sends the next table's rows.
    pub(super) async fn copy_table(&mut self, sink: CopyInSink<Bytes>, progress: &ProgressBar) -> Result<()> {
        let mut sink = pin!(sink);
        let mut chunk = Vec::new();
        loop {
            let start = chunk.len();
            (&mut self.0).take(MAX_ROW).read_until(b'\n', &mut chunk).await?;
            // COPY escapes a carriage return in data, so a bare one comes from an editor or from git.
            let line = &chunk[start..];
            let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n"));
            if line.unwrap_or(&chunk[start..]) == END_OF_TABLE.trim_ascii_end() {
                chunk.truncate(start);
                break;
            }
            let Some(length) = line.map(<[u8]>::len) else { refuse!("the file is cut short") };
            chunk.truncate(start + length);
            chunk.push(b'\n');
            progress.inc(1);
            if chunk.len() >= CHUNK {
                sink.send(std::mem::take(&mut chunk).into()).await?;
            }
        }
        sink.send(chunk.into()).await?;
        sink.finish().await?;
        Ok(())
    }
}
