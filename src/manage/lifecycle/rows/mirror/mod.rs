//! A copy of a tenant's rows in another database, made and kept up to date while the tenant writes.
//!
//! The [change log](super::change_log) comes first, then the [`bulk`] copy from one snapshot, and then each [`round`]
//! reads again the rows whose keys were logged. A round is one snapshot at the source and one transaction at the
//! destination, and can be abandoned at any point: until both have committed, its keys stay in the log.

mod apply;
mod bulk;
mod estimate;
mod layout;
mod objects;
mod positions;
mod round;
mod stream;

use std::time::{Duration, Instant};

use tokio_postgres::types::Oid;
use tokio_postgres::{Client, IsolationLevel, Transaction};

pub(crate) use self::estimate::Estimate;
use self::layout::{End, Pair, pair_tables};
use self::objects::Objects;
use self::positions::Positions;
pub(crate) use self::round::Round;
use super::change_log::{ChangeLog, open_gate};
use super::manifest::Section;
use super::scope::Scope;
use super::table::list;
use super::{checks, views};
use crate::manage::lifecycle::error::{Context, Result, refuse};

/// A refresh of materialized views that is this quick may lock out their readers.
const QUICK_REFRESH: Duration = Duration::from_millis(400);

/// What stays the same throughout a move.
struct Layout {
    here: End,
    there: End,
    pairs: Vec<Pair>,
    log: ChangeLog,
}

pub(crate) struct Mirror {
    source: Client,
    target: Client,
    /// Holds the gate's lock, and is free to release it while a round is stuck.
    gate: Client,
    layout: Layout,
    objects: Objects,
    positions: Positions,
    /// How many rows each of the layout's pairs has at the destination.
    rows: Vec<u64>,
    /// Whether a last round, which did not lead to the switch, may have left rows in the tables with no key.
    has_keyless_rows: bool,
    /// How long the tenant's materialized views took to refresh, if it has any.
    refresh_time: Option<Duration>,
}

impl Mirror {
    /// Starts to log changes. The destination must have no rows of the tenant.
    pub(crate) async fn start(
        (mut source, from): (Client, &Scope),
        (target, to): (Client, &Scope),
        gate: Client,
        timeout: Duration,
    ) -> Result<Self> {
        let (mut here, there) = (End::read(&source, from).await?, End::read(&target, to).await?);
        let (at_source, at_target) = ((&source, &here.footprint), (&target, &there.footprint));
        let pairs = pair_tables(at_source, at_target).await?;
        let positions = Positions::new(at_source, at_target).await?;
        here.footprint.unfiltered().prepare(&source).await?;
        there.footprint.unfiltered().prepare(&target).await?;
        create_stages(&target, &pairs).await?;

        let log = ChangeLog::new(from);
        let logged: Vec<_> = pairs.iter().map(Pair::logged).collect();
        log.install(&mut source, from, &logged, timeout).await?;
        here.note_own_changes(&source).await?;
        Ok(Self {
            source,
            target,
            gate,
            objects: Objects::new(from, to),
            positions,
            rows: vec![0; pairs.len()],
            layout: Layout { here, there, pairs, log },
            has_keyless_rows: false,
            refresh_time: None,
        })
    }

    /// Repeats the checks that read all of the tenant's rows, and refreshes its materialized views. The last round can
    /// then look at changed rows alone. Returns how much longer that round may take for what no log covers.
    pub(crate) async fn prepare_hold(&mut self) -> Result<Duration> {
        self.round(Round::Thorough).await?;
        let (here, there) = (&self.layout.here.footprint, &self.layout.there.footprint);
        checks::ensure_movable((&mut self.source, here), (&mut self.target, there)).await?;
        let (began, wanted) = (Instant::now(), views::populated(&self.source, here).await?);
        views::refresh(&self.target, there, &wanted).await?;
        self.refresh_time = (!wanted.is_empty()).then(|| began.elapsed());
        self.layout.there.note_own_changes(&self.target).await?;

        let keyless: Vec<_> = self.layout.pairs.iter().filter(|pair| pair.key.is_none()).collect();
        let mut time = self.objects.time_to_compare().await?;
        for pair in keyless {
            time += estimate::time_to_copy(&self.source, &pair.from).await?;
        }
        Ok(2 * time)
    }

    /// Waits for the tenant's running writes, and makes later ones wait. Returns false if one outlasts `timeout`.
    /// Once this value is dropped they fail, unless the gate has been opened.
    pub(crate) async fn close_gate(&self, timeout: Duration) -> Result<bool> {
        self.layout.log.close_gate(&self.gate, timeout).await
    }

    pub(crate) async fn open_gate(&self) -> Result<()> {
        open_gate(&self.gate, &self.layout.here.footprint.scope).await
    }

    /// The tables with their numbers of rows, parents before children.
    pub(crate) fn tables(&self) -> Vec<(&str, u64)> {
        let rows = |oid| {
            self.layout.pairs.iter().position(|pair| pair.from.oid == oid).map_or(0, |at| self.rows[at])
        };
        self.layout.here.footprint.tables().map(|table| (table.label.as_str(), rows(table.oid))).collect()
    }

    pub(crate) fn large_objects(&self) -> usize {
        self.objects.count()
    }

    /// After the switch: brings the materialized views up to the last rounds, and returns those that it could not.
    pub(crate) async fn finish(self) -> Result<Vec<String>> {
        drop((self.gate, self.source));
        let Some(time) = self.refresh_time else { return Ok(Vec::new()) };
        self.target.batch_execute(&format!("SET lock_timeout = {}", QUICK_REFRESH.as_millis())).await?;
        views::refresh_in_use(&self.target, &self.layout.there.footprint, time < QUICK_REFRESH).await
    }
}

impl Layout {
    /// A transaction at the source that sees the tables as they were when the move began, or an error.
    async fn snapshot<'a>(&self, source: &'a mut Client, settings: &str) -> Result<Transaction<'a>> {
        let snapshot =
            source.build_transaction().isolation_level(IsolationLevel::RepeatableRead).start().await?;
        let locked =
            snapshot.batch_execute(&format!("{settings} {}", self.here.footprint.share_locks())).await;
        locked.context(|| "cannot read the source, where DDL may be changing the tables".to_owned())?;
        self.here.ensure_unchanged(&snapshot, "source").await?;
        Ok(snapshot)
    }

    /// The pair of a table at the destination.
    fn pair_there(&self, table: Oid) -> Option<&Pair> {
        self.pairs.iter().find(|pair| pair.to.oid == table)
    }
}

/// COPY FROM is refused under row security, and knows no order among tables, so it fills temporary ones.
async fn create_stages(target: &Client, pairs: &[Pair]) -> Result<()> {
    target.batch_execute(apply::CREATE_DISPLACED).await?;
    for pair in pairs {
        let create = |stage: String, columns: String| {
            format!("CREATE TABLE {stage} AS SELECT {columns} FROM {} WITH NO DATA;", pair.to.name)
        };
        let keys = pair.key.as_ref().map(|key| create(pair.staged_keys(), list(&key.columns)));
        target
            .batch_execute(&(create(pair.staged_rows(), pair.columns()) + &keys.unwrap_or_default()))
            .await?;
    }
    Ok(())
}

fn ensure_same(at_source: &Section, at_target: &Section) -> Result<()> {
    if at_source != at_target {
        refuse!(
            "the copy of {} differs from the source ({} rows for {}). Either something else wrote to it, or a column \
             has another type there",
            at_source.table,
            at_target.rows,
            at_source.rows
        );
    }
    Ok(())
}
