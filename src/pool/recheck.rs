//! Logs in afresh when something may have changed that only a new session shows: a role, its settings, or the server.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::timeout;

use super::dialling::{self, ConnectError, Plan};
use super::schema::Failure;
use super::server_login::ServerLogin;
use super::server_pool::{Inner, Pool};
use super::vetting::{OpenError, Vetted};
use super::{now, succession};
use crate::config::Host;
use crate::postgres::dial;
use crate::scheduler::{Nanos, nanos};

/// Between the checks of one login: at most; while no watcher can tell of changes; on a server that has always been
/// read-only; and at least.
const SOON: Duration = Duration::from_secs(1);
const UNWATCHED: Duration = Duration::from_secs(2);
const READ_ONLY: Duration = Duration::from_secs(5);
const ROUTINE: Duration = Duration::from_secs(60);
/// A watcher that has read no stamp for this long, and then for `SOON`, is taken to have lost its server.
const STAMP_LIFETIME: Duration = Duration::from_secs(2);
/// For how long a server that has turned read-only is checked at the shortest interval.
const RECENTLY: Duration = Duration::from_secs(60);
/// Checks do not wait for each other, so this bounds how many hang on a silent host, whatever `connect_timeout` is.
const TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
/// A name may give one of several addresses in turn, so a server is kept this long whatever the name gives.
const MIN_AGE: Duration = Duration::from_secs(10);

/// Starts the check that has been due the longest, and the lookup of the pool's names.
pub(super) fn start_due(pool: &Arc<Pool>, inner: &mut Inner, now: Nanos) {
    let records = || inner.connections.records.values().filter(|record| !record.stale);
    let is_for_primary = !pool.key.is_replica() && inner.spec.url.target.prefers_primary();
    let due = records().map(|record| &record.login).filter(|login| is_due(login, is_for_primary, now));
    if let Some(login) = due.min_by_key(|login| login.seen.lock().checked_at).cloned() {
        let stamp = login.schema.load().database.logins.stamp();
        let mut seen = login.seen.lock();
        let is_suspect = seen.is_suspect || seen.stamp != stamp;
        seen.note_checked(now, stamp);
        drop(seen);
        tokio::spawn(check(pool.clone(), login, is_suspect));
    }
    if now.saturating_sub(inner.health.looked_up_at) >= nanos(LOOKUP_INTERVAL) {
        let hosts: HashSet<&Host> = records().map(|it| &it.host).filter(|host| host.is_looked_up()).collect();
        for host in hosts {
            tokio::spawn(look_up(pool.clone(), host.clone()));
        }
        inner.health.looked_up_at = now;
    }
}

fn is_due(login: &ServerLogin, is_for_primary: bool, now: Nanos) -> bool {
    let (view, mut seen) = (login.schema.load(), login.seen.lock());
    let has_passed = |since: Nanos, time| now.saturating_sub(since) >= nanos(time);
    let (schema, stamp) = (&view.database, view.database.logins.stamp());
    // The watcher's first stamp stands for what the first server found, unless it came much later.
    if seen.stamp.is_none() && !has_passed(seen.checked_at, SOON) {
        seen.stamp = stamp;
    }
    let is_unwatched = schema.logins.read_at().is_some_and(|at| has_passed(at, STAMP_LIFETIME))
        && (schema.is_connected() || schema.failure().is_some_and(|failure| failure != Failure::NoRoom));
    seen.unwatched_since = is_unwatched.then(|| seen.unwatched_since.unwrap_or(now));
    let interval = match seen.read_only_since.filter(|_| is_for_primary) {
        _ if seen.is_suspect || seen.stamp != stamp => SOON,
        // The answer would be the same, and each refusal is a line in PostgreSQL's log.
        _ if login.is_refused() => ROUTINE,
        Some(since) if seen.has_been_writable && !has_passed(since, RECENTLY) => SOON,
        _ if seen.unwatched_since.is_some_and(|since| has_passed(since, SOON)) => UNWATCHED,
        Some(_) => READ_ONLY,
        None => ROUTINE,
    };
    has_passed(seen.checked_at, interval)
}

/// A check that was prompted by a sign of change is repeated until it has an answer.
async fn check(pool: Arc<Pool>, login: Arc<ServerLogin>, is_suspect: bool) {
    if let Err(ConnectError::Transient) = log_in(&pool, &login).await {
        login.seen.lock().is_suspect |= is_suspect;
    }
}

/// Opens a connection outside the cap, learns from it, and closes it.
pub(super) async fn log_in(pool: &Pool, login: &Arc<ServerLogin>) -> Result<(), ConnectError> {
    let plan = Plan::new(pool, &pool.lock(), login)?;
    let opened = timeout(TIMEOUT, plan.open()).await.map_err(|_| ConnectError::Transient)?;
    let mut inner = pool.lock();
    if inner.generation != plan.generation {
        return Err(ConnectError::Transient);
    }
    let error = match opened {
        Ok(Vetted { mut server, greeting, backend }) => {
            succession::note_session(pool, &mut inner, login, &backend.instance);
            login.note_greeting(greeting);
            server.send_terminate();
            return Ok(());
        }
        Err(error) => error,
    };
    succession::note_failure(&mut inner, login, &error);
    match &error {
        OpenError::Dial(cause) if cause.is_transient() => {
            // The next dial takes its place, and learns the same.
            let evicted =
                cause.is_full().then(|| inner.connections.evict(|it| Arc::ptr_eq(&it.login, login)));
            evicted.flatten().iter_mut().for_each(|server| server.send_terminate());
            Err(ConnectError::Transient)
        }
        // A password in the configuration is often changed a little after PostgreSQL's, and that must not be an outage.
        _ if !error.bars_role() && !login.key.is_clients_own && login.greeting().is_some() => {
            tracing::error!(pool = %pool.key, url = %plan.url, "no further server can be opened: {error}");
            Ok(())
        }
        _ => Err(ConnectError::Refused(dialling::refuse(pool, login, &plan.url, &error))),
    }
}

/// Replaces the servers at an address that their host's name no longer has.
async fn look_up(pool: Arc<Pool>, host: Host) {
    let Ok(found) = dial::resolve(&host).await else { return };
    let (now, mut inner) = (now(), pool.lock());
    inner.connections.mark_stale(|record| {
        let has_moved = record.host == host && found.iter().all(|it| it.ip() != record.backend.address);
        // A fresh login tells at once if there is another primary.
        record.login.seen.lock().is_suspect |= has_moved && !record.stale;
        has_moved && now.saturating_sub(record.opened) >= nanos(MIN_AGE)
    });
}
