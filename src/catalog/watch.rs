//! Following the catalog's changes by LISTEN, with polling as a fallback. It reconnects without end.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use postgres_protocol::escape::escape_identifier;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_postgres::Client;

use super::misses::Batch;
use super::poolers::{HEARTBEAT, Heartbeat};
use super::source::{self, Kind, Update};
use super::store::{self, within};
use super::{Catalog, Error, Health};
use crate::config::{self, Config};
use crate::pool::Scope;
use crate::postgres::dial;
use crate::util::with_causes;

const RECONNECT_AFTER: Duration = Duration::from_millis(500);
const POLL_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The least time between two reads, however many notifications come.
const MIN_GAP: Duration = Duration::from_millis(10);
/// Well inside the hour for which the catalog keeps its list of changes.
const READ_ALL_EVERY: Duration = Duration::from_secs(30 * 60);
/// Beyond this many changes, reading everything is as quick.
const MAX_CHANGES: i64 = 20_000;
/// A custom query is polled at intervals of at least this many times its own duration.
const QUERY_INTERVAL_FACTOR: u32 = 20;
/// Misses cause a read at most this often, and at intervals of at least this many times a custom query's duration.
const MISS_INTERVAL: Duration = Duration::from_millis(25);
const MISS_INTERVAL_FACTOR: u32 = 3;

/// The current snapshot, the changes committed since snapshot `$1`, and the tenants under an operation.
const CHANGES: &str = "
    SELECT pg_current_snapshot()::text, coalesce(array_agg(kind), '{}'), coalesce(array_agg(name), '{}'),
           ARRAY(SELECT tenant FROM landlord_catalog.operations JOIN landlord_catalog.tenants ON name = tenant
                 WHERE status <> 'active' AND plan->>'step' <> 'clear')
    FROM (SELECT DISTINCT kind, name FROM landlord_catalog.changes
          WHERE xid >= pg_snapshot_xmin($1::text::pg_snapshot) AND xid < pg_snapshot_xmax(pg_current_snapshot())
            AND NOT pg_visible_in_snapshot(xid, $1::text::pg_snapshot)
          LIMIT $2) AS changed";

