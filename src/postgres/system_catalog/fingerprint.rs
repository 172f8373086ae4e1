//! Tells cheaply whether the system catalogs have changed.
//!
//! There are three steps. If nothing has committed, nothing is scanned. Otherwise the catalogs with about one row
//! for each object are. Those with several rows for each table are scanned too, but in a large database less often:
//! a change that shows in them alone, such as a renamed or dropped column, is then seen up to a minute late.

use std::time::{Duration, Instant};

use tokio_postgres::{Client, Error, SimpleQueryMessage};

use super::SETTINGS;
use crate::protocol::model::Catalog;
use crate::protocol::model::catalog::Stamps;

const STAMPS: &str = include_str!("../../../sql/system_catalog/stamps.sql");
const WIDE_STAMPS: &str = include_str!("../../../sql/system_catalog/wide_stamps.sql");

/// A role's default isolation level may be one that a standby refuses.
const ISOLATION: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY";

/// It moves with every commit. A standby's snapshot does not list running transactions, hence the position.
const PROGRESS: &str = "SET LOCAL statement_timeout = '60s';
    SELECT pg_catalog.concat(pg_catalog.pg_current_snapshot(), ' ', pg_catalog.pg_last_wal_replay_lsn())";

/// Up to this many columns in the database, every scan takes in all catalogs.
const FEW_COLUMNS: u32 = 20_000;

/// Past that, each column adds this much to the time between scans of the wide catalogs.
const WAIT_PER_COLUMN: Duration = Duration::from_micros(150);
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
        let stamps = catalog.stamps.clone();
        Self { stamps, progress: None, wide_progress: None, wide_at: Instant::now(), cost: Duration::ZERO }
    }

    /// How long the scan of the narrow catalogs took, with its round trip. Zero if none was needed.
    pub(crate) fn cost(&self) -> Duration {
        self.cost
    }

    fn wide_interval(&self) -> Duration {
        let columns =
            self.stamps.get("attribute").map_or(0, |(rows, _)| u32::try_from(*rows).unwrap_or(u32::MAX));
        LONGEST_WAIT.min(WAIT_PER_COLUMN * columns.saturating_sub(FEW_COLUMNS))
    }
}

/// `previous` is the latest one of the same server and database. Without it, all catalogs are scanned.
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
    next.cost = Duration::ZERO;
    if next.progress != progress {
        let start = Instant::now();
        next.stamps.extend(scan(STAMPS).await?);
        (next.progress, next.cost) = (progress.clone(), start.elapsed());
    }
    if next.wide_progress != progress && next.wide_at.elapsed() >= next.wide_interval() {
        next.stamps.extend(scan(WIDE_STAMPS).await?);
        (next.wide_progress, next.wide_at) = (progress, Instant::now());
    }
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
