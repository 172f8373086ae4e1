//! How far a move is: on the terminal, and in the catalog, where `tenant moves` reads it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use super::error::Result;
use super::inspect::describe;
use super::tenant_lock::Plan;
use crate::catalog::{self, Survey, Wanted};
use crate::config::Config;

pub(super) const COLUMNS: [&str; 8] =
    ["name", "to", "step", "rows", "total_rows", "rows_per_second", "lag_seconds", "seconds_left"];

pub(super) struct Progress {
    bar: ProgressBar,
    /// When the snapshot was taken that the destination has, or is being given.
    as_of: Mutex<Option<Instant>>,
}

/// The progress at one moment. Rows are those of this step; while catching up, they are changes.
#[derive(Serialize, Deserialize)]
pub(super) struct Reading {
    step: String,
    rows: u64,
    total_rows: u64,
    rows_per_second: u64,
    /// How far the destination is behind the source.
    lag: Duration,
    /// Of this step.
    left: Duration,
}

impl Progress {
    pub(super) fn new(bar: ProgressBar) -> Self {
        Self { bar, as_of: Mutex::new(None) }
    }

    /// Starts a step with a count of its own.
    pub(super) fn begin(&self, step: &'static str) -> &ProgressBar {
        self.bar.reset();
        self.bar.set_length(0);
        self.go_on_to(step);
        &self.bar
    }

    pub(super) fn go_on_to(&self, step: &'static str) {
        self.bar.set_prefix(step);
    }

    pub(super) fn copied(&self, as_of: Instant, rows: u64) {
        *self.as_of.lock() = Some(as_of);
        self.bar.inc_length(rows);
        self.bar.inc(rows);
    }

    /// Also brings the terminal up to date.
    pub(super) fn read(&self) -> Reading {
        let Self { bar, as_of } = self;
        let reading = Reading {
            step: bar.prefix(),
            rows: bar.position(),
            total_rows: bar.length().unwrap_or(0),
            rows_per_second: bar.per_sec() as u64,
            lag: as_of.lock().map_or(Duration::ZERO, |at| at.elapsed()),
            left: bar.eta(),
        };
        let (rate, left) = (HumanCount(reading.rows_per_second), HumanDuration(reading.left));
        bar.set_message(format!("{rate}/s, lag {:.1} s, {left} left", reading.lag.as_secs_f64()));
        reading
    }
}

/// `tenant moves`: a row for each move that runs, or has left something to do.
pub(super) async fn moves(config: &Arc<Config>) -> Result<Vec<Vec<String>>> {
    const MOVES: &str = "
        SELECT tenant, plan, plan -> 'progress',
               coalesce((plan ->> 'heard_at')::timestamptz, started_at) > now() - interval '5 seconds'
        FROM landlord_catalog.operations WHERE plan ->> 'step' IN ('move', 'clear') ORDER BY tenant";
    let client = catalog::connect(config).await?;
    let mut moves = Vec::new();
    for row in client.query(MOVES, &[]).await? {
        let name: &str = row.get(0);
        let survey = Survey::on(&client, config, Wanted::Tenant(name)).await?;
        let Some(tenant) = survey.directory.tenant(name) else { continue };
        let reading = row.try_get::<_, Option<Json<Reading>>>(2)?.map(|reading| reading.0);
        let (to, cells) = match (row.try_get::<_, Json<Plan>>(1)?.0, reading) {
            (Plan::Move { to, .. }, _) if !row.get::<_, bool>(3) => (Some(to), vec!["stopped".to_owned()]),
            (Plan::Move { to, .. }, Some(reading)) => (Some(to), reading.cells()),
            (Plan::Move { to, .. }, None) => (Some(to), vec!["running".to_owned()]),
            (Plan::Clear { at, moved: false, .. }, _) => {
                (Some(at), vec!["abandoned copy remains".to_owned()])
            }
            _ => (None, vec!["old copy remains".to_owned()]),
        };
        let place = match to {
            Some(to) => describe(&to.of(&tenant.placement)?),
            None => describe(&tenant.placement),
        };
        let mut line = [vec![name.to_owned(), place], cells].concat();
        line.resize(COLUMNS.len(), String::new());
        moves.push(line);
    }
    Ok(moves)
}

impl Reading {
    fn cells(self) -> Vec<String> {
        let counts = [self.rows, self.total_rows, self.rows_per_second].map(|count| count.to_string());
        let times = [self.lag, self.left].map(|time| format!("{:.1}", time.as_secs_f64()));
        [self.step].into_iter().chain(counts).chain(times).collect()
    }
}
