//! Probes, on connections of their own, of which host is the primary and how far each replica lags.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use super::lease::login_error;
use super::probe::{Prober, Progress, Reading, probe};
use super::registry::Pools;
use super::server_pool::{Inner, Pool};
use super::spec::{Purpose, Site, Spec};
use crate::config::{Host, ServerUrl, TargetSession};
use crate::postgres::dial::{self, DialError};

/// A host gets at least this long to answer, however often it is probed.
const MIN_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A replica that has missed a probe is silent if it then gives no sign of life for this long.
const SILENT_AFTER: Duration = Duration::from_millis(1500);
/// Failed dials bring the next probe forward, but no closer than this.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

type Readings<'a> = [(&'a Host, Result<Reading, DialError>)];

#[derive(Default)]
struct Monitor {
    probers: HashMap<ServerUrl, Prober>,
    progress: Progress,
}

pub(super) fn is_needed(pool: &Pool, spec: &Spec) -> bool {
    !pool.key.is_replica() && (spec.url.hosts.len() > 1 || spec.has_replicas)
}

/// Watches a primary's pool and its replicas' for as long as the pool exists and needs it.
pub(super) async fn watch(pools: Arc<Pools>, pool: Arc<Pool>) {
    let mut monitor = Monitor::default();
    loop {
        let spec = {
            let mut inner = pool.lock();
            if inner.dropped || !is_needed(&pool, &inner.spec) {
                inner.health.monitored = false;
                return;
            }
            inner.spec.clone()
        };
        let is_its_replica = |other: &Arc<Pool>| {
            other.key.is_replica()
                && (&other.key.database, &other.key.site) == (&pool.key.database, &pool.key.site)
        };
        let mut replicas = pools.all();
        replicas.retain(|other| pool.key.purpose == Purpose::Primary && is_its_replica(other));
        let start = Instant::now();
        monitor.round(&pool, &spec, &replicas).await;
        sleep(MIN_INTERVAL.min(spec.health_interval)).await;
        let _ = timeout(spec.health_interval.saturating_sub(start.elapsed()), pool.recheck.notified()).await;
    }
}

impl Monitor {
    async fn round(&mut self, pool: &Pool, spec: &Spec, replicas: &[Arc<Pool>]) {
        let Some(login) = probe_login(pool, spec) else { return };
        let max_wait = spec.health_interval.max(MIN_PROBE_TIMEOUT);
        let mut earlier = std::mem::take(&mut self.probers);
        let mut of_hosts = Vec::new();
        for host in &spec.url.hosts {
            let url = login.at(host);
            let kept = earlier.remove(&url);
            of_hosts.push(async move {
                let mut probed = probe(kept, &url, max_wait).await;
                if let Ok((_, reading)) = &mut probed {
                    note_promotion(pool, spec, host, reading);
                }
                (url, probed)
            });
        }
        let mut of_replicas = Vec::new();
        for replica in replicas {
            let url = ServerUrl { target: TargetSession::Any, ..replica.lock().spec.url.clone() };
            let kept = earlier.remove(&url);
            of_replicas.push(async move {
                let probed = probe(kept, &url, max_wait).await;
                if matches!(probed, Err(DialError::Timeout(_))) {
                    tokio::spawn(leave_if_silent(replica.clone()));
                }
                (url, probed)
            });
        }
        let (of_hosts, of_replicas) = join(join_all(of_hosts), join_all(of_replicas)).await;
        let mut keep = |(url, probed): (ServerUrl, Result<(Prober, Reading), DialError>)| {
            let (prober, reading) = probed?;
            self.probers.insert(url, prober);
            Ok(reading)
        };
        let of_hosts: Vec<_> = spec.url.hosts.iter().zip(of_hosts.into_iter().map(&mut keep)).collect();
        let of_replicas: Vec<_> = of_replicas.into_iter().map(keep).collect();
        if let Some(primary) = follow_best(pool, spec, &of_hosts) {
            self.progress.record(&primary);
        }
        for (replica, reading) in replicas.iter().zip(of_replicas) {
            update_replica(replica, reading, &self.progress);
        }
    }
}

/// The pool's own role if it has one, and otherwise a client's, if possible one that has got in before.
fn probe_login(pool: &Pool, spec: &Spec) -> Option<ServerUrl> {
    if !spec.url.user.is_empty() && !matches!(pool.key.site, Site::Own(_)) {
        return Some(spec.url.clone());
    }
    let inner = pool.lock();
    let logins = inner.logins.values().filter(|login| !login.url(&spec.url).user.is_empty());
    logins.max_by_key(|login| login.greeting().is_some()).map(|login| login.url(&spec.url))
}

