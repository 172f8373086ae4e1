//! The first copy: every table with a key, from one snapshot, in small transactions with rests between them.

use std::time::Instant;

use indicatif::ProgressBar;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Oid;
use tokio_postgres::{Client, Transaction};

use super::layout::Pair;
use super::stream::{Limit, RowStream};
use super::{Layout, Mirror, ensure_same};
use crate::manage::lifecycle::error::{Context, Result};
use crate::manage::lifecycle::rows::manifest::Section;
use crate::manage::lifecycle::rows::table::{Selection, Table, list};
use crate::manage::lifecycle::rows::triggers::{Suppress, Suppression};
use crate::manage::lifecycle::rows::{large_objects, throttle};

/// Some tens of milliseconds of work, for which other tenants' writes may have to wait: see [`Suppression`].
const BATCH: Limit = Limit { rows: 4000, bytes: 2 << 20 };

/// With fewer rows than this, a table's statistics are left to autovacuum.
const ANALYZE_FROM: u64 = 1000;

/// The counts and checksums of the bulk copy at the source, for each pair that has a key.
pub(crate) struct Checksums(Vec<Option<Section>>);

impl Mirror {
    pub(crate) async fn copy_bulk(&mut self, progress: &ProgressBar) -> Result<Checksums> {
        let Self { source, target, layout, .. } = self;
        let (here, there) = (&layout.here.footprint, &layout.there.footprint);
        let snapshot = layout.snapshot(source, "").await?;
        let mut sections = Vec::new();
        for (pair, rows) in layout.pairs.iter().zip(&mut self.rows) {
            if pair.key.is_none() {
                sections.push(None);
                continue;
            }
            let section = Section::measure(&snapshot, &pair.from, &pair.from.columns).await?;
            *rows = section.rows;
            progress.inc_length(section.rows);
            sections.push(Some(section));
        }
        let everything = here.everything();
        self.objects.claim(large_objects::named(&snapshot, here, &everything).await?).await?;
        self.positions.follow((&snapshot, here), &everything, &*target).await?;
        for group in &there.groups {
            let is_copied = |at: &usize| self.rows[*at] > 0 && has(group, layout.pairs[*at].to.oid);
            let pairs: Vec<_> =
                (0..layout.pairs.len()).filter(is_copied).map(|at| &layout.pairs[at]).collect();
            if !pairs.is_empty() {
                let copied =
                    async { Loader::new(target, layout, pairs).await?.run(&snapshot, progress).await };
                copied.await.context(|| format!("cannot insert into {}", group[0].label))?;
            }
        }
        snapshot.commit().await?;
        self.objects.copy_new().await?;
        Ok(Checksums(sections))
    }

    /// Reads the bulk copy back, and gives both planners the statistics on which quick rounds depend.
    pub(crate) async fn verify_bulk(
        &mut self,
        Checksums(sections): Checksums,
        progress: &ProgressBar,
    ) -> Result<()> {
        let Self { source, target, layout, .. } = self;
        layout.there.ensure_unchanged(&*target, "destination").await?;
        progress.inc_length(self.rows.iter().sum());
        for (pair, rows) in layout.pairs.iter().zip(&self.rows) {
            if *rows >= ANALYZE_FROM {
                source.batch_execute(&format!("ANALYZE (SKIP_LOCKED) {}", pair.from.name)).await?;
                target.batch_execute(&format!("ANALYZE {}", pair.to.name)).await?;
            }
        }
        let mut copied = Selection::new();
        for (pair, at_source) in layout.pairs.iter().zip(sections) {
            let Some(at_source) = at_source else { continue };
            ensure_same(&at_source, &Section::measure(&*target, &pair.to, &pair.from.columns).await?)?;
            progress.inc(at_source.rows);
            if Suppression::plan(target, &[pair.to.oid], Suppress::Inserts).await?.as_replica {
                copied.insert(pair.to.oid, pair.to.filter.clone());
            }
        }
        // A group is loaded as a replica if any of its tables needs that.
        for group in &layout.there.footprint.groups {
            if group.iter().any(|table| copied.contains_key(&table.oid)) {
                copied.extend(group.iter().map(|table| (table.oid, table.filter.clone())));
            }
        }
        layout.there.footprint.ensure_parents(&*target, &copied).await
    }
}

