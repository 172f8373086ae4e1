//! Probes, on connections of their own, of which host is the primary and how far each replica lags.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use super::lease::login_error;
use super::registry::Pools;
use super::server_pool::Pool;
use super::spec::{Purpose, Site, Spec};
use crate::config::{Host, ServerUrl};
use crate::postgres::dial::{self, DialError};
use crate::postgres::net::Stream;

/// Whether the host is a standby, its position in the WAL, and a primary's timeline.
const PROBE_SQL: &str = "SET LOCAL search_path = pg_catalog; SELECT standby, \
    (CASE WHEN standby THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - '0/0')::text, \
    CASE WHEN standby THEN '0' ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END \
    FROM pg_is_in_recovery() AS standby";
/// A host gets at least this long to answer, however often it is probed.
const MIN_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Failed dials bring the next probe forward, but no closer than this.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_SAMPLES: usize = 4096;

#[derive(Clone, Copy)]
struct Reading {
    standby: bool,
    position: u64,
    timeline: u32,
}

/// A host that answered, with the connection to ask it on next time.
struct Probed {
    url: ServerUrl,
    stream: Stream,
    reading: Reading,
}

/// Each position that the primary has been seen at, with the first time it was.
#[derive(Default)]
struct History(VecDeque<(u64, Instant)>);

#[derive(Default)]
struct Monitor {
    connections: HashMap<ServerUrl, Stream>,
    history: History,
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
        monitor.round(&pool, &spec, &replicas).await;
        sleep(MIN_INTERVAL.min(spec.health_interval)).await;
        let _ = timeout(spec.health_interval.saturating_sub(MIN_INTERVAL), pool.recheck.notified()).await;
    }
}

impl Monitor {
    async fn round(&mut self, pool: &Pool, spec: &Spec, replicas: &[Arc<Pool>]) {
        let Some(url) = probe_login(pool, spec) else { return };
        let hosts = spec.url.hosts.iter().map(|host| ServerUrl { hosts: vec![host.clone()], ..url.clone() });
        let replica_urls = replicas.iter().map(|replica| replica.lock().spec.url.clone());
        let max_wait = spec.health_interval.max(MIN_PROBE_TIMEOUT);
        let mut earlier = std::mem::take(&mut self.connections);
        let mut start = |url: ServerUrl| probe(earlier.remove(&url), url, max_wait);
        let probes =
            (join_all(hosts.map(&mut start).collect::<Vec<_>>()), join_all(replica_urls.map(&mut start)));
        let (of_hosts, of_replicas) = join(probes.0, probes.1).await;
        let mut keep = |probed: Result<Probed, DialError>| {
            let Probed { url, stream, reading } = probed?;
            self.connections.insert(url, stream);
            Ok(reading)
        };
        let of_hosts: Vec<_> = spec.url.hosts.iter().zip(of_hosts.into_iter().map(&mut keep)).collect();
        let of_replicas: Vec<_> = of_replicas.into_iter().map(keep).collect();
        if let Some(primary) = follow_primary(pool, spec, &of_hosts) {
            self.history.record(primary.position, Instant::now());
        }
        for (replica, reading) in replicas.iter().zip(of_replicas) {
            update_replica(replica, reading, &self.history);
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

async fn probe(mut kept: Option<Stream>, url: ServerUrl, max_wait: Duration) -> Result<Probed, DialError> {
    let attempt = async {
        let mut stream = match kept.take_if(|stream| !stream.is_closed()) {
            Some(stream) => stream,
            None => dial::dial_internal(&url).await?,
        };
        // A host that fails the query may mend by itself, unlike one that refuses the login.
        let columns = dial::ask(&mut stream, PROBE_SQL).await.map_err(std::io::Error::other)?;
        let strange = || DialError::Protocol("a strange reply to the health probe".into());
        Ok(Probed { reading: Reading::of(&columns).ok_or_else(strange)?, url, stream })
    };
    timeout(max_wait, attempt).await.unwrap_or(Err(DialError::Timeout(max_wait)))
}

impl Reading {
    fn of(columns: &[Option<String>]) -> Option<Self> {
        let [Some(standby), Some(position), Some(timeline)] = columns else { return None };
        let (position, timeline) = (position.parse().ok()?, u32::from_str_radix(timeline, 16).ok()?);
        Some(Self { standby: standby == "t", position, timeline })
    }
}

/// Points the pool at the primary on the highest timeline, staying put if there is a tie or none.
fn follow_primary(
    pool: &Pool,
    spec: &Spec,
    readings: &[(&Host, Result<Reading, DialError>)],
) -> Option<Reading> {
    let mut inner = pool.lock();
    if inner.spec.url != spec.url {
        return None;
    }
    let health = &mut inner.health;
    let primaries = readings.iter().filter_map(|(host, reading)| Some((*host, *reading.as_ref().ok()?)));
    let best = primaries
        .filter(|(host, reading)| {
            !reading.standby && (reading.timeline >= health.timeline || health.primary.as_ref() == Some(host))
        })
        .rev()
        .max_by_key(|(host, reading)| (reading.timeline, health.primary.as_ref() == Some(host)));
    let Some((host, reading)) = best else {
        let errors = || readings.iter().filter_map(|(_, reading)| reading.as_ref().err());
        let lasting = errors().find(|error| !error.is_transient());
        health.refusal = lasting.map(|error| login_error(pool, error));
        match lasting.or_else(|| errors().next()) {
            Some(error) => health.note_unreachable(&pool.key, &format_args!("no primary answers: {error}")),
            None => health.note_unreachable(&pool.key, &"no host is the primary"),
        }
        return None;
    };
    health.note_reached(&pool.key);
    (health.timeline, health.refusal) = (reading.timeline, None);
    if health.primary.replace(host.clone()).is_some_and(|former| former != *host) {
        tracing::warn!(pool = %pool.key, %host, "following a new primary");
        inner.reconnect();
    }
    Some(reading)
}

fn update_replica(pool: &Pool, reading: Result<Reading, DialError>, history: &History) {
    let mut inner = pool.lock();
    let max_lag = inner.spec.max_replica_lag;
    let health = &mut inner.health;
    match &reading {
        Ok(_) => health.note_reached(&pool.key),
        Err(error) => health.note_unreachable(&pool.key, error),
    }
    // A promoted replica no longer follows the primary, so how far it is behind cannot be told.
    health.lag =
        reading.ok().filter(|reading| reading.standby).and_then(|reading| history.lag(reading.position));
    let fit = health.lag.is_some_and(|lag| lag <= max_lag);
    match (std::mem::replace(&mut health.fit, fit), fit) {
        (false, true) => tracing::info!(pool = %pool.key, "the replica serves read-only transactions"),
        (true, false) => tracing::warn!(pool = %pool.key, lag = ?health.lag, "the replica is out of service"),
        _ => {}
    }
}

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
