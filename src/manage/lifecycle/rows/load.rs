//! Putting an export's rows into a database in one transaction, which commits only if they verify.

use std::collections::BTreeSet;

use indicatif::ProgressBar;
use tokio_postgres::{Client, Transaction};

use super::archive::Archive;
use super::footprint::Footprint;
use super::manifest::{Manifest, Section};
use super::purge::{Removal, purge_rows};
use super::reader::Reader;
use super::scope::Scope;
use super::table::{Table, list};
use super::triggers::{Suppress, Suppression};
use super::{common, large_objects, sequences, views};
use crate::manage::lifecycle::error::{Context, Result, refuse};

/// What to do about rows that the tenant already has there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Existing {
    Refuse,
    Replace,
}

/// What to do if rows that the tenant refers to, and does not own, are not as they were at the export.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommonRows {
    MustMatch,
    MayDiffer,
}

/// Leaves the rows alone if they are already there, so that it can be repeated.
pub(crate) async fn load(
    client: &mut Client,
    scope: &Scope,
    archive: Archive,
    (existing, common_rows): (Existing, CommonRows),
    progress: &ProgressBar,
) -> Result<Manifest> {
    let Archive { manifest, mut reader } = archive;
    let mut work = client.transaction().await?;
    work.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
    let footprint = Footprint::discover(&work, scope).await?;
    let pairs = pair(&manifest, &footprint)?;
    if common_rows == CommonRows::MustMatch {
        common::ensure_equal(&work, &footprint, &manifest.common_rows).await?;
    }
    let present: u64 = footprint.counts(&work).await?.iter().map(|(_, rows)| rows).sum();
    let wanted: u64 = manifest.tables.iter().map(|section| section.rows).sum();
    let is_there = present == wanted && first_difference(&work, &pairs).await?.is_none();
    if present > 0 && !is_there && existing == Existing::Refuse {
        refuse!("the tenant already has {present} rows there; pass --replace to delete them first");
    }
    let old_objects = match existing {
        Existing::Replace => large_objects::exclusive(&work, &footprint).await?,
        Existing::Refuse => BTreeSet::new(),
    };

    progress.inc_length(wanted);
    stage_rows(&work, &pairs, &mut reader, progress).await?;
    let objects = large_objects::load(scope, &manifest.large_objects, &old_objects, &mut reader).await?;
    if present > 0 && !is_there {
        footprint.ensure_self_contained(&work).await?;
        purge_rows(&mut work, &footprint, Removal::Replaced, &ProgressBar::hidden()).await?;
    }
    sequences::advance(&work, &footprint, &manifest.sequences).await?;
    if !is_there {
        insert(&mut work, &footprint, &pairs).await?;
        verify(&work, &pairs).await?;
    }
    views::refresh(&work, &footprint, &manifest.materialized_views).await?;
    // A file in format 1 has no large objects, but its rows may name some that are still there.
    let needed = BTreeSet::from_iter(match manifest.landlord_export {
        1 => large_objects::named(&work, &footprint, &footprint.everything()).await?,
        _ => manifest.large_objects.clone(),
    });
    work.batch_execute("DISCARD TEMP").await?;
    objects.commit().await?;
    work.commit().await?;
    large_objects::unlink(scope, &old_objects - &needed).await?;
    Ok(manifest)
}

/// COPY FROM is refused under row security, and knows no order among tables, so it fills temporary ones.
async fn stage_rows(
    work: &Transaction<'_>,
    pairs: &[Pair<'_>],
    reader: &mut Reader,
    progress: &ProgressBar,
) -> Result<()> {
    for (section, table) in pairs {
        progress.set_message(table.label.clone());
        let (columns, stage) = (list(&section.columns), stage(table));
        let create = format!("CREATE TABLE {stage} AS SELECT {columns} FROM {} WITH NO DATA", table.name);
        work.batch_execute(&create).await?;
        let sink = work.copy_in(&format!("COPY {stage} FROM STDIN")).await?;
        let copied = reader.copy_table(sink, progress).await;
        copied.context(|| format!("cannot read the rows of {}", table.label))?;
    }
    Ok(())
}

type Pair<'a> = (&'a Section, &'a Table);

fn stage(table: &Table) -> String {
    format!("pg_temp.landlord_stage_{}", table.oid)
}

/// Finds each section's table. Names in SQL then come from the database, never from the file.
fn pair<'a>(manifest: &'a Manifest, footprint: &'a Footprint) -> Result<Vec<Pair<'a>>> {
    let find = |section: &'a Section| {
        let label = &section.table;
        let Some(table) = footprint.tables().find(|table| table.label == *label) else {
            refuse!("the destination has no tenant table {label}; run your migrations there first");
        };
        match section.columns.iter().find(|column| !table.columns.contains(column)) {
            Some(column) => refuse!("{label} has no column {column} at the destination"),
            None => Ok((section, table)),
        }
    };
    manifest.tables.iter().map(find).collect()
}

/// The rows have been through their triggers once already, so none fires.
async fn insert(work: &mut Transaction<'_>, footprint: &Footprint, pairs: &[Pair<'_>]) -> Result<()> {
    let filled: Vec<_> = pairs.iter().filter(|(section, _)| section.rows > 0).collect();
    for group in &footprint.groups {
        let members = filled.iter().filter(|(_, table)| group.iter().any(|member| member.oid == table.oid));
        let (oids, steps): (Vec<_>, Vec<_>) = members
            .map(|(section, table)| {
                let (name, columns, stage) = (&table.name, list(&section.columns), stage(table));
                let insert = format!("INSERT INTO {name} ({columns}) OVERRIDING SYSTEM VALUE TABLE {stage}");
                (table.oid, format!("step{} AS ({insert})", table.oid))
            })
            .unzip();
        if steps.is_empty() {
            continue;
        }
        let suppression = Suppression::plan(work, &oids, Suppress::Inserts).await?;
        suppression.begin(work).await?;
        // One statement for a group, at whose end their foreign keys are checked.
        let inserted = work.batch_execute(&format!("WITH {} SELECT", steps.join(", "))).await;
        inserted.context(|| format!("cannot insert into {}", group[0].label))?;
        suppression.end(work).await?;
        if suppression.as_replica {
            let rows = group.iter().map(|table| (table.oid, table.filter.clone())).collect();
            footprint.ensure_parents(work, &rows).await?;
        }
    }
    Ok(())
}

/// Every row in the file must have arrived unchanged, and be this tenant's.
async fn verify(work: &Transaction<'_>, pairs: &[Pair<'_>]) -> Result<()> {
    for (section, table) in pairs {
        let staged: i64 =
            work.query_one(&format!("SELECT count(*) FROM {}", stage(table)), &[]).await?.get(0);
        if staged.unsigned_abs() != section.rows {
            refuse!("the file has {staged} rows of {}, but lists {}", table.label, section.rows);
        }
    }
    match first_difference(work, pairs).await? {
        Some(label) => refuse!(
            "the rows of {label} differ from those exported, so nothing was changed. Either the file was \
             edited, or a column has another type"
        ),
        None => Ok(()),
    }
}

async fn first_difference<'a>(work: &Transaction<'_>, pairs: &[Pair<'a>]) -> Result<Option<&'a str>> {
    for (section, table) in pairs {
        if Section::measure(work, table, &section.columns).await? != **section {
            return Ok(Some(&table.label));
        }
    }
    Ok(None)
}
