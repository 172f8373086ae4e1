//! What the watcher reads of a database's state, and how it records its checks there.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::{CROWDED_FOR, DatabaseSchema, FALSE_ALARMS_KEPT, State};
use crate::pool::now;
use crate::pool::schema::{Failure, Reading, SchemaKey};
use crate::protocol::model::UnprotectedTables;
use crate::scheduler::nanos;

impl DatabaseSchema {
    pub(crate) fn is_requested(&self) -> bool {
        let state = self.state.lock();
        state.requested.max(state.polled) > state.finished
    }

    pub(crate) fn is_suspected(&self) -> bool {
        let state = self.state.lock();
        state.suspected > state.finished
    }

    pub(crate) fn reading(&self) -> Reading {
        self.state.lock().reading.clone()
    }

    pub(crate) fn tenant_roles(&self) -> Vec<Arc<str>> {
        self.state.lock().tenant_roles.iter().cloned().collect()
    }

    /// Returns the check's number, and whether it must take in all catalogs.
    pub(crate) fn start_check(&self) -> (u64, bool) {
        let mut state = self.state.lock();
        state.started += 1;
        (state.started, state.requested.max(state.suspected) > state.finished)
    }

    /// Publishes what a check found, under the policy of this `version` of the configuration.
    pub(crate) fn finish_check(&self, check: u64, reading: Reading, version: u64, failure: Option<Failure>) {
        let mut state = self.state.lock();
        let is_current = failure.is_none() && state.suspected <= check;
        if reading.generation != state.reading.generation {
            state.false_alarms.0 = 0;
        } else if state.awaited > state.finished {
            let (count, latest) = state.false_alarms;
            state.false_alarms =
                (if latest.elapsed() > FALSE_ALARMS_KEPT { 1 } else { count + 1 }, Instant::now());
        }
        (state.finished, state.failure) = (check, failure);
        self.replace(&mut state, reading, is_current);
        self.is_changing.store(state.awaited > check, Ordering::Release);
        self.policy_version.fetch_max(version, Ordering::Release);
        self.must_check.store(false, Ordering::Release);
        drop(state);
        self.check_finished.notify_waiters();
    }

    fn replace(&self, state: &mut State, reading: Reading, is_current: bool) {
        // A server that answers also takes DDL, of which nothing would be learnt.
        let is_blind = state.failure == Some(Failure::Query)
            && reading.occupancy.policy.unprotected_tables == UnprotectedTables::Refuse;
        let serves_tenants = reading.serves_tenants && !is_blind;
        let old = std::mem::replace(&mut state.reading, reading);
        if Arc::ptr_eq(&old.model, &state.reading.model) {
            state.set_current(is_current);
        } else {
            state.is_current = is_current;
            state.publish();
            self.findings_outdated.notify_one();
        }
        self.serves_tenants.store(serves_tenants, Ordering::Release);
    }

    /// The check under way has seen a change, and is about to read it.
    pub(crate) fn note_change(&self) {
        let mut state = self.state.lock();
        state.awaited = state.awaited.max(state.started);
        self.is_changing.store(true, Ordering::Release);
    }

    /// The last check is too long ago, or the one under way has seen a change.
    pub(crate) fn expire(&self) {
        self.state.lock().set_current(false);
    }

    pub(crate) fn set_cheap_to_poll(&self, is_cheap: bool) {
        self.state.lock().is_cheap_to_poll = is_cheap;
    }

    pub(crate) fn stop_watching(&self) {
        self.must_check.store(true, Ordering::Release);
        self.expire();
    }

    pub(crate) fn forget(&self, unread: Reading) {
        self.replace(&mut self.state.lock(), unread, false);
    }

    /// Whether the pool has had a server open here within this time.
    pub(crate) fn was_open_within(&self, time: Duration) -> bool {
        now().saturating_sub(self.open_at.load(Ordering::Relaxed)) < nanos(time)
    }

    pub(crate) fn was_used_within(&self, time: Duration) -> bool {
        now().saturating_sub(self.used_at.load(Ordering::Relaxed)) < nanos(time)
    }

    pub(crate) fn set_connected(&self, is_connected: bool, had_backend: bool) {
        let mut state = self.state.lock();
        state.is_connected = is_connected;
        state.closed_at = had_backend.then(Instant::now).or(state.closed_at);
    }

    pub(crate) fn note_crowded(&self) {
        if self.state.lock().crowded_until.replace(Instant::now() + CROWDED_FOR).is_none() {
            let SchemaKey { name, database, .. } = &self.key;
            tracing::warn!(
                database = %name,
                server_database = database,
                "no connection is spare for watching the schema, so changes are seen late: lower max_connections"
            );
        }
        self.wake.notify_one();
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.state.lock().crowded_until.is_some_and(|until| Instant::now() < until)
    }
}
