//! Deleting a tenant's rows, children before parents, in batches that hold no lock for long.

use indicatif::ProgressBar;
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::GenericClient;
use tokio_postgres::types::Oid;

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
        // Each sweep bares another generation of a table that refers to itself.
        while sweep(client, table, &unreferenced(table, group, footprint), progress).await? >= BATCH {}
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

/// Deletes the tenant's rows that also meet `condition`, and returns how many. They are listed once, since
/// a fresh search for each batch would wade through all the rows deleted before it.
async fn sweep(
    client: &impl GenericClient,
    table: &Table,
    condition: &str,
    progress: &ProgressBar,
) -> Result<u64> {
    let (only, filter) = (table.only(), &table.filter);
    let list = format!(
        "DECLARE landlord_purge NO SCROLL CURSOR WITH HOLD FOR
         SELECT tableoid, ctid::text FROM {only} parent WHERE ({filter}){condition}"
    );
    // The ctid alone lets the planner go straight to the rows, and the pair tells partitions apart. The
    // filter is there because another tenant's row may have taken a listed place since.
    let delete = format!(
        "DELETE FROM {only} WHERE ctid = ANY ($2::text[]::tid[]) AND ({filter})
         AND (tableoid, ctid) IN (SELECT * FROM unnest($1::oid[], $2::text[]::tid[]))"
    );
    client.batch_execute(&list).await?;
    let mut total = 0;
    loop {
        let rows = client.query(&format!("FETCH {BATCH} FROM landlord_purge"), &[]).await?;
        if rows.is_empty() {
            client.batch_execute("CLOSE landlord_purge").await?;
            return Ok(total);
        }
        let (parts, places): (Vec<Oid>, Vec<&str>) =
            rows.iter().map(|row| (row.get::<_, Oid>(0), row.get::<_, &str>(1))).unzip();
        let deleted = client.execute(&delete, &[&parts, &places]).await?;
        progress.inc(deleted);
        total += deleted;
    }
}

/// Conditions that hold for a row to which no other row of the group refers.
fn unreferenced(table: &Table, group: &[Table], footprint: &Footprint) -> String {
    let mut conditions = String::new();
    for link in footprint.links.iter().filter(|link| link.parent == table.oid) {
        let Some(child) = group.iter().find(|child| child.oid == link.child) else { continue };
        let pairs = link.child_columns.iter().zip(&link.parent_columns);
        let pairs: Vec<_> = pairs
            .map(|(from, to)| format!("child.{} = parent.{}", escape_identifier(from), escape_identifier(to)))
            .collect();
        conditions +=
            &format!(" AND NOT EXISTS (SELECT FROM {} child WHERE {})", child.only(), pairs.join(" AND "));
    }
    conditions
}