/// Runs for the life of the process.
pub(super) async fn watch(catalog: Arc<Catalog>) {
    loop {
        let config = catalog.published.config();
        let Some(settings) = &config.catalog else {
            catalog.published.reloaded(&config).await;
            continue;
        };
        if let Err(error) = follow(&catalog, &config, settings).await {
            let cause = with_causes(&error);
            if catalog.health.send_replace(Health::Down(cause.clone())) != Health::Down(cause.clone()) {
                tracing::warn!(cause, "the catalog is unavailable; carrying on with what was last read");
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }
}

/// Follows over one connection, until it fails or `[catalog]` changes.
async fn follow(
    catalog: &Arc<Catalog>,
    config: &Arc<Config>,
    settings: &config::Catalog,
) -> Result<(), Error> {
    match dial::ensure_private_sessions(&settings.url).await {
        Err(cause @ dial::DialError::TransactionPooler) => {
            tracing::warn!(%cause, "cannot LISTEN on the catalog; polling only");
        }
        other => other?,
    }
    let (mut client, mut connection) = dial::connect_undriven(&settings.url).await?;
    let notified = Arc::new(Notify::new());
    // In a set, so that the socket closes when this function returns.
    let mut driver = JoinSet::new();
    driver.spawn({
        let notified = notified.clone();
        async move {
            while let Some(Ok(_)) = poll_fn(|context| connection.poll_message(context)).await {
                notified.notify_one();
            }
        }
    });
    let has_tables = within(READ_TIMEOUT, open(&mut client, config, settings)).await?;
    let now = Instant::now();
    let mut reader = Reader {
        catalog,
        settings,
        client,
        has_tables,
        seen: None,
        read_all_at: now,
        query_at: now,
        miss_at: now,
        report_at: now,
        query_failure: None,
    };
    let (mut woken, mut current) = (false, config.clone());
    while current.catalog.as_ref() == Some(settings) {
        let draining = reader.refresh(woken).await?;
        tokio::time::sleep(MIN_GAP).await;
        let missed = async {
            tokio::time::sleep_until(reader.miss_at.into()).await;
            catalog.misses.arrived.notified().await;
        };
        let pause = if draining { MIN_GAP } else { settings.poll_interval.min(HEARTBEAT) };
        woken = tokio::select! {
            () = notified.notified() => true,
            next = catalog.published.reloaded(&current) => {
                current = next;
                true
            }
            () = missed => false,
            () = tokio::time::sleep(pause) => false,
        };
    }
    Ok(())
}

/// Returns whether the catalog's tables exist. With a query of the user's own, they need not.
async fn open(client: &mut Client, config: &Config, settings: &config::Catalog) -> Result<bool, Error> {
    store::set_timeouts(client, READ_TIMEOUT).await?;
    let has_tables = store::prepare_if_needed(client, config, settings).await?;
    if !has_tables {
        tracing::warn!("{}; until then no usage is stored", Error::CannotInstall);
    }
    let listen = format!("LISTEN landlord_catalog; LISTEN {}", escape_identifier(&settings.channel));
    if let Err(error) = client.batch_execute(&listen).await {
        tracing::warn!(cause = with_causes(&error), "cannot LISTEN on the catalog; polling only");
    }
    Ok(has_tables)
}

struct Reader<'a> {
    catalog: &'a Arc<Catalog>,
    settings: &'a config::Catalog,
    client: Client,
    has_tables: bool,
    /// The snapshot up to which changes have been applied.
    seen: Option<String>,
    /// When each of these is next due.
    read_all_at: Instant,
    query_at: Instant,
    miss_at: Instant,
    report_at: Instant,
    /// Why one of the user's own queries failed when last run.
    query_failure: Option<String>,
}

/// For each kind that changed, the names, or `None` for all.
type Changes = BTreeMap<Kind, Option<Vec<String>>>;

impl Reader<'_> {
    /// Applies what has changed. Returns whether an operation waits for this pooler's transactions.
    async fn refresh(&mut self, woken: bool) -> Result<bool, Error> {
        let began = Instant::now();
        let runs_queries = woken || began >= self.query_at;
        let misses =
            if runs_queries || began >= self.miss_at { self.catalog.misses.take() } else { Batch::default() };
        if began >= self.miss_at {
            self.miss_at = began + MISS_INTERVAL;
        }
        let (changes, operations) = within(POLL_TIMEOUT, self.poll(woken)).await?;
        let mut updates = within(READ_TIMEOUT, self.read_tables(changes)).await?;
        if runs_queries {
            updates.extend(within(READ_TIMEOUT, self.run_custom_queries()).await?);
        } else if !misses.keys.is_empty() {
            updates.extend(within(READ_TIMEOUT, self.search_custom_queries(&misses)).await?);
        }
        if !updates.is_empty() {
            super::apply_updates(self.catalog, updates).await;
        }
        if self.query_failure.is_none() {
            misses.answer();
        }
        let health = self.query_failure.clone().map_or(Health::Up, Health::Down);
        if self.catalog.health.send_replace(health.clone()) != health {
            match health {
                Health::Down(cause) => tracing::warn!(cause, "carrying on with what the query last returned"),
                _ => tracing::info!(
                    tenants = self.catalog.published.directory().tenants().len(),
                    "following the catalog"
                ),
            }
        }
        self.catalog.loaded.fetch_or(self.query_failure.is_none(), Ordering::Relaxed);
        self.catalog.operations.lock().clone_from(&operations);
        within(POLL_TIMEOUT, self.report(operations)).await
    }

    /// What has changed in the tables, and the tenants that are under an operation.
    async fn poll(&mut self, woken: bool) -> Result<(Changes, Vec<String>), Error> {
        if !self.has_tables {
            return Ok(Default::default());
        }
        let row = self.client.query_one(CHANGES, &[&self.seen, &MAX_CHANGES]).await?;
        let (kinds, names): (Vec<&str>, Vec<Option<String>>) = (row.try_get(1)?, row.try_get(2)?);
        self.seen = Some(row.try_get(0)?);
        if woken || !kinds.is_empty() {
            self.report_at = Instant::now();
        }
        let mut changes = Changes::new();
        if kinds.len() as i64 == MAX_CHANGES || Instant::now() >= self.read_all_at {
            self.read_all_at = Instant::now() + READ_ALL_EVERY;
            changes.extend(Kind::ALL.map(|kind| (kind, None)));
        }
        for (word, name) in kinds.into_iter().zip(names) {
            let Some(kind) = Kind::ALL.into_iter().find(|kind| kind.as_str() == word) else { continue };
            match (changes.entry(kind).or_insert(Some(Vec::new())), name) {
                (Some(names), Some(name)) => names.push(name),
                (names, _) => *names = None,
            }
        }
        Ok((changes, row.try_get(3)?))
    }

    async fn read_tables(&self, changes: Changes) -> Result<Vec<Update>, Error> {
        let mut updates = Vec::new();
        for (kind, names) in
            changes.into_iter().filter(|(kind, _)| kind.custom_query(self.settings).is_none())
        {
            updates.push(source::read_table(&self.client, kind, names).await?);
        }
        Ok(updates)
    }

    async fn run_custom_queries(&mut self) -> Result<Vec<Update>, Error> {
        let started = Instant::now();
        let mut updates = Vec::new();
        self.query_failure = None;
        for kind in Kind::ALL.into_iter().filter(|kind| kind.custom_query(self.settings).is_some()) {
            match source::read_all(&self.client, self.settings, kind).await {
                Ok(update) => updates.push(update),
                Err(error @ Error::CustomQuery { .. }) => self.query_failure = Some(with_causes(&error)),
                Err(error) => return Err(error),
            }
        }
        // The time that a failed query spent waiting for a lock says nothing of its cost.
        if self.query_failure.is_none() {
            self.query_at = started + started.elapsed() * QUERY_INTERVAL_FACTOR;
        }
        Ok(updates)
    }

    /// Asks the user's own queries for just the entries that clients have missed.
    async fn search_custom_queries(&mut self, misses: &Batch) -> Result<Vec<Update>, Error> {
        let started = Instant::now();
        let keys: Vec<&str> = misses.keys.iter().map(String::as_str).collect();
        let mut updates = Vec::new();
        for kind in Kind::ALL {
            match source::read_matching(&self.client, self.settings, kind, &keys).await {
                Ok(update) => updates.extend(update),
                Err(error @ Error::CustomQuery { .. }) => {
                    (self.query_failure, self.query_at) = (Some(with_causes(&error)), started);
                }
                Err(error) => return Err(error),
            }
        }
        self.miss_at = self.miss_at.max(started + started.elapsed() * MISS_INTERVAL_FACTOR);
        Ok(updates)
    }

    /// Counts transactions only now that the directory is swapped: one that begins later sees the change.
    /// Returns whether it still runs one for a tenant in `operations`.
    async fn report(&mut self, mut operations: Vec<String>) -> Result<bool, Error> {
        let due = !operations.is_empty() || Instant::now() >= self.report_at;
        let is_leaving = self.catalog.leaving.load(Ordering::Relaxed);
        let Some(seen) = self.seen.as_deref().filter(|_| due && !is_leaving) else { return Ok(false) };
        operations
            .retain(|name| name.parse().is_ok_and(|name| self.catalog.pools.busy(&Scope::Tenant(name)) > 0));
        let config = self.catalog.published.config();
        let stamps: Vec<_> =
            config.databases.values().flat_map(|database| database.stamps.keys().cloned()).collect();
        let heartbeat = Heartbeat { run: &self.catalog.run, seen, busy: &operations, stamps: &stamps };
        heartbeat.report(&self.client).await?;
        self.report_at = Instant::now() + HEARTBEAT;
        Ok(!operations.is_empty())
    }
}
