//! Tells cheaply whether the system catalogs have changed.
//!
//! There are three steps. If nothing has committed, nothing is scanned. Otherwise the catalogs with about one row
//! for each object are. Those with several rows for each table are scanned too, but in a large database only when
//! a [`TableWatch`] says so, and once a minute for changes that no statement's judgement waits on.

use std::time::{Duration, Instant};

use tokio_postgres::{Client, Error, SimpleQueryMessage};

use super::table_watch::TableWatch;
use super::{ISOLATION, SETTINGS};
use crate::protocol::model::Catalog;
use crate::protocol::model::catalog::Stamps;

const STAMPS: &str = include_str!("../../../sql/system_catalog/stamps.sql");
const WIDE_STAMPS: &str = include_str!("../../../sql/system_catalog/wide_stamps.sql");

/// It moves with every commit. A standby's snapshot does not list running transactions, hence the position.
const PROGRESS: &str = "SET LOCAL statement_timeout = '60s';
    SELECT pg_catalog.concat(pg_catalog.pg_current_snapshot(), ' ', pg_catalog.pg_last_wal_replay_lsn())";

/// Up to this many columns in the database, every scan takes in all catalogs.
const FEW_COLUMNS: i64 = 20_000;

/// Past that, the longest time between scans of the wide catalogs.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Two are equal if the catalogs were the same.
#[derive(Clone, Debug)]
pub(crate) struct Fingerprint {
    stamps: Stamps,
    /// The server's progress before the narrow catalogs were last scanned.
    progress: Option<String>,
    /// The same for the wide ones, and when that was.
    wide_progress: Option<String>,
    wide_at: Instant,
    watch: Option<TableWatch>,
    cost: Duration,
}

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        self.stamps == other.stamps
    }
}

impl Fingerprint {
    /// That of a reading which has just been taken. Give it to the next [`fingerprint`] as the previous one.
    pub(crate) fn of(catalog: &Catalog) -> Self {
        let (stamps, wide_at) = (catalog.stamps.clone(), Instant::now());
        Self { stamps, progress: None, wide_progress: None, wide_at, watch: None, cost: Duration::ZERO }
    }

    /// How long the scans took, with their round trips.
    pub(crate) fn cost(&self) -> Duration {
        self.cost
    }

    fn has_many_columns(&self) -> bool {
        self.stamps.get("attribute").is_some_and(|(rows, _)| *rows > FEW_COLUMNS)
    }
}

/// `previous` is the latest one of the same connection. Without it, all catalogs are scanned.
pub(crate) async fn fingerprint(
    client: &Client,
    previous: Option<&Fingerprint>,
) -> Result<Fingerprint, Error> {
    let messages = client.simple_query(&format!("{ISOLATION}; {PROGRESS}")).await?;
    let progress = rows(&messages).find_map(|row| row.get(0)).map(str::to_owned);
    let mut next = previous.cloned().unwrap_or_else(|| Fingerprint::of(&Catalog::default()));
    let scan = async |query| {
        let messages = client.simple_query(&format!("{ISOLATION}; {SETTINGS} {query}")).await?;
        Ok::<_, Error>(stamps(&messages))
    };
    let mut is_wide_due = next.wide_progress != progress;
    if next.has_many_columns() {
        // It is asked even with no progress, since it hears of a commit a moment after that shows.
        is_wide_due = TableWatch::poll(&mut next.watch, client).await?
            || is_wide_due && next.wide_at.elapsed() >= LONGEST_WAIT;
    }
    let start = Instant::now();
    if next.progress != progress {
        next.stamps.extend(scan(STAMPS).await?);
        next.progress = progress.clone();
    }
    if is_wide_due {
        next.stamps.extend(scan(WIDE_STAMPS).await?);
        (next.wide_progress, next.wide_at) = (progress, Instant::now());
    }
    next.cost = start.elapsed();
    Ok(next)
}

pub(super) async fn all_stamps(client: &Client) -> Result<Stamps, Error> {
    Ok(stamps(&client.simple_query(&format!("{STAMPS}; {WIDE_STAMPS}")).await?))
}

fn rows(messages: &[SimpleQueryMessage]) -> impl Iterator<Item = &tokio_postgres::SimpleQueryRow> {
    messages
        .iter()
        .filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None })
}

fn stamps(messages: &[SimpleQueryMessage]) -> Stamps {
    let number = |text: Option<&str>| text.and_then(|text| text.parse().ok()).unwrap_or(0);
    let stamps = rows(messages)
        .filter_map(|row| Some((row.get(0)?.to_owned(), (number(row.get(1)), number(row.get(2))))));
    stamps.collect()
}
