//! One round: the rows whose keys are in the change log are made at the destination what they are at the source.

use std::collections::HashMap;
use std::time::Duration;

use tokio_postgres::Transaction;
use tokio_postgres::types::Oid;

use super::apply::{Staged, apply, delete};
use super::layout::{Pair, counted};
use super::{Layout, Mirror, ensure_same, stream};
use crate::manage::lifecycle::error::{Context, Result};
use crate::manage::lifecycle::rows::change_log::VACATED;
use crate::manage::lifecycle::rows::manifest::Section;
use crate::manage::lifecycle::rows::table::{Selection, list};
use crate::manage::lifecycle::rows::{common, large_objects};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Round {
    /// The logged rows, and the large objects that they are the first to name.
    Quick,
    /// Also all large objects, whose contents can change with no row.
    Thorough,
    /// With the gate closed: also the tables with no key. No statement may take longer than this.
    Last(Duration),
}

/// The entries of one table's log.
#[derive(Clone, Copy, Default)]
struct Entries {
    all: u64,
    vacated: u64,
}

/// A table that this round copies rows of.
struct Change<'a> {
    /// Its index among the layout's pairs.
    at: usize,
    pair: &'a Pair,
    entries: u64,
    /// A condition at the source for the rows that have changed, whoever's they are.
    changed: String,
}

impl Change<'_> {
    /// The same for the tenant's.
    fn condition(&self) -> String {
        format!("({}) AND {}", self.pair.from.filter, self.changed)
    }
}

impl Mirror {
    /// Returns how many entries of the log it has applied.
    pub(crate) async fn round(&mut self, round: Round) -> Result<u64> {
        let Self { source, target, layout, .. } = self;
        let (here, there) = (&layout.here.footprint, &layout.there.footprint);
        let (is_last, settings) = match round {
            Round::Last(limit) => {
                (true, format!("SET LOCAL statement_timeout = {};", limit.as_millis().max(1)))
            }
            Round::Quick | Round::Thorough => (false, String::new()),
        };
        let snapshot = layout.snapshot(source, &settings).await?;
        let changes = layout.changes(&snapshot, is_last).await?;
        let rows: Selection =
            changes.iter().map(|change| (change.pair.from.oid, change.condition())).collect();
        for change in &changes {
            here.ensure_no_orphans(&snapshot, &change.pair.from, &change.changed).await?;
            here.ensure_none_stranded(&snapshot, &change.pair.from, &change.changed).await?;
        }
        if is_last {
            here.ensure_common_is_declared(&snapshot).await?;
        }
        if round == Round::Thorough {
            self.objects.keep_only(large_objects::named(&snapshot, here, &here.everything()).await?).await?;
        } else {
            self.objects.claim(large_objects::named(&snapshot, here, &rows).await?).await?;
        }

        let mut work = target.transaction().await?;
        work.batch_execute(&format!("{settings} SET CONSTRAINTS ALL IMMEDIATE")).await?;
        layout.there.ensure_unchanged(&work, "destination").await?;
        common::ensure_equal(&work, there, &common::referred_to(&snapshot, here, &rows).await?).await?;
        self.positions.follow((&snapshot, here), &rows, &work).await?;
        if self.has_keyless_rows {
            let keyless = layout.pairs.iter().filter(|pair| pair.key.is_none());
            let keyless: Vec<_> = keyless.map(|pair| (&pair.to, pair.to.filter.clone())).collect();
            delete(&mut work, there, &keyless).await?;
        }
        let growth = layout.copy(&snapshot, &mut work, &changes).await?;
        self.has_keyless_rows |= is_last;
        work.commit().await?;
        self.has_keyless_rows = is_last;
        for (change, growth) in changes.iter().zip(growth) {
            let before = if change.pair.key.is_some() { self.rows[change.at] } else { 0 };
            self.rows[change.at] = before.saturating_add_signed(growth);
        }

        match round {
            Round::Quick => self.objects.copy_new().await?,
            Round::Thorough | Round::Last(_) => self.objects.copy_changed().await?,
        }
        let logged = changes.iter().filter(|change| change.entries > 0);
        let clear: String =
            logged.map(|it| format!("DELETE FROM {};", layout.log.of(it.pair.from.oid))).collect();
        snapshot.batch_execute(&clear).await?;
        snapshot.commit().await?;
        Ok(changes.iter().map(|change| change.entries).sum())
    }
}