fn has(group: &[Table], oid: Oid) -> bool {
    group.iter().any(|table| table.oid == oid)
}

/// Fills one group of tables.
///
/// Where rows of the group refer to each other, a batch may lack its parents. It then stays staged, and is tried again
/// with the rows that follow, each time that their number has doubled.
struct Loader<'a> {
    target: &'a mut Client,
    pairs: Vec<&'a Pair>,
    is_circle: bool,
    suppression: Suppression,
    staged: u64,
    /// How many rows must be staged before the next try.
    next_try: u64,
}

impl<'a> Loader<'a> {
    async fn new(target: &'a mut Client, layout: &Layout, pairs: Vec<&'a Pair>) -> Result<Self> {
        let oids: Vec<_> = pairs.iter().map(|pair| pair.to.oid).collect();
        let foreign_keys = &layout.there.footprint.foreign_keys;
        let is_circle = foreign_keys.iter().any(|fk| oids.contains(&fk.child) && oids.contains(&fk.parent));
        let suppression = Suppression::plan(target, &oids, Suppress::Inserts).await?;
        Ok(Self { target, pairs, is_circle, suppression, staged: 0, next_try: 0 })
    }

    async fn run(mut self, snapshot: &Transaction<'_>, progress: &ProgressBar) -> Result<()> {
        for at in 0..self.pairs.len() {
            let pair = self.pairs[at];
            let mut query = format!("SELECT {} FROM {}", pair.columns(), pair.from.tenant_rows());
            // Keys that rise with time put most parents ahead of their children.
            if let Some(key) = pair.key.as_ref().filter(|_| self.is_circle) {
                query += &format!(" ORDER BY {}", list(&key.columns));
            }
            let mut rows = RowStream::open(snapshot, &query).await?;
            while !rows.is_done() {
                let began = Instant::now();
                progress.inc(self.batch(pair, &mut rows, at + 1 == self.pairs.len()).await?);
                throttle::rest(began).await;
            }
        }
        Ok(())
    }

    async fn batch(&mut self, pair: &Pair, rows: &mut RowStream, is_last_table: bool) -> Result<u64> {
        let mut work = self.target.transaction().await?;
        let count = rows.send(&work, &pair.staged_rows(), BATCH).await?;
        self.staged += count;
        let is_last = is_last_table && rows.is_done();
        if is_last || self.staged >= self.next_try {
            let step = |pair: &&Pair| {
                format!("step{} AS ({} TABLE {})", pair.to.oid, pair.insert(), pair.staged_rows())
            };
            let steps = self.pairs.iter().map(step).collect::<Vec<_>>().join(", ");
            let stages = self.pairs.iter().map(|pair| pair.staged_rows()).collect::<Vec<_>>().join(", ");
            let mut attempt = work.transaction().await?;
            self.suppression.begin(&mut attempt).await?;
            // One statement for the group, at whose end its foreign keys are checked.
            let insert = format!("SET CONSTRAINTS ALL IMMEDIATE; WITH {steps} SELECT; TRUNCATE {stages}");
            match attempt.batch_execute(&insert).await {
                Err(error)
                    if self.is_circle
                        && !is_last
                        && error.code() == Some(&SqlState::FOREIGN_KEY_VIOLATION) =>
                {
                    attempt.rollback().await?;
                    self.next_try = 2 * self.staged;
                }
                inserted => {
                    inserted?;
                    self.suppression.end(&attempt).await?;
                    attempt.commit().await?;
                    (self.staged, self.next_try) = (0, 0);
                }
            }
        }
        work.commit().await?;
        Ok(count)
    }
}
