//! The Prometheus metrics. docs/monitoring.md lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;

use super::exposition::{Labels, Page};
use super::labelled::LabelledTenants;
use super::readiness;
use crate::config::DatabaseName;
use crate::config::tenancy::TenantName;
use crate::pool::metering::{Tally, Totals};
use crate::pool::{FleetMode, PoolVerdict, PoolView, Verdict};
use crate::proxy::state::State;
use crate::util::VERSION;

/// A metric's name, its help text, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const COUNTERS: [Metric<Totals>; 8] = [
    ("transactions_total", "Transactions completed.", |totals| totals.transactions as f64),
    ("statements_total", "Statements completed.", |totals| totals.statements as f64),
    ("rows_total", "Rows returned or changed.", |totals| totals.rows as f64),
    ("received_bytes_total", "Bytes received from clients.", |totals| totals.bytes_in as f64),
    ("sent_bytes_total", "Bytes sent to clients.", |totals| totals.bytes_out as f64),
    ("errors_total", "Errors that PostgreSQL reported.", |totals| totals.errors as f64),
    ("refusals_total", "Requests that a limit turned away.", |totals| totals.refusals as f64),
    ("server_seconds_total", "Time for which servers were held.", |totals| totals.server_time.as_secs_f64()),
];

const GAUGES: [Metric<Load>; 7] = [
    ("database_up", "0 if the last attempt to connect to a primary failed.", |load| f64::from(!load.down)),
    ("database_paused", "1 between PAUSE and RESUME.", |load| f64::from(load.paused)),
    ("active_servers", "Server connections in use.", |load| load.active as f64),
    ("idle_servers", "Server connections open and unused.", |load| load.idle as f64),
    ("max_servers", "The cap on server connections.", |load| load.max as f64),
    ("waiting_clients", "Clients that wait for a server.", |load| load.waiting as f64),
    ("oldest_wait_seconds", "The longest of the current waits.", |load| load.oldest_wait.as_secs_f64()),
];

/// The pools of a database together, or a tenant's part in them.
#[derive(Default)]
struct Load {
    down: bool,
    paused: bool,
    active: usize,
    idle: usize,
    max: usize,
    waiting: usize,
    oldest_wait: Duration,
}

impl Load {
    fn add(&mut self, pool: &PoolView) {
        self.down |= pool.home && pool.reachable == Some(false);
        self.paused |= pool.paused;
        self.active += pool.active;
        self.idle += pool.idle;
        self.max += pool.max;
        self.waiting += pool.waiting;
        self.oldest_wait = self.oldest_wait.max(pool.oldest_wait);
    }
}

#[derive(Default)]
struct Series {
    tally: Tally,
    load: Load,
    noisy: bool,
}

type Family = BTreeMap<Labels, Series>;

pub(super) fn render(state: &State, labelled: &Mutex<LabelledTenants>) -> String {
    let mut page = Page::default();
    process(&mut page, state);
    let verdicts = state.pools.verdicts();
    let (databases, tenants) = gather(state, labelled, &verdicts);
    for (name, help, read) in GAUGES {
        page.gauge(name, help, databases.iter().map(|(labels, series)| (labels, read(&series.load))));
    }
    exposures(&mut page, state);
    usage(&mut page, "", &databases);
    let held = tenants.iter().map(|(labels, series)| (labels, series.load.active as f64));
    page.gauge("tenant_active_servers", "Server connections in use.", held);
    let waiting = tenants.iter().map(|(labels, series)| (labels, series.load.waiting as f64));
    page.gauge("tenant_waiting_clients", "Clients that wait for a server.", waiting);
    let noisy = tenants.iter().map(|(labels, series)| (labels, f64::from(series.noisy)));
    let others: BTreeSet<_> = verdicts.iter().flat_map(other_noisy).collect();
    let noisy = noisy.chain(others.iter().map(|labels| (labels, 1.0)));
    page.gauge("tenant_noisy", "1 while others wait for servers that it holds beyond its share.", noisy);
    usage(&mut page, "tenant_", &tenants);
    page.0
}

fn process(page: &mut Page, state: &State) {
    let (config, service, none) = (state.published.config(), &state.service, Labels::default());
    page.gauge("build_info", "The version, as a label.", [(&Labels::of("version", VERSION), 1.0)]);
    page.single("uptime_seconds", "Time since the process started.", service.uptime().as_secs_f64());
    page.single("ready", "1 while /readyz succeeds.", readiness::check(state).is_ok().into());
    page.single(
        "config_last_reload_successful",
        "0 after a refused reload.",
        (!service.last_reload_failed()).into(),
    );
    page.single("clients", "Clients logged in to a database.", state.clients.count() as f64);
    page.single("client_memory_bytes", "What counts against max_memory.", state.memory.used() as f64);
    let withheld = [(&none, state.listeners.withheld() as f64)].into_iter();
    page.counter(
        "notifications_withheld_total",
        "Notifications that no tenant sent, kept from tenants.",
        withheld,
    );
    page.single("max_clients", "The cap on clients.", config.max_clients as f64);
    page.single("pending_logins", "Connections that have not logged in yet.", service.arriving.get() as f64);
    page.single(
        "tenants",
        "Tenants in the file and the catalog.",
        state.published.directory().tenants().len() as f64,
    );
    let lost = std::iter::once((&none, crate::admin::logs::lost_lines() as f64));
    page.counter("log_lines_lost_total", "Log lines that were too many alike, or not read in time.", lost);
    let catalog = config.catalog.as_ref().map(|_| (&none, state.catalog.status().connected.into()));
    page.gauge("catalog_up", "1 while the catalog can be read. Absent without one.", catalog);
    let redis =
        config.redis.as_ref().map(|_| (&none, (state.pools.fleet_mode() == FleetMode::Leasing).into()));
    page.gauge("redis_up", "1 while limits are leased through Redis. Absent without it.", redis);
}

