//! Holds each new session against the login's earlier ones, and replaces the servers that it shows to be outdated.

use std::sync::Arc;
use std::time::Duration;

use super::connections::Record;
use super::instance::Instance;
use super::now;
use super::server_login::ServerLogin;
use super::server_pool::{Inner, Pool};
use super::vetting::OpenError;
use crate::config::{ServerUrl, TargetSession};
use crate::postgres::dial::DialError;
use crate::scheduler::nanos;

/// How long clients wait for a primary, once its address leads to a standby, before they are given the standby.
const FAILOVER: Duration = Duration::from_secs(5);

/// What the login's next session must be.
pub(super) fn target(pool: &Pool, login: &ServerLogin, url: &ServerUrl) -> TargetSession {
    let seen = login.seen.lock();
    let awaits_primary = seen.has_been_writable
        && seen.read_only_since.is_none_or(|since| now().saturating_sub(since) < nanos(FAILOVER));
    match url.wanted() {
        _ if pool.key.is_replica() => TargetSession::Any,
        TargetSession::Any if awaits_primary => TargetSession::Primary,
        // The monitor has chosen the host.
        TargetSession::PreferStandby if url.hosts.len() > 1 => TargetSession::Any,
        target => target,
    }
}

pub(super) fn note_session(pool: &Pool, inner: &mut Inner, login: &Arc<ServerLogin>, new: &Instance) {
    let mut seen = login.seen.lock();
    let was_read_only = seen.read_only_since.is_some();
    seen.has_been_writable |= !new.is_read_only;
    seen.read_only_since = new.is_read_only.then(|| seen.read_only_since.unwrap_or_else(now));
    let is_another = seen.started.is_some_and(|started| started != new.started);
    drop(seen);

    let is_its = |record: &Record| Arc::ptr_eq(&record.login, login);
    inner.connections.cut(|record| is_its(record) && new.replaces(&record.backend.instance));
    // A name may lead to several standbys in turn, but to one primary only.
    let is_first_choice = match login.url(&inner.spec.url).target {
        _ if pool.key.is_replica() => false,
        target => target.prefers_primary() && !new.is_standby,
    };
    if is_first_choice && (is_another || was_read_only && !new.is_read_only) {
        tracing::info!(pool = %pool.key, "the primary has changed or restarted, so its connections are replaced");
        inner.reconnect();
    }
    inner.connections.mark_stale(|record| {
        let old = &record.backend.instance;
        is_its(record) && old.started == new.started && old.defaults != new.defaults
    });
    login.seen.lock().started = Some(new.started);
}

/// Closes the login's servers if the failure shows that they should serve no more.
pub(super) fn note_failure(inner: &mut Inner, login: &Arc<ServerLogin>, error: &OpenError) {
    let is_unsuited = matches!(error, OpenError::Dial(DialError::Unsuited(_)));
    if is_unsuited {
        login.seen.lock().read_only_since.get_or_insert_with(now);
    }
    if error.bars_role() || is_unsuited && login.url(&inner.spec.url).wanted() != TargetSession::Any {
        inner.connections.mark_stale(|record| Arc::ptr_eq(&record.login, login));
        inner.connections.lost_one = true;
    }
}
