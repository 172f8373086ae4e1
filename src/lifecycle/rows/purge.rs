//! Deleting a tenant's rows, children before parents, in batches that hold no lock for long.

use indicatif::ProgressBar;
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::GenericClient;

use super::footprint::{Footprint, Table, exists};
use crate::lifecycle::error::{Context, Result, refuse};

const BATCH: u64 = 1000;

/// An audit trigger may answer each deletion with a new row, so one pass is not always enough.
const PASSES: usize = 3;

/// Outside a transaction each batch commits on its own, and a repeat carries on with what is left.
pub(crate) async fn purge(
    client: &impl GenericClient,
    footprint: &Footprint,
    progress: &ProgressBar,
) -> Result<()> {
    footprint.ensure_self_contained(client).await?;
    for _ in 0..PASSES {
        for group in footprint.groups.iter().rev() {
            let label = &group[0].label;
            progress.set_message(label.clone());
            let purged = purge_group(client, footprint, group, progress).await;
            purged.context(|| format!("cannot delete from {label}"))?;
        }
        if first_with_rows(client, footprint).await?.is_none() {
            return Ok(());
        }
    }
    match first_with_rows(client, footprint).await? {
        Some(label) => refuse!("{label} still has rows of the tenant: something keeps or keeps writing them"),
        None => Ok(()),
    }
}

async fn first_with_rows<'a>(
    client: &impl GenericClient,
    footprint: &'a Footprint,
) -> Result<Option<&'a str>> {
    for table in footprint.tables() {
        if exists(client, &table.tenant_rows()).await? {
            return Ok(Some(&table.label));
        }
    }
    Ok(None)
}

async fn purge_group(
    client: &impl GenericClient,
    footprint: &Footprint,
    group: &[Table],
    progress: &ProgressBar,
) -> Result<()> {
    for table in group {
        let batch = batch_sql(table, group, footprint);
        loop {
            let deleted = client.execute(&batch, &[]).await?;
            progress.inc(deleted);
            if deleted < BATCH {
                break;
            }
        }
    }
    // What is left refers to itself, and can only go all at once.
    let (mut steps, mut counts) = (Vec::new(), Vec::new());
    for (place, table) in group.iter().enumerate() {
        steps.push(format!("step{place} AS (DELETE FROM {} RETURNING 1)", table.tenant_rows()));
        counts.push(format!("(SELECT count(*) FROM step{place})"));
    }
    let rest =
        client.query_one(&format!("WITH {} SELECT {}", steps.join(", "), counts.join(" + ")), &[]).await?;
    progress.inc(rest.get::<_, i64>(0).unsigned_abs());
    Ok(())
}

/// Deletes one batch of the rows to which no other row of the group refers.
fn batch_sql(table: &Table, group: &[Table], footprint: &Footprint) -> String {
    let mut unreferenced = String::new();
    for link in footprint.links.iter().filter(|link| link.parent == table.oid) {
        let Some(child) = group.iter().find(|child| child.oid == link.child) else { continue };
        let pairs = link.child_columns.iter().zip(&link.parent_columns);
        let pairs: Vec<_> = pairs
            .map(|(from, to)| format!("child.{} = parent.{}", escape_identifier(from), escape_identifier(to)))
            .collect();
        unreferenced +=
            &format!(" AND NOT EXISTS (SELECT FROM {} child WHERE {})", child.only(), pairs.join(" AND "));
    }
    // The ctid alone lets the planner go straight to the rows; the pair tells partitions apart.
    format!(
        "WITH batch (part, place) AS MATERIALIZED
             (SELECT tableoid, ctid FROM {only} parent WHERE ({filter}){unreferenced} LIMIT {BATCH})
         DELETE FROM {only}
         WHERE ctid = ANY (ARRAY(SELECT place FROM batch)) AND (tableoid, ctid) IN (TABLE batch)",
        only = table.only(),
        filter = table.filter,
    )
}
