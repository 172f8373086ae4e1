//! The export file: one line of JSON that lists what it holds, then each table's rows in COPY's text
//! format, closed by a line `\.`, and then each large object.

use std::pin::pin;

use futures_util::TryStreamExt;
use indicatif::ProgressBar;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio_postgres::{Client, IsolationLevel, Transaction};

use super::footprint::Footprint;
use super::manifest::{FORMAT, Manifest, Section};
use super::reader::{CHUNK, END, Reader};
use super::scope::Scope;
use super::table::list;
use super::{common, large_objects, sequences, views};
use crate::manage::lifecycle::error::{Context, Result, refuse};

const MAX_MANIFEST: usize = 256 << 20;

/// Writes the tenant's data as of one snapshot.
pub(crate) async fn save(
    client: &mut Client,
    scope: &Scope,
    file: &mut File,
    progress: &ProgressBar,
) -> Result<Manifest> {
    let footprint = Footprint::discover(client, scope).await?;
    footprint.unfiltered().prepare(client).await?;
    let snapshot = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
    let snapshot = snapshot.read_only(true).start().await?;
    snapshot.batch_execute(&footprint.share_locks()).await?;
    let footprint = Footprint::discover(&snapshot, scope).await?;
    footprint.ensure_exclusive(&snapshot).await?;
    footprint.ensure_complete(&snapshot).await?;
    let manifest = describe(&snapshot, &footprint).await?;
    progress.inc_length(manifest.tables.iter().map(|section| section.rows).sum());

    let mut out = BufWriter::with_capacity(CHUNK, file);
    let line = serde_json::to_vec(&manifest).map_err(std::io::Error::from)?;
    if line.len() >= MAX_MANIFEST {
        refuse!("the list of the tenant's tables, large objects and keys of common rows is over 256 MiB");
    }
    out.write_all(&line).await?;
    out.write_all(b"\n").await?;
    for table in footprint.tables() {
        progress.set_message(table.label.clone());
        let copy = format!("COPY (SELECT {} FROM {}) TO STDOUT", list(&table.columns), table.tenant_rows());
        let mut rows = pin!(snapshot.copy_out(&copy).await?);
        while let Some(row) = rows.try_next().await? {
            out.write_all(&row).await?;
            progress.inc(1);
        }
        out.write_all(&[END, b"\n"].concat()).await?;
    }
    large_objects::save(&snapshot, scope, &manifest.large_objects, &mut out).await?;
    out.flush().await?;
    snapshot.commit().await?;
    Ok(manifest)
}

async fn describe(snapshot: &Transaction<'_>, footprint: &Footprint) -> Result<Manifest> {
    let (mut tables, everything) = (Vec::new(), footprint.everything());
    for table in footprint.tables() {
        tables.push(Section::measure(snapshot, table, &table.columns).await?);
    }
    Ok(Manifest {
        landlord_export: FORMAT,
        tenant_id: footprint.scope.tenant_id.clone(),
        extent: footprint.scope.extent,
        tables,
        sequences: sequences::reached(snapshot, footprint).await?,
        large_objects: large_objects::named(snapshot, footprint, &everything).await?,
        materialized_views: views::populated(snapshot, footprint).await?,
        common_rows: common::referred_to(snapshot, footprint, &everything).await?,
    })
}

/// An export being read.
pub(crate) struct Archive {
    pub(crate) manifest: Manifest,
    pub(super) reader: Reader,
}

impl Archive {
    pub(crate) async fn open(file: File) -> Result<Self> {
        let mut reader = BufReader::with_capacity(CHUNK, file);
        let mut line = Vec::new();
        (&mut reader).take(MAX_MANIFEST as u64).read_until(b'\n', &mut line).await?;
        let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        let manifest: Manifest = serde_json::from_slice(json)
            .context(|| "the file does not begin as one from `landlord tenant export` does".to_owned())?;
        if !(1..=FORMAT).contains(&manifest.landlord_export) {
            refuse!("the export has format {}; this Landlord reads up to {FORMAT}", manifest.landlord_export);
        }
        Ok(Self { manifest, reader: Reader(reader) })
    }
}
