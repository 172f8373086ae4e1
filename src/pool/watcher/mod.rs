//! Keeps the model of each database in use current, by one task and at most one connection for each.

mod check;
mod connection;
mod findings;
#[cfg(test)]
mod tests;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::check::Checker;
use self::connection::{CheckError, Source};
pub(crate) use self::findings::{ExposureView, Verdict};
use super::registry::Pools;
use super::schema::{DatabaseSchema, Failure, SchemaKey};
use super::server_pool::Controls;

/// Polls are spaced to take about a sixtieth of a core in PostgreSQL, as far as a change is still seen within a
/// second, and never more than a tenth.
const SHORTEST_POLL: Duration = Duration::from_millis(250);
const LONGEST_POLL: Duration = Duration::from_millis(700);
const USUAL_SPACING: u32 = 60;
const LEAST_SPACING: u32 = 10;
/// A transaction that ran dynamic SQL waits for a poll, whose cost grows with the number of relations.
const MAX_RELATIONS_POLLED_ON_DEMAND: usize = 2_000;
/// Between checks that each need a new connection, because the server is full or the last one failed.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(3);
/// The least time after a failure, even if somebody waits.
const RETRY: Duration = Duration::from_millis(100);
/// A model is current for this long after the start of the check that confirmed it.
const CURRENT_FOR: Duration = Duration::from_secs(2);
/// A database is watched while the pool has a server open there. A tenant's own must also have been used lately.
const OPEN_WITHIN: Duration = Duration::from_secs(1);
const USED_WITHIN: Duration = Duration::from_secs(5);
/// The model of a tenant's own database is dropped once it has had no server for this long.
const KEEP_MODEL: Duration = Duration::from_secs(60);
/// How often a check under way looks whether its connection is still the right one.
const TICK: Duration = Duration::from_millis(100);
const UNWATCHED_TICK: Duration = Duration::from_secs(5);

pub(super) async fn start_watchers(pools: Arc<Pools>) {
    loop {
        for schema in pools.schemas.added().await {
            let controls = pools.controls(&schema.key.name);
            let (checker, confirmed) = (Checker::default(), Instant::now());
            let mut watcher =
                Watcher { pools: pools.clone(), schema, controls, checker, confirmed, logged: None };
            tokio::spawn(async move {
                let schema = watcher.schema.clone();
                tokio::select! {
                    () = watcher.run() => {}
                    () = findings::report(&schema) => {}
                }
            });
        }
    }
}

struct Watcher {
    pools: Arc<Pools>,
    schema: Arc<DatabaseSchema>,
    controls: Arc<Controls>,
    checker: Checker,
    /// When the last successful check began.
    confirmed: Instant,
    /// The failure that the log last told of.
    logged: Option<Failure>,
}

/// When the next check is due, if nobody waits for it.
#[derive(Clone, Copy)]
struct Schedule {
    poll: Instant,
    /// If DDL is announced. Anyone may send that notification, so idle ones must not keep PostgreSQL busy.
    announced: Instant,
}

impl Watcher {
    async fn run(&mut self) {
        while self.await_request().await {
            loop {
                let schedule = Box::pin(self.check()).await;
                if !self.await_next_check(schedule).await {
                    break;
                }
            }
            self.schema.stop_watching();
            self.checker.disconnect().await;
        }
    }

    /// Waits while the database is not watched. False once nothing refers to it.
    async fn await_request(&mut self) -> bool {
        while !self.schema.is_requested() {
            let (schemas, schema) = (&self.pools.schemas, &self.schema);
            if timeout(UNWATCHED_TICK, schema.wake.notified()).await.is_ok()
                || schemas.is_configured(&schema.key)
            {
                continue;
            }
            if schemas.remove_if_unused(schema) {
                return false;
            }
            if schema.reading().generation != 0 && !schema.was_open_within(KEEP_MODEL) {
                self.checker = Checker::default();
                schema.forget(schemas.unread());
            }
        }
        true
    }

    /// False if the database is to be watched no longer.
    async fn await_next_check(&mut self, schedule: Schedule) -> bool {
        loop {
            let is_outdated = self.checker.connection.as_ref().is_some_and(|it| it.source.is_outdated());
            if is_outdated || self.schema.is_crowded() {
                self.checker.disconnect().await;
            }
            let (schema, now) = (&self.schema, Instant::now());
            if schema.is_requested() {
                return true;
            }
            if !self.is_in_use() {
                return false;
            }
            let due = if schema.is_suspected() { schedule.announced } else { schedule.poll };
            if is_outdated || now >= due {
                return true;
            }
            if now >= self.confirmed + CURRENT_FOR {
                schema.expire();
            }
            let _ = timeout_at(due.min(now + SHORTEST_POLL), schema.wake.notified()).await;
        }
    }

