//! Deleting a tenant's data, children before parents, in batches that hold no lock for long.

use std::time::Instant;

use indicatif::ProgressBar;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::Oid;
use tokio_postgres::{Client, GenericClient};

use super::footprint::Footprint;
use super::table::{ForeignKey, Table, exists};
use super::triggers::{Suppress, Suppression};
use super::{large_objects, throttle, views};
use crate::manage::lifecycle::error::{Context, Result, refuse};

const BATCH: u64 = 1000;
/// How many rows are listed at a time, at about 20 bytes each.
const SWEEP: u64 = 1000 * BATCH;

/// Why rows are deleted, which decides whether the application's triggers hear of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Removal {
    /// The tenant is being deleted, so triggers fire.
    ForGood,
    /// The data lives on elsewhere, so a trigger that queued a file for deletion would do harm. Nobody waits
    /// for it, so it is throttled.
    OfCopy,
    /// Other rows are about to take their place, in the same transaction. No trigger fires.
    Replaced,
}

/// Each batch commits on its own, and a repeat carries on with what is left.
pub(crate) async fn purge(
    client: &mut Client,
    footprint: &Footprint,
    removal: Removal,
    progress: &ProgressBar,
) -> Result<()> {
    footprint.ensure_self_contained(client).await?;
    // Large objects go first, because only the rows say which are the tenant's.
    large_objects::unlink(&footprint.scope, large_objects::exclusive(client, footprint).await?).await?;
    purge_rows(client, footprint, removal, progress).await?;
    views::empty(client, footprint).await
}

pub(super) async fn purge_rows(
    client: &mut impl GenericClient,
    footprint: &Footprint,
    removal: Removal,
    progress: &ProgressBar,
) -> Result<()> {
    let first = match removal {
        Removal::ForGood => Suppress::Blockers,
        Removal::OfCopy | Removal::Replaced => Suppress::Deletes,
    };
    let mut left = String::new();
    // A trigger may keep a row, or answer its deletion with a new one. The second pass takes those.
    for suppress in [first, Suppress::Deletes] {
        for group in footprint.groups.iter().rev() {
            let label = &group[0].label;
            progress.set_message(label.clone());
            let purged = async {
                Purge::plan(client, footprint, group, (removal, suppress), progress).await?.run(client).await
            };
            purged.await.context(|| format!("cannot delete from {label}"))?;
        }
        let counts = footprint.counts(client).await?;
        let Some((label, _)) = counts.into_iter().find(|(_, rows)| *rows > 0) else { return Ok(()) };
        left = label;
    }
    refuse!("{left} still has rows of the tenant: something keeps writing them")
}

