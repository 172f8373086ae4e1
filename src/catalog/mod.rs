//! The catalog: tiers, tenants and users kept in PostgreSQL, and the usage that poolers send back to it.

mod billing;
mod calendar;
mod entries;
mod history;
mod ledger;
mod poolers;
mod quotas;
mod source;
mod store;
mod survey;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

pub(crate) use calendar::Month;
pub(crate) use history::usage_in;
use parking_lot::Mutex;
pub(crate) use poolers::{Laggards, Mark, await_poolers, pooler_without};
pub(crate) use quotas::QuotaLeft;
pub(crate) use source::is_service_login;
pub(crate) use store::{Error, connect};
pub(crate) use survey::{Resident, Survey, Wanted};
use tokio::sync::Notify;

use self::billing::Billing;
use self::entries::Entries;
use self::poolers::Run;
use crate::config::Config;
use crate::state::State;
use crate::telemetry::{Totals, aside};
use crate::tenancy::{Directory, Tenant};
use crate::wire::Refusal;

/// How long starting and stopping wait for a catalog that does not answer.
const START_PATIENCE: Duration = Duration::from_secs(15);
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// With no catalog, rounds only notice that a new month has begun.
const IDLE_ROUND: Duration = Duration::from_secs(10);

/// One pooler's side of the catalog.
#[derive(Default)]
pub(crate) struct Catalog {
    run: Run,
    /// Held while a directory is made and swapped in, so that a reload and a change cannot undo each other.
    entries: Mutex<Entries>,
    rejected: AtomicUsize,
    link: tokio::sync::watch::Sender<Link>,
    loaded: AtomicBool,
    /// Set at shutdown, after which the pooler must not report itself again.
    leaving: AtomicBool,
    /// The tenants that are out of service for a move, a restore or a deletion.
    operations: Mutex<Vec<String>>,
    /// Tells the watcher that the configuration has changed.
    wake: Notify,
    billing: tokio::sync::Mutex<Billing>,
    offsets: quotas::Offsets,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Link {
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
    pub(crate) fn status(&self) -> Status {
        Status {
            connected: *self.link.borrow() == Link::Up,
            loaded: self.loaded.load(Ordering::Relaxed),
            rejected: self.rejected.load(Ordering::Relaxed),
        }
    }

    pub(crate) fn operations(&self) -> Vec<String> {
        self.operations.lock().clone()
    }
}

/// Starts following the catalog and flushing usage. Returns after the first read, or the first failure.
pub(crate) async fn start(state: &Arc<State>) {
    tokio::spawn(watch::watch(state.clone()));
    if state.config.load().catalog.is_some() {
        let mut link = state.catalog.link.subscribe();
        let first = async {
            if link.wait_for(|link| *link != Link::Untried).await.is_ok_and(|link| *link == Link::Up) {
                // So that a restart gives no tenant its quota anew.
                state.catalog.billing.lock().await.round(state).await;
            }
        };
        let _ = tokio::time::timeout(START_PATIENCE, first).await;
    }
    let state = state.clone();
    tokio::spawn(async move {
        loop {
            let interval = state.config.load().catalog.as_ref().map(|catalog| catalog.usage_interval);
            tokio::time::sleep(interval.unwrap_or(IDLE_ROUND)).await;
            state.catalog.billing.lock().await.round(&state).await;
        }
    });
}

/// Flushes the last usage. Call it once no client is left.
pub(crate) async fn finish(state: &State) {
    state.catalog.leaving.store(true, Ordering::Relaxed);
    let last = async {
        let mut billing = state.catalog.billing.lock().await;
        billing.round(state).await;
        billing.leave(&state.catalog.run).await;
    };
    if tokio::time::timeout(STOP_PATIENCE, last).await.is_err() {
        tracing::warn!("the catalog did not answer; the last usage may be lost");
    }
}

/// Puts a new configuration in force, with the entries last read from the catalog added to its own.
pub(crate) fn apply_config(state: &State, config: Arc<Config>) {
    let mut entries = state.catalog.entries.lock();
    if config.catalog.is_none() {
        *entries = Entries::default();
    }
    let directory = entries.rebuild(&config);
    state.config.store(config);
    publish(state, &entries, directory);
    state.catalog.wake.notify_one();
}

/// Off the runtime's threads, since a large catalog takes longer than clients should wait.
async fn absorb(state: &Arc<State>, updates: Vec<source::Update>) {
    let state = state.clone();
    aside(move || {
        let mut entries = state.catalog.entries.lock();
        let (config, current) = (state.config.load_full(), state.directory.load_full());
        if config.catalog.is_some()
            && let Some(directory) = entries.apply(updates, &config, &current)
        {
            publish(&state, &entries, directory);
        }
    })
    .await;
}

fn publish(state: &State, entries: &Entries, directory: Directory) {
    state.catalog.rejected.store(entries.invalid().count(), Ordering::Relaxed);
    state.directory.store(directory.into());
    state.pools.refresh(state);
    state.changed.bump();
}

/// Refuses a new transaction of a tenant that has used up a monthly quota. `None` if it has no quota.
pub(crate) fn check_quota(state: &State, tenant: &Tenant) -> Result<Option<Box<QuotaLeft>>, Refusal> {
    if !quotas::has_quota(&tenant.limits) {
        return Ok(None);
    }
    let mut metered = Totals::default();
    for database in state.config.load().databases.keys() {
        metered += state.meter.totals(database, &tenant.name);
    }
    let month_ends_after = Month::current().end().duration_since(SystemTime::now()).unwrap_or_default();
    let spent = state.catalog.offsets.spent(&tenant.name, &metered);
    Ok(Some(spent.check(tenant, month_ends_after)?.into()))
}