fn exposures(page: &mut Page, state: &State) {
    let labels = |database: &str, status| Labels::of("database", database).and("status", status);
    let mut counts = BTreeMap::new();
    for database in state.published.config().databases.keys() {
        counts.extend(Verdict::ALL.map(|verdict| (labels(database, verdict.as_str()), 0.0)));
    }
    for place in state.pools.exposures() {
        for exposure in place.findings.keys() {
            *counts.entry(labels(&place.database, place.verdict(exposure).as_str())).or_default() += 1.0;
        }
    }
    let help = "Tables and views that show other tenants' rows, or may.";
    page.gauge("exposures", help, counts.iter().map(|(labels, count)| (labels, *count)));
}

/// The series of each database, and of each tenant that has a label of its own.
fn gather(state: &State, labelled: &Mutex<LabelledTenants>, verdicts: &[PoolVerdict]) -> (Family, Family) {
    let accounts = state.meter.accounts();
    let size = state.published.config().http.as_ref().map_or(0, |http| http.max_tenant_labels);
    let noisy: Vec<_> = verdicts.iter().flat_map(noisy_tenants).collect();
    let mut busiest: Vec<_> =
        state.recent.window().top().into_iter().filter_map(|ranked| ranked.tenant).collect();
    busiest.sort_by_key(|tenant| !noisy.iter().any(|(_, noisy)| *noisy == tenant));
    let named =
        labelled.lock().update(size, &busiest, accounts.iter().filter_map(|account| account.tenant.clone()));

    let (mut databases, mut tenants) = (Family::new(), Family::new());
    for pool in state.pools.pools() {
        databases.entry(Labels::of("database", &pool.database)).or_default().load.add(&pool);
    }
    for (database, tally) in state.meter.by_database() {
        databases.entry(Labels::of("database", &database)).or_default().tally = tally;
    }
    for account in accounts {
        if let Some(tenant) = account.tenant.as_ref().filter(|tenant| named.contains(*tenant)) {
            let labels = Labels::of("database", &account.database).and("tenant", tenant);
            tenants.entry(labels).or_default().tally = account.tally();
        }
    }
    for view in state.pools.tenants() {
        if let Some(tenant) = view.tenant.as_ref().filter(|tenant| named.contains(*tenant)) {
            let labels = Labels::of("database", &view.database).and("tenant", tenant);
            let load = &mut tenants.entry(labels).or_default().load;
            load.active += view.active;
            load.waiting += view.waiting;
        }
    }
    for (database, tenant) in noisy.iter().filter(|(_, tenant)| named.contains(*tenant)) {
        tenants.entry(Labels::of("database", database).and("tenant", tenant)).or_default().noisy = true;
    }
    (databases, tenants)
}

fn noisy_tenants(verdict: &PoolVerdict) -> impl Iterator<Item = (&DatabaseName, &TenantName)> {
    verdict.noisy().iter().filter_map(|noisy| Some((&verdict.database, noisy.party.tenant.as_ref()?)))
}

/// Those that are no tenant, such as direct users, have a series only while they are noisy.
fn other_noisy(verdict: &PoolVerdict) -> impl Iterator<Item = Labels> {
    let others = verdict.noisy().iter().filter(|noisy| noisy.party.tenant.is_none());
    others.map(|noisy| Labels::of("database", &verdict.database).and("tenant", &noisy.party.name))
}

fn usage(page: &mut Page, prefix: &str, family: &Family) {
    let tallies = || family.iter().map(|(labels, series)| (labels, &series.tally));
    for (name, help, read) in COUNTERS {
        page.counter(
            &format!("{prefix}{name}"),
            help,
            tallies().map(|(labels, tally)| (labels, read(&tally.totals))),
        );
    }
    page.histogram(
        &format!("{prefix}transaction_duration_seconds"),
        "From a transaction's first message to its last reply, the wait included.",
        tallies().map(|(labels, tally)| (labels, &tally.latency)),
    );
    page.histogram(
        &format!("{prefix}wait_duration_seconds"),
        "A transaction's wait for a server.",
        tallies().map(|(labels, tally)| (labels, &tally.wait)),
    );
}