async fn has_rows(client: &impl GenericClient, tables: &[Table]) -> Result<bool> {
    for table in tables {
        if exists(client, &table.tenant_rows()).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The deletion from one group of tables.
struct Purge<'a> {
    footprint: &'a Footprint,
    group: &'a [Table],
    /// The keys by which somebody else's row could refer to one in the group.
    crossing: Vec<&'a ForeignKey>,
    removal: Removal,
    suppression: Suppression,
    progress: &'a ProgressBar,
}

impl<'a> Purge<'a> {
    async fn plan(
        client: &mut impl GenericClient,
        footprint: &'a Footprint,
        group: &'a [Table],
        (removal, suppress): (Removal, Suppress),
        progress: &'a ProgressBar,
    ) -> Result<Self> {
        let tables: Vec<Oid> = group.iter().map(|table| table.oid).collect();
        let suppression = Suppression::plan(client, &footprint.reached_from(&tables), suppress).await?;
        let incoming = footprint.foreign_keys.iter().filter(|fk| tables.contains(&fk.parent));
        let crossing = incoming.filter(|fk| footprint.may_cross(fk)).collect();
        Ok(Self { footprint, group, crossing, removal, suppression, progress })
    }

    async fn run(&self, client: &mut impl GenericClient) -> Result<()> {
        for table in self.group {
            // In a table that refers to itself, each pass deletes the leaves and so makes new ones.
            while self.sweep(client, table).await? >= BATCH {}
        }
        // The remaining rows form cycles, and must be deleted in one statement.
        if self.is_circle() && has_rows(client, self.group).await? {
            let rest: Vec<_> = self.group.iter().map(|table| (table, table.tenant_rows())).collect();
            self.delete(client, &rest).await?;
        }
        Ok(())
    }

    fn is_circle(&self) -> bool {
        self.group.iter().any(|table| !self.unreferenced(table).is_empty())
    }

    /// Deletes the tenant's rows to which no other row of the group refers, and returns how many. They are
    /// listed ahead, since a fresh search for each batch would scan all the rows deleted before it.
    async fn sweep(&self, client: &mut impl GenericClient, table: &Table) -> Result<u64> {
        let (rows, condition) = (table.tenant_rows(), self.unreferenced(table));
        let list = format!(
            "SELECT array_agg(part)::text, array_agg(place)::text
             FROM (SELECT tableoid, ctid, (row_number() OVER () - 1) / {BATCH}
                   FROM {rows}{condition} LIMIT {SWEEP}) AS listed (part, place, batch)
             GROUP BY batch ORDER BY batch"
        );
        let mut total = 0;
        for listed in client.query(&list, &[]).await? {
            let (parts, places) = (escape_literal(listed.get(0)), escape_literal(listed.get(1)));
            // The ctid alone lets the planner go straight to the rows, and the pair tells partitions apart. The
            // filter is there because another tenant's row may have taken a listed place since.
            let batch = format!(
                "{rows} AND ctid = ANY ({places}::tid[])
                 AND (tableoid, ctid) IN (SELECT * FROM unnest({parts}::oid[], {places}::tid[]))"
            );
            let began = Instant::now();
            total += self.delete(client, &[(table, batch)]).await?;
            if self.removal == Removal::OfCopy {
                throttle::rest(began).await;
            }
        }
        Ok(total)
    }

    /// Deletes these rows of these tables in one statement, and returns how many.
    async fn delete(&self, client: &mut impl GenericClient, batch: &[(&Table, String)]) -> Result<u64> {
        let mut work = client.transaction().await?;
        let (mut steps, mut counts) = (Vec::new(), Vec::new());
        for (table, rows) in batch {
            // Others may have come to refer to the rows since the first check. Once they are locked, none can.
            let foreign_keys: Vec<_> = self.crossing.iter().filter(|fk| fk.parent == table.oid).collect();
            if !foreign_keys.is_empty() {
                work.batch_execute(&format!("SELECT count(*) FROM (SELECT FROM {rows} FOR UPDATE) locked"))
                    .await?;
            }
            for fk in foreign_keys {
                self.footprint.ensure_unreferenced(&work, fk, rows).await?;
            }
            steps.push(format!("step{} AS (DELETE FROM {rows} RETURNING 1)", table.oid));
            counts.push(format!("(SELECT count(*) FROM step{})", table.oid));
        }
        self.suppression.begin(&mut work).await?;
        let deleted =
            work.query_one(&format!("WITH {} SELECT {}", steps.join(", "), counts.join(" + ")), &[]).await?;
        self.suppression.end(&work).await?;
        work.commit().await?;
        let deleted = deleted.get::<_, i64>(0).unsigned_abs();
        self.progress.inc(deleted);
        Ok(deleted)
    }

    /// Conditions that hold for a row to which no other row of the group refers.
    fn unreferenced(&self, table: &Table) -> String {
        let is_inside = |fk: &&ForeignKey| self.group.iter().any(|child| child.oid == fk.child);
        let foreign_keys =
            self.footprint.foreign_keys.iter().filter(|fk| fk.parent == table.oid).filter(is_inside);
        foreign_keys.map(|fk| format!(" AND NOT {}", fk.is_referred_to_by(&fk.child_table))).collect()
    }
}