    fn is_in_use(&self) -> bool {
        let schema = &self.schema;
        !self.controls.gate.is_closed()
            && schema.was_open_within(OPEN_WITHIN)
            && (schema.was_used_within(USED_WITHIN) || self.pools.schemas.is_configured(&schema.key))
    }

    async fn check(&mut self) -> Schedule {
        let (start, old) = (Instant::now(), self.schema.reading().generation);
        let (number, is_full) = self.schema.start_check();
        let Some(mut outcome) = self.read(is_full).await else {
            self.schema.stop_watching();
            return Schedule { poll: start, announced: start };
        };
        let (reading, version) =
            self.checker.model(&self.pools, &self.schema).await.unwrap_or_else(|error| {
                outcome = Err(error);
                (self.schema.reading(), 0)
            });
        if outcome.is_ok() && !reading.model.is_read() {
            outcome = Err(Failure::TooLarge.into());
        }
        if self.schema.is_crowded() {
            self.checker.disconnect().await;
        }
        self.log(outcome.as_ref().err());
        let (failure, has_changed) = (outcome.err().map(|error| error.failure), reading.generation != old);
        if has_changed {
            let SchemaKey { name, database, .. } = &self.schema.key;
            tracing::debug!(database = %name, server_database = database, took = ?start.elapsed(), "read the schema");
        }
        self.schema.set_cheap_to_poll(self.checker.relations() <= MAX_RELATIONS_POLLED_ON_DEMAND);
        self.schema.finish_check(number, reading, version, failure.clone());
        match failure {
            None => self.confirmed = start,
            Some(_) => sleep(RETRY).await,
        }
        let took = if is_full && !has_changed { start.elapsed() } else { Duration::ZERO };
        self.schedule(failure.as_ref(), took)
    }

    /// `None` if the pool has moved to another server meanwhile.
    async fn read(&mut self, is_full: bool) -> Option<Result<(), CheckError>> {
        let sources = match &self.checker.connection {
            Some(connection) if !connection.client.is_closed() => vec![connection.source.clone()],
            _ => match Source::all(&self.pools, &self.schema.key) {
                Ok(sources) => sources,
                Err(failure) => return Some(Err(failure.into())),
            },
        };
        let mut reading = pin!(self.checker.read(&sources, &self.schema, is_full));
        loop {
            let outcome = timeout(TICK, &mut reading).await;
            if sources.iter().any(Source::is_outdated) {
                return None;
            }
            match outcome {
                Ok(outcome) => return Some(outcome),
                Err(_) if self.confirmed.elapsed() >= CURRENT_FOR => self.schema.expire(),
                Err(_) => {}
            }
        }
    }

    /// `wasted` is the time of a full check that found no change.
    fn schedule(&self, failure: Option<&Failure>, wasted: Duration) -> Schedule {
        let (now, cost) = (Instant::now(), self.checker.cost());
        let poll = match failure {
            Some(Failure::Unreachable) => LONGEST_POLL,
            _ if self.checker.connection.is_none() => RECONNECT_INTERVAL,
            _ => (cost * USUAL_SPACING).clamp(SHORTEST_POLL, LONGEST_POLL).max(cost * LEAST_SPACING),
        };
        let announced = if failure.is_some() { poll } else { LONGEST_POLL.min(wasted * LEAST_SPACING) };
        Schedule { poll: now + poll, announced: now + announced }
    }

    fn log(&mut self, error: Option<&CheckError>) {
        let SchemaKey { name, database, .. } = &self.schema.key;
        // The pool reports an outage, and the lack of room has its own line.
        let error = match error {
            Some(CheckError { failure: Failure::Unreachable | Failure::NoRoom, cause }) => {
                return tracing::debug!(database = %name, server_database = database, "cannot read the schema: {cause}");
            }
            other => other,
        };
        let failure = error.map(|error| error.failure.clone());
        if std::mem::replace(&mut self.logged, failure.clone()) == failure {
            return;
        }
        match error {
            Some(CheckError { cause, .. }) => {
                tracing::warn!(database = %name, server_database = database, "cannot read the schema: {cause}");
            }
            None => {
                tracing::info!(database = %name, server_database = database, "the schema can be read again")
            }
        }
    }
}
