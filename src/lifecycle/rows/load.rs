//! Putting an export's rows into a database in one transaction, which commits only if they verify.

use indicatif::ProgressBar;
use tokio_postgres::{Client, Transaction};

use super::archive::{Archive, Manifest, Section};
use super::footprint::{Footprint, Scope, Table, exists, list};
use super::{purge, sequences};
use crate::lifecycle::error::{Context, Result, refuse};

/// What to do about rows that the tenant already has there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Existing {
    Refuse,
    Replace,
}

/// Does nothing if the rows are already there, so that it can be repeated.
pub(crate) async fn load(
    client: &mut Client,
    scope: &Scope,
    archive: Archive,
    existing: Existing,
    progress: &ProgressBar,
) -> Result<Vec<Section>> {
    let Archive { manifest, mut rows } = archive;
    let mut work = client.transaction().await?;
    let footprint = Footprint::discover(&work, scope).await?;
    let pairs = pair(&manifest, &footprint)?;
    sequences::advance(&work, scope, &manifest.sequences).await?;

    let present: u64 = footprint.counts(&work).await?.iter().map(|(_, rows)| rows).sum();
    let wanted: u64 = manifest.tables.iter().map(|section| section.rows).sum();
    if present > 0 {
        if present == wanted && first_difference(&work, &pairs).await?.is_none() {
            return Ok(manifest.tables);
        }
        if existing == Existing::Refuse {
            refuse!("the tenant already has {present} rows there; pass --replace to delete them first");
        }
        purge(&work, &footprint, &ProgressBar::hidden()).await?;
    }

    progress.inc_length(wanted);
    for (section, table) in &pairs {
        progress.set_message(table.label.clone());
        // COPY FROM is refused under row security, and knows no order among tables.
        let (columns, stage) = (list(&section.columns), stage(table));
        let create = format!("CREATE TABLE {stage} AS SELECT {columns} FROM {} WITH NO DATA", table.name);
        work.batch_execute(&create).await?;
        let sink = work.copy_in(&format!("COPY {stage} FROM STDIN")).await?;
        rows.copy_table(sink, progress)
            .await
            .context(|| format!("cannot read the rows of {}", table.label))?;
    }
    for group in &footprint.groups {
        let inserted = insert(&mut work, &footprint, group, &pairs).await;
        inserted.context(|| format!("cannot insert into {}", group[0].label))?;
    }
    verify(&work, &pairs).await?;
    work.batch_execute("SET CONSTRAINTS ALL IMMEDIATE; DISCARD TEMP").await?;
    work.commit().await?;
    Ok(manifest.tables)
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

/// Fills a group of tables in one statement, at whose end their foreign keys are checked.
async fn insert(
    work: &mut Transaction<'_>,
    footprint: &Footprint,
    group: &[Table],
    pairs: &[Pair<'_>],
) -> Result<()> {
    let members = pairs.iter().filter(|(_, table)| group.iter().any(|member| member.oid == table.oid));
    let steps: Vec<_> = members
        .map(|(section, table)| {
            let (name, columns, stage) = (&table.name, list(&section.columns), stage(table));
            format!(
                "step{} AS (INSERT INTO {name} ({columns}) OVERRIDING SYSTEM VALUE TABLE {stage})",
                table.oid
            )
        })
        .collect();
    if steps.is_empty() {
        return Ok(());
    }
    let muted = group.iter().any(|table| table.insert_triggers) && mute_triggers(work).await?;
    work.batch_execute(&format!("WITH {} SELECT", steps.join(", "))).await?;
    if muted {
        work.batch_execute("SET LOCAL session_replication_role = DEFAULT").await?;
        check_parents(work, footprint, group).await?;
    }
    Ok(())
}

/// The rows have been through their triggers once already. Not every role may switch them off; then
/// they fire, and verification fails if they changed anything.
async fn mute_triggers(work: &mut Transaction<'_>) -> Result<bool> {
    let attempt = work.savepoint("mute").await?;
    let allowed = attempt.batch_execute("SET LOCAL session_replication_role = replica").await.is_ok();
    if allowed {
        attempt.commit().await?
    } else {
        attempt.rollback().await?
    }
    Ok(allowed)
}

/// Muting triggers mutes foreign keys too, so they are checked here.
async fn check_parents(work: &Transaction<'_>, footprint: &Footprint, group: &[Table]) -> Result<()> {
    for link in &footprint.links {
        let Some(child) = group.iter().find(|table| table.oid == link.child) else { continue };
        let (from, to) = (link.child_columns_of("child"), list(&link.parent_columns));
        let orphans = format!(
            "{} child WHERE ({}) AND ({from}) IS NOT NULL
             AND NOT EXISTS (SELECT FROM {} WHERE ({to}) = ({from}))",
            child.only(),
            child.filter,
            link.parent_name
        );
        if exists(work, &orphans).await? {
            refuse!("rows refer to rows that {} lacks (constraint {})", link.parent_name, link.name);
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
             edited, or a column has another type, or a trigger changed them: triggers are switched off \
             only if the role in owner_url may set session_replication_role"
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
