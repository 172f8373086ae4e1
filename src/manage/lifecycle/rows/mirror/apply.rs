//! Changing the destination's rows to the staged ones, with its foreign keys and unique indexes in force.
//!
//! It is one statement, so foreign keys are checked only when all tables have changed. A changed row is deleted and
//! inserted again, which lets rows swap unique values. Only where that would set off a foreign key's action is the row
//! updated in place. If such rows conflict, they are first *displaced*: deleted with all that refers to them, and staged.

use std::collections::{BTreeMap, BTreeSet};

use tokio_postgres::Transaction;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Oid;

use super::Layout;
use super::layout::{Pair, counted};
use crate::manage::lifecycle::error::{Error, Result};
use crate::manage::lifecycle::rows::change_log::fields;
use crate::manage::lifecycle::rows::footprint::Footprint;
use crate::manage::lifecycle::rows::table::{Selection, Table, list};
use crate::manage::lifecycle::rows::triggers::{Suppress, Suppression};

const DISPLACED: &str = "pg_temp.landlord_displaced";
pub(super) const CREATE_DISPLACED: &str = "CREATE TABLE pg_temp.landlord_displaced (relation oid, part oid, place tid, PRIMARY KEY (relation, part, place))";

/// What is in one table's stages: the keys that have changed, and the rows that the tenant now has for them.
#[derive(Clone, Copy)]
pub(super) struct Staged<'a> {
    pub(super) pair: &'a Pair,
    pub(super) keys: u64,
    pub(super) rows: u64,
}

impl Staged<'_> {
    /// A condition for the tenant's rows that have these keys.
    pub(super) fn condition(&self) -> String {
        let Pair { to, key, .. } = self.pair;
        match key {
            Some(key) => {
                format!("({}) AND {}", to.filter, key.is_in(to, &self.pair.staged_keys(), self.keys))
            }
            None => to.filter.clone(),
        }
    }

    /// The statement that empties the stages. TRUNCATE takes longer than deleting a few rows, but frees their space.
    pub(super) fn clear(&self) -> String {
        const FEW: u64 = 1000;
        let clear = |stage: String, rows| match rows {
            0 => String::new(),
            1..FEW => format!("DELETE FROM {stage};"),
            _ => format!("TRUNCATE {stage};"),
        };
        clear(self.pair.staged_keys(), self.keys) + &clear(self.pair.staged_rows(), self.rows)
    }

    /// Its part of the statement, and an expression for by how many rows that grows the table. Each step reads the
    /// one before, which makes PostgreSQL run them in order.
    fn steps(&self) -> (String, String) {
        let Pair { from, to, key, is_updated_in_place, .. } = self.pair;
        let (oid, stage) = (to.oid, self.pair.staged_rows());
        let (row, staged) = (format!("t{oid}"), counted(&stage, self.rows));
        let after = |step: &str| format!("(SELECT count(*) FROM {step}{oid}) >= 0");
        let mut gone = if key.is_some() { self.condition() } else { "false".to_owned() };
        let (mut update, mut new) = ("SELECT".to_owned(), "true".to_owned());
        if let Some(key) = key.as_ref().filter(|_| *is_updated_in_place) {
            gone += &format!(" AND NOT {}", key.is_in(to, &stage, self.rows));
            let is_same = key.join(&row, "staged");
            new = format!("NOT EXISTS (SELECT FROM {} AND {is_same})", to.tenant_rows());
            let settable: Vec<_> =
                from.columns.iter().filter(|it| !key.identities.contains(it)).cloned().collect();
            if !settable.is_empty() {
                update = format!(
                    "UPDATE {} SET ({}) = ROW({}) FROM {staged} staged WHERE ({}) AND {is_same} AND {} RETURNING 1",
                    to.all_rows(),
                    list(&settable),
                    fields("staged", &settable),
                    to.filter,
                    after("deleted")
                );
            }
        }
        let insert = match self.rows {
            0 => "SELECT WHERE false".to_owned(),
            _ => format!(
                "{} SELECT * FROM {staged} staged WHERE {new} AND {} AND {} RETURNING 1",
                self.pair.insert(),
                after("deleted"),
                after("updated")
            ),
        };
        let delete = format!("DELETE FROM {} RETURNING 1", to.rows_where(&gone));
        (
            format!("deleted{oid} AS ({delete}), updated{oid} AS ({update}), inserted{oid} AS ({insert})"),
            format!("(SELECT count(*) FROM inserted{oid}) - (SELECT count(*) FROM deleted{oid})"),
        )
    }

    /// A condition for the rows that stay, and whose unique values change.
    fn changes_unique_value(&self) -> Option<String> {
        let (Pair { to, key, unique_columns, .. }, row) = (self.pair, format!("t{}", self.pair.to.oid));
        let differs = format!(
            "ROW({})::text <> ROW({})::text",
            fields(&row, unique_columns),
            fields("staged", unique_columns)
        );
        let key = key.as_ref().filter(|_| self.pair.is_updated_in_place)?;
        let staged = counted(&self.pair.staged_rows(), self.rows);
        Some(format!(
            "({}) AND EXISTS (SELECT FROM {staged} staged WHERE {} AND {differs})",
            to.filter,
            key.join(&row, "staged")
        ))
    }

    /// Conditions for the rows whose referenced values pass to another row, whose children a key's action would hit.
    fn hands_over_children(&self, there: &Footprint) -> Vec<String> {
        let (Pair { from, to, key, .. }, row) = (self.pair, format!("t{}", self.pair.to.oid));
        let Some(key) = key.as_ref().filter(|_| self.rows > 0) else { return Vec::new() };
        let staged = counted(&self.pair.staged_rows(), self.rows);
        let incoming = there.foreign_keys.iter().filter(|fk| {
            fk.parent == to.oid
                && self.pair.is_updated_in_place
                && !key.columns.iter().all(|column| fk.parent_columns.contains(column))
                && fk.parent_columns.iter().all(|column| from.columns.contains(column))
        });
        let condition = |columns: &[String]| {
            let is_taken = format!("({}) = ({})", fields(&row, columns), fields("staged", columns));
            let by_another = format!(
                "SELECT FROM {staged} staged WHERE {is_taken} AND NOT ({})",
                key.join(&row, "staged")
            );
            format!("{} AND EXISTS ({by_another})", self.condition())
        };
        incoming.map(|fk| condition(&fk.parent_columns)).collect()
    }
}