impl Layout {
    async fn changes(&self, snapshot: &Transaction<'_>, is_last: bool) -> Result<Vec<Change<'_>>> {
        let (mut logs, mut changes) = (self.count_entries(snapshot).await?, Vec::new());
        for (at, pair) in self.pairs.iter().enumerate() {
            let Some(key) = &pair.key else {
                changes.extend(is_last.then(|| Change { at, pair, entries: 0, changed: "true".to_owned() }));
                continue;
            };
            let added = self.log_children(snapshot, pair, &logs).await?;
            let entries = logs.entry(pair.from.oid).or_default();
            *entries = Entries { all: entries.all + added, vacated: entries.vacated + added };
            if entries.all > 0 {
                let changed = key.is_in(&pair.from, &self.log.of(pair.from.oid), entries.all);
                changes.push(Change { at, pair, entries: entries.all, changed });
            }
        }
        Ok(changes)
    }

    async fn count_entries(&self, snapshot: &Transaction<'_>) -> Result<HashMap<Oid, Entries>> {
        /// Planning a UNION takes more than linear time.
        const TABLES_PER_QUERY: usize = 50;
        let logged = self.pairs.iter().filter(|pair| pair.key.is_some()).map(|pair| pair.from.oid);
        let counts: Vec<_> = logged
            .map(|oid| {
                format!(
                    "SELECT {oid}::oid, count(*), count(*) FILTER (WHERE {VACATED}) FROM {}",
                    self.log.of(oid)
                )
            })
            .collect();
        let mut logs = HashMap::new();
        for counts in counts.chunks(TABLES_PER_QUERY) {
            for row in snapshot.query(&counts.join(" UNION ALL "), &[]).await? {
                let count = |column: usize| row.get::<_, i64>(column).unsigned_abs();
                logs.insert(row.get(0), Entries { all: count(1), vacated: count(2) });
            }
        }
        Ok(logs)
    }

    /// A row that is attributed through its parent can come to be the tenant's, or cease to, without being written.
    /// So this logs the children of the parents whose key or owner has changed, and returns how many.
    async fn log_children(
        &self,
        snapshot: &Transaction<'_>,
        pair: &Pair,
        logs: &HashMap<Oid, Entries>,
    ) -> Result<u64> {
        let (mut added, table) = (0, &pair.from);
        for fk in &self.here.footprint.foreign_keys {
            let vacated = logs.get(&fk.parent).map_or(0, |entries| entries.vacated);
            if vacated > 0 && table.through.contains(&fk.oid) {
                let parents = counted(&format!("{} WHERE {VACATED}", self.log.of(fk.parent)), vacated);
                let children = table.rows_where(&fk.refers_to(&format!("{parents} vacated")));
                let (log, columns) = (self.log.of(table.oid), list(pair.logged().columns));
                added += snapshot
                    .execute(&format!("INSERT INTO {log} SELECT {columns}, true FROM {children}"), &[])
                    .await?;
            }
        }
        Ok(added)
    }

    /// Copies and verifies the changed rows. Returns by how many rows each table has grown.
    async fn copy(
        &self,
        snapshot: &Transaction<'_>,
        work: &mut Transaction<'_>,
        changes: &[Change<'_>],
    ) -> Result<Vec<i64>> {
        let (mut staged, mut sections) = (Vec::new(), Vec::new());
        for change in changes {
            let Change { pair, entries, .. } = *change;
            let (from, condition) = (&pair.from, change.condition());
            let section = Section::measure_where(snapshot, from, &from.columns, &condition).await?;
            if let Some(key) = &pair.key {
                let keys = format!("SELECT {} FROM {}", list(&key.columns), self.log.of(from.oid));
                stream::copy(snapshot, &keys, work, &pair.staged_keys()).await?;
            }
            if section.rows > 0 {
                let rows = format!("SELECT {} FROM {}", pair.columns(), from.rows_where(&condition));
                let copied = stream::copy(snapshot, &rows, work, &pair.staged_rows()).await;
                copied.context(|| format!("cannot copy the rows of {}", from.label))?;
            }
            staged.push(Staged { pair, keys: entries, rows: section.rows });
            sections.push(section);
        }
        let growth = apply(work, self, &staged).await?;
        for (staged, at_source) in staged.iter().zip(&sections) {
            let Pair { from, to, .. } = staged.pair;
            ensure_same(
                at_source,
                &Section::measure_where(&*work, to, &from.columns, &staged.condition()).await?,
            )?;
        }
        let stages = staged.iter().map(Staged::clear).collect::<String>();
        work.batch_execute(&stages).await?;
        Ok(growth)
    }
}
