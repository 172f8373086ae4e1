//! The catalog: tiers, tenants and users kept in PostgreSQL, and the usage that poolers send back to it.

mod billing;
mod calendar;
mod entries;
mod flush;
mod history;
mod misses;
mod poolers;
mod quotas;
mod source;
mod store;
mod survey;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

pub(crate) use calendar::Month;
pub(crate) use history::usage_in;
pub(crate) use misses::Unavailable;
use parking_lot::Mutex;
pub(crate) use poolers::{Laggards, Mark, await_poolers, pooler_without};
pub(crate) use quotas::QuotaLeft;
pub(crate) use source::is_service_login;
pub(crate) use store::{Error, connect, upgrade};
pub(crate) use survey::{Resident, Survey, Wanted};

use self::billing::Billing;
use self::entries::Entries;
use self::poolers::RunId;
use crate::config::tenancy::{Directory, Tenant};
use crate::config::{Config, Published};
use crate::pool::Pools;
use crate::pool::metering::{Meter, Totals};
use crate::protocol::wire::PgError;
use crate::util::run_blocking;

/// How long starting and stopping wait for a catalog that does not answer.
const START_TIMEOUT: Duration = Duration::from_secs(15);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// With no catalog, rounds only notice that a new month has begun.
const IDLE_ROUND: Duration = Duration::from_secs(10);

/// One pooler's side of the catalog.
pub(crate) struct Catalog {
    published: Arc<Published>,
    pools: Arc<Pools>,
    meter: Arc<Meter>,
    run: RunId,
    /// Held while a directory is made and swapped in, so that a reload and a change cannot undo each other.
    entries: Mutex<Entries>,
    rejected: AtomicUsize,
    rejected_users: Mutex<BTreeSet<String>>,
    health: tokio::sync::watch::Sender<Health>,
    loaded: AtomicBool,
    misses: misses::Misses,
    /// Set at shutdown, after which the pooler must not report itself again.
    leaving: AtomicBool,
    /// The tenants that are out of service for a move, a restore or a deletion.
    operations: Mutex<Vec<String>>,
    billing: tokio::sync::Mutex<Billing>,
    offsets: quotas::Offsets,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Health {
    #[default]
    Untried,
    Up,
    Down(String),
}

/// How the catalog is doing, for readiness and the console.
pub(crate) struct Status {
    pub(crate) connected: bool,
    /// Whether it has been read since the process started.
    pub(crate) loaded: bool,
    /// How many entries are not valid.
    pub(crate) rejected: usize,
}

impl Catalog {
    pub(crate) fn new(published: Arc<Published>, pools: Arc<Pools>, meter: Arc<Meter>) -> Self {
        let (run, entries, rejected, health, loaded, leaving, operations, billing, offsets) =
            Default::default();
        Self {
            published,
            pools,
            meter,
            run,
            entries,
            rejected,
            rejected_users: Default::default(),
            health,
            loaded,
            misses: Default::default(),
            leaving,
            operations,
            billing,
            offsets,
        }
    }

    pub(crate) fn status(&self) -> Status {
        Status {
            connected: *self.health.borrow() == Health::Up,
            loaded: self.loaded.load(Ordering::Relaxed),
            rejected: self.rejected.load(Ordering::Relaxed),
        }
    }

    pub(crate) fn has_rejected_user(&self, name: &str) -> bool {
        self.rejected_users.lock().contains(name)
    }

    pub(crate) fn operations(&self) -> Vec<String> {
        self.operations.lock().clone()
    }
}

/// Starts following the catalog and flushing usage. Returns after the first read, or the first failure.
pub(crate) async fn start(catalog: &Arc<Catalog>) {
    tokio::spawn(watch::watch(catalog.clone()));
    if catalog.published.config().catalog.is_some() {
        let mut health = catalog.health.subscribe();
        let first = async {
            if health
                .wait_for(|health| *health != Health::Untried)
                .await
                .is_ok_and(|health| *health == Health::Up)
            {
                // So that a restart gives no tenant its quota anew.
                catalog.billing.lock().await.round(catalog).await;
            }
        };
        let _ = tokio::time::timeout(START_TIMEOUT, first).await;
    }
    let catalog = catalog.clone();
    tokio::spawn(async move {
        loop {
            let interval = catalog.published.config().catalog.as_ref().map(|catalog| catalog.usage_interval);
            tokio::time::sleep(interval.unwrap_or(IDLE_ROUND)).await;
            catalog.billing.lock().await.round(&catalog).await;
        }
    });
}

/// Flushes the last usage. Call it once no client is left.
pub(crate) async fn finish(catalog: &Catalog) {
    catalog.leaving.store(true, Ordering::Relaxed);
    let last = async {
        let mut billing = catalog.billing.lock().await;
        billing.round(catalog).await;
        billing.leave(&catalog.run).await;
    };
    if tokio::time::timeout(STOP_TIMEOUT, last).await.is_err() {
        tracing::warn!("the catalog did not answer; the last usage may be lost");
    }
}

/// Puts a new configuration in force, with the entries last read from the catalog added to its own.
pub(crate) fn apply_config(catalog: &Catalog, config: Arc<Config>) {
    let mut entries = catalog.entries.lock();
    if config.catalog.is_none() {
        *entries = Entries::default();
    }
    let directory = entries.rebuild(&config);
    publish(catalog, &entries, config, directory);
}

/// Off the runtime's threads, since a large catalog takes longer than clients should wait.
async fn apply_updates(catalog: &Arc<Catalog>, updates: Vec<source::Update>) {
    let catalog = catalog.clone();
    run_blocking(move || {
        let mut entries = catalog.entries.lock();
        let (config, current) = (catalog.published.config(), catalog.published.directory());
        if config.catalog.is_some()
            && let Some(directory) = entries.apply(updates, &config, &current)
        {
            publish(&catalog, &entries, config, directory);
        }
    })
    .await;
}

fn publish(catalog: &Catalog, entries: &Entries, config: Arc<Config>, directory: Directory) {
    catalog.rejected.store(entries.invalid().count(), Ordering::Relaxed);
    let users = entries.invalid().filter(|entry| matches!(entry.kind, source::Kind::User));
    let names = users.map(|entry| entry.name.to_owned()).collect();
    *catalog.rejected_users.lock() = names;
    catalog.published.publish(config, directory.into());
    catalog.pools.refresh();
}

/// Refuses a new transaction of a tenant that has used up a monthly quota. `None` if it has no quota.
pub(crate) fn check_quota(catalog: &Catalog, tenant: &Tenant) -> Result<Option<Box<QuotaLeft>>, PgError> {
    if !quotas::has_quota(&tenant.limits) {
        return Ok(None);
    }
    let mut metered = Totals::default();
    for database in catalog.published.load().config.databases.keys() {
        metered += catalog.meter.totals(database, &tenant.name);
    }
    let month_ends_after = Month::current().end().duration_since(SystemTime::now()).unwrap_or_default();
    let spent = catalog.offsets.spent(&tenant.name, &metered);
    Ok(Some(spent.check(tenant, month_ends_after)?.into()))
}