/// Returns by how many rows each table has grown.
pub(super) async fn apply(
    work: &mut Transaction<'_>,
    layout: &Layout,
    changed: &[Staged<'_>],
) -> Result<Vec<i64>> {
    let there = &layout.there.footprint;
    let mut conflicts = Vec::new();
    for staged in changed {
        conflicts.extend(staged.hands_over_children(there).into_iter().map(|it| (staged.pair, it)));
    }
    let mut attempt = work.transaction().await?;
    match displace_and_write(&mut attempt, layout, changed, &conflicts).await {
        Err(Error::Database(error))
            if [Some(&SqlState::UNIQUE_VIOLATION), Some(&SqlState::EXCLUSION_VIOLATION)]
                .contains(&error.code()) =>
        {
            attempt.rollback().await?;
        }
        written => {
            let growth = written?;
            attempt.commit().await?;
            return Ok(growth);
        }
    }
    conflicts.extend(changed.iter().filter_map(|staged| Some((staged.pair, staged.changes_unique_value()?))));
    displace_and_write(work, layout, changed, &conflicts).await
}

async fn displace_and_write(
    work: &mut Transaction<'_>,
    layout: &Layout,
    changed: &[Staged<'_>],
    conflicts: &[(&Pair, String)],
) -> Result<Vec<i64>> {
    let mut staged = changed.to_vec();
    let displaced = displace(work, layout, &mut staged, conflicts).await?;
    let growth = write(work, &layout.there.footprint, &staged).await?;
    let clear: String = staged[changed.len()..].iter().map(Staged::clear).collect();
    let restaged = changed.iter().zip(&staged).filter(|(before, now)| before.rows == 0 && now.rows > 0);
    let clear = restaged.fold(clear, |sql, (_, now)| sql + &Staged { keys: 0, ..*now }.clear());
    if !clear.is_empty() {
        work.batch_execute(&clear).await?;
    }
    let lost = |staged: &Staged<'_>| displaced.get(&staged.pair.to.oid).copied().unwrap_or(0);
    Ok(changed
        .iter()
        .zip(growth)
        .map(|(staged, growth)| growth.saturating_sub_unsigned(lost(staged)))
        .collect())
}

async fn write(work: &mut Transaction<'_>, there: &Footprint, staged: &[Staged<'_>]) -> Result<Vec<i64>> {
    if staged.is_empty() {
        return Ok(Vec::new());
    }
    let oids: Vec<_> = staged.iter().map(|staged| staged.pair.to.oid).collect();
    // Updating a referenced column sets off an action whatever the key does on a deletion.
    let children = there
        .foreign_keys
        .iter()
        .filter(|fk| staged.iter().any(|it| it.pair.to.oid == fk.parent && it.pair.is_updated_in_place));
    let reached: Vec<_> = children.map(|fk| fk.child).chain(oids).collect();
    let suppression = Suppression::plan(work, &reached, Suppress::Writes).await?;
    let (steps, growth): (Vec<_>, Vec<_>) = staged.iter().map(Staged::steps).unzip();
    suppression.begin(work).await?;
    let row = work
        .query_one(&format!("WITH {} SELECT ARRAY[{}]", steps.join(", "), growth.join(", ")), &[])
        .await?;
    suppression.end(work).await?;
    if suppression.as_replica {
        let written: Selection =
            staged.iter().map(|staged| (staged.pair.to.oid, staged.condition())).collect();
        there.ensure_parents(&*work, &written).await?;
    }
    Ok(row.get(0))
}

/// Deletes the rows that meet the `conflicts`, and all that refer to them. Those that this round does not change are
/// added to the stages, and so come back. Returns how many rows each table has lost.
async fn displace<'a>(
    work: &mut Transaction<'_>,
    layout: &'a Layout,
    staged: &mut Vec<Staged<'a>>,
    conflicts: &[(&Pair, String)],
) -> Result<BTreeMap<Oid, u64>> {
    let displaced = mark(work, layout, conflicts).await?;
    let mut rows = Vec::new();
    for &oid in displaced.keys() {
        let Some(pair) = layout.pair_there(oid) else { continue };
        let at = staged.iter().position(|staged| staged.pair.to.oid == oid).unwrap_or(staged.len());
        if at == staged.len() {
            staged.push(Staged { pair, keys: 0, rows: 0 });
        }
        let unchanged = format!("{} AND NOT ({})", is_displaced(oid), staged[at].condition());
        let (stage, columns) = (pair.staged_rows(), pair.columns());
        let keep = format!("INSERT INTO {stage} SELECT {columns} FROM {}", pair.to.rows_where(&unchanged));
        staged[at].rows += work.execute(&keep, &[]).await?;
        rows.push((&pair.to, is_displaced(oid)));
    }
    if !rows.is_empty() {
        delete(work, &layout.there.footprint, &rows).await?;
        work.batch_execute(&format!("TRUNCATE {DISPLACED}")).await?;
    }
    Ok(displaced)
}

