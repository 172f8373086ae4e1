//! One health probe of one host, and how far behind its primary a replica is.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::instance::TIMELINE_SQL;
use crate::config::ServerUrl;
use crate::postgres::dial::{self, DialError};
use crate::postgres::net::Stream;

/// Whether the host is a standby and read-only, and the next transaction after those that it has seen end.
const STATE_SQL: &str = "SET LOCAL search_path = pg_catalog; SELECT pg_is_in_recovery(), \
    current_setting('transaction_read_only'), txid_snapshot_xmax(txid_current_snapshot())";
const POSITION_SQL: &str =
    "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - '0/0'";
/// How long the WAL functions are left alone after they failed, as on Aurora. Each failure is a line in its log.
const WAL_RETRY: Duration = Duration::from_secs(60);
const MAX_SAMPLES: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) is_standby: bool,
    pub(super) is_read_only: bool,
    /// A primary's, if the WAL functions work.
    pub(super) timeline: Option<u32>,
    /// In the WAL.
    position: Option<u64>,
    next_transaction: u64,
}

/// The connection to ask a host on next time.
pub(super) struct Prober {
    stream: Stream,
    wal_failed_at: Option<Instant>,
}

pub(super) async fn probe(
    mut kept: Option<Prober>,
    url: &ServerUrl,
    max_wait: Duration,
) -> Result<(Prober, Reading), DialError> {
    let attempt = async {
        let mut prober = match kept.take_if(|prober| !prober.stream.is_closed()) {
            Some(prober) => prober,
            None => Prober { stream: dial::dial_internal(url).await?, wal_failed_at: None },
        };
        let asks_wal = prober.wal_failed_at.is_none_or(|at| at.elapsed() >= WAL_RETRY);
        let wal =
            if asks_wal { format!("; SELECT {POSITION_SQL}; SELECT {TIMELINE_SQL}") } else { String::new() };
        // A host that fails the query may mend by itself, unlike one that refuses the login.
        let asked = dial::ask_until_error(&mut prober.stream, &format!("{STATE_SQL}{wal}")).await;
        let columns = asked.map_err(std::io::Error::other)?;
        if asks_wal && columns.len() < 5 {
            prober.wal_failed_at = Some(Instant::now());
        }
        let strange = || DialError::Protocol("a strange reply to the health probe".into());
        Ok((prober, Reading::of(&columns).ok_or_else(strange)?))
    };
    timeout(max_wait, attempt).await.unwrap_or(Err(DialError::Timeout(max_wait)))
}

impl Reading {
    fn of(columns: &[Option<String>]) -> Option<Self> {
        let [Some(standby), Some(read_only), Some(next), wal @ ..] = columns else { return None };
        let text = |at: usize| wal.get(at)?.as_deref();
        Some(Self {
            is_standby: standby == "t",
            is_read_only: read_only == "on",
            timeline: text(1).and_then(|text| u32::from_str_radix(text, 16).ok()),
            position: text(0).and_then(|text| text.parse().ok()),
            next_transaction: next.parse().ok()?,
        })
    }
}

/// How far the primary had got at each probe, in the WAL and in transactions.
#[derive(Default)]
pub(super) struct Progress {
    positions: History,
    transactions: History,
}

impl Progress {
    pub(super) fn record(&mut self, primary: &Reading) {
        match primary.position {
            Some(position) => self.positions.record(position, Instant::now()),
            None => self.positions.0.clear(),
        }
        self.transactions.record(primary.next_transaction, Instant::now());
    }

    /// By the WAL where both sides show it, since a transaction that ends out of order does not move the other.
    pub(super) fn lag(&self, replica: &Reading) -> Option<Duration> {
        match replica.position.filter(|_| !self.positions.0.is_empty()) {
            Some(position) => self.positions.lag(position),
            None => self.transactions.lag(replica.next_transaction),
        }
    }
}

/// Each position that the primary has been seen at, with the first time it was.
#[derive(Default)]
struct History(VecDeque<(u64, Instant)>);

impl History {
    fn record(&mut self, position: u64, now: Instant) {
        // After a failover the new primary may be behind where the old one was.
        self.0.retain(|(earlier, _)| *earlier <= position);
        if self.0.back().is_none_or(|(last, _)| *last < position) {
            self.0.push_back((position, now));
        }
        if self.0.len() > MAX_SAMPLES {
            // A replica that has not got this far counts as too far behind.
            self.0.pop_front();
        }
    }

    /// How long the primary has had something that a replica at `position` lacks. Unlike the age of the
    /// last replayed commit, this does not grow while the primary is idle.
    fn lag(&self, position: u64) -> Option<Duration> {
        let (oldest, _) = self.0.front()?;
        let first_missing = self.0.iter().find(|(seen, _)| *seen > position);
        // Behind everything on record, it may be a moment or a month behind.
        (position >= *oldest).then(|| first_missing.map_or(Duration::ZERO, |(_, since)| since.elapsed()))
    }
}
