//! A value that changes when a new session might be refused, or start with other settings. The watcher reads it.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::pool::instance::STARTED_SQL;
use crate::pool::now;
use crate::scheduler::{Nanos, nanos};

const INTERVAL: Duration = Duration::from_millis(900);
const TIMEOUT: Duration = Duration::from_secs(2);

/// A new password shows only in the count of updates of `pg_authid`, which may be a few seconds late.
const STAMP_SQL: &str = "pg_is_in_recovery(), date_part('epoch', pg_conf_load_time()), \
    pg_stat_get_tuples_updated('pg_authid'::regclass), \
    (SELECT concat(count(*), '/', sum(xmin::text::int8)) FROM pg_db_role_setting \
     WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))), \
    (SELECT count(*) FROM pg_roles WHERE (NOT rolcanlogin OR rolvaliduntil < now()) \
     AND oid IN (SELECT pg_stat_get_backend_userid(id) FROM pg_stat_get_backend_idset() AS id))";

#[derive(Default)]
pub(in crate::pool) struct LoginStamp(Mutex<Option<Reading>>);

struct Reading {
    text: Option<String>,
    /// Counts the changes.
    stamp: u64,
    at: Nanos,
}

impl LoginStamp {
    /// `None` before the first reading.
    pub(crate) fn stamp(&self) -> Option<u64> {
        self.0.lock().as_ref().map(|reading| reading.stamp)
    }

    pub(crate) fn read_at(&self) -> Option<Nanos> {
        self.0.lock().as_ref().map(|reading| reading.at)
    }

    /// Does nothing if the last reading is recent. Where the query fails, changes wait for the routine check.
    pub(crate) async fn read(&self, client: &Client) {
        if self.read_at().is_some_and(|at| now().saturating_sub(at) < nanos(INTERVAL)) {
            return;
        }
        let sql =
            format!("SET LOCAL search_path = pg_catalog; SELECT concat_ws(' ', {STARTED_SQL}, {STAMP_SQL})");
        let Ok(replies) = timeout(TIMEOUT, client.simple_query(&sql)).await else { return };
        let text = replies.into_iter().flatten().find_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()?.map(str::to_owned),
            _ => None,
        });
        let mut last = self.0.lock();
        let stamp = last.as_ref().map_or(0, |last| last.stamp + u64::from(last.text != text));
        *last = Some(Reading { text, stamp, at: now() });
    }
}