/// Lists the rows to displace, and returns how many each table has.
async fn mark(
    work: &Transaction<'_>,
    layout: &Layout,
    conflicts: &[(&Pair, String)],
) -> Result<BTreeMap<Oid, u64>> {
    let (mut open, mut counts) = (conflicts.to_vec(), BTreeMap::new());
    while !open.is_empty() {
        let mut grown = BTreeSet::new();
        for (Pair { to, .. }, condition) in &open {
            let rows = to.rows_where(condition);
            let mark = format!(
                "INSERT INTO {DISPLACED} SELECT {}, tableoid, ctid FROM {rows} ON CONFLICT DO NOTHING",
                to.oid
            );
            let count = work.execute(&mark, &[]).await?;
            if count > 0 {
                *counts.entry(to.oid).or_default() += count;
                grown.insert(to.oid);
            }
        }
        open.clear();
        for fk in layout.there.footprint.foreign_keys.iter().filter(|fk| grown.contains(&fk.parent)) {
            if let Some((child, parent)) = layout.pair_there(fk.child).zip(layout.pair_there(fk.parent)) {
                let parents = parent.to.rows_where(&is_displaced(fk.parent));
                open.push((child, format!("({}) AND {}", child.to.filter, fk.refers_to(&parents))));
            }
        }
    }
    Ok(counts)
}

/// The ctid alone lets the planner go straight to the rows, and the pair tells partitions apart.
fn is_displaced(table: Oid) -> String {
    format!(
        "t{table}.ctid = ANY (ARRAY(SELECT place FROM {DISPLACED} WHERE relation = {table}))
         AND (t{table}.tableoid, t{table}.ctid) IN (SELECT part, place FROM {DISPLACED} WHERE relation = {table})"
    )
}

/// Deletes the rows of each table that meet its condition, in one statement.
pub(super) async fn delete(
    work: &mut Transaction<'_>,
    there: &Footprint,
    rows: &[(&Table, String)],
) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let step = |(table, condition): &(&Table, String)| {
        (table.oid, format!("step{} AS (DELETE FROM {})", table.oid, table.rows_where(condition)))
    };
    let (oids, steps): (Vec<_>, Vec<_>) = rows.iter().map(step).unzip();
    let suppression = Suppression::plan(work, &there.reached_from(&oids), Suppress::Deletes).await?;
    suppression.begin(work).await?;
    work.batch_execute(&format!("WITH {} SELECT", steps.join(", "))).await?;
    suppression.end(work).await
}