/// Completes a reading with the host's timeline, and follows a promotion without waiting for hosts that are silent.
fn note_promotion(pool: &Pool, spec: &Spec, host: &Host, reading: &mut Reading) {
    let mut inner = pool.lock();
    if inner.spec.url != spec.url {
        return;
    }
    let health = &mut inner.health;
    reading.timeline = health.timeline_of(host, reading.is_standby, reading.timeline);
    let is_newer = health.primary.is_some() && reading.timeline > Some(health.timeline);
    if is_newer && spec.url.target.prefers_primary() && fits(spec, reading) {
        follow(pool, &mut inner, host, reading);
    }
}

fn fits(spec: &Spec, reading: &Reading) -> bool {
    spec.url.wanted().accepts(reading.is_standby, reading.is_read_only)
}

/// Points the pool at the primary on the highest timeline, or at the standby that the URL asks for.
/// It stays put if there is a tie or none.
fn follow_best(pool: &Pool, spec: &Spec, readings: &Readings<'_>) -> Option<Reading> {
    let mut inner = pool.lock();
    if inner.spec.url != spec.url {
        return None;
    }
    let health = &mut inner.health;
    let is_current = |host: &Host| health.primary.as_ref() == Some(host);
    let answers = readings.iter().filter_map(|(host, reading)| Some((*host, *reading.as_ref().ok()?)));
    let best = answers
        .filter(|(_, reading)| fits(spec, reading))
        .filter(|(host, reading)| reading.timeline.is_none_or(|it| it >= health.timeline) || is_current(host))
        .rev()
        .max_by_key(|(host, reading)| (reading.is_standby, reading.timeline, is_current(host)));
    let Some((host, reading)) = best else {
        let errors = || readings.iter().filter_map(|(_, reading)| reading.as_ref().err());
        let lasting = errors().find(|error| !error.is_transient());
        health.refusal = lasting.map(|error| login_error(pool, error));
        let wanted = if spec.url.target.prefers_primary() { "primary" } else { "standby" };
        match lasting.or_else(|| errors().next()) {
            Some(error) => health.note_unreachable(&pool.key, &format_args!("no {wanted} answers: {error}")),
            None => health.note_unreachable(&pool.key, &format_args!("no host is the {wanted}")),
        }
        return None;
    };
    follow(pool, &mut inner, host, &reading);
    Some(reading)
}

fn follow(pool: &Pool, inner: &mut Inner, host: &Host, reading: &Reading) {
    let health = &mut inner.health;
    let is_promoted = reading.timeline > Some(health.timeline) && inner.spec.url.target.prefers_primary();
    health.note_reached(&pool.key);
    (health.timeline, health.refusal) = (reading.timeline.unwrap_or(health.timeline), None);
    if health.primary.replace(host.clone()).is_some_and(|former| former != *host) {
        let kind = if reading.is_standby { "standby" } else { "primary" };
        tracing::warn!(pool = %pool.key, %host, "following a new {kind}");
        // Whatever the old primary still commits is lost. With no promotion, both hosts may be one server.
        inner.connections.cut(|record| is_promoted && record.host != *host);
        inner.reconnect();
    }
}

/// Fails the transactions on a replica that is gone. One that is merely too busy to be probed keeps them.
async fn leave_if_silent(pool: Arc<Pool>) {
    let host = {
        let inner = pool.lock();
        inner.host(&pool.key).filter(|_| inner.connections.open() > 0)
    };
    if let Some(host) = host
        && dial::is_silent(&host, SILENT_AFTER).await
    {
        tracing::warn!(pool = %pool.key, "the replica is silent, so its transactions are failed");
        let mut inner = pool.lock();
        inner.generation += 1;
        inner.health.reachable = Some(false);
        inner.connections.cut(|_| true);
    }
}

fn update_replica(pool: &Pool, reading: Result<Reading, DialError>, progress: &Progress) {
    let mut inner = pool.lock();
    let max_lag = inner.spec.max_replica_lag;
    let health = &mut inner.health;
    match &reading {
        Ok(_) => health.note_reached(&pool.key),
        Err(error) => health.note_unreachable(&pool.key, error),
    }
    // A promoted replica no longer follows the primary, so how far it is behind cannot be told.
    health.lag = reading.ok().filter(|reading| reading.is_standby).and_then(|reading| progress.lag(&reading));
    let fit = health.lag.is_some_and(|lag| lag <= max_lag);
    match (std::mem::replace(&mut health.fit, fit), fit) {
        (false, true) => tracing::info!(pool = %pool.key, "the replica serves read-only transactions"),
        (true, false) => tracing::warn!(pool = %pool.key, lag = ?health.lag, "the replica is out of service"),
        _ => {}
    }
}
