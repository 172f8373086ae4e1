//! One check of a database: compare its catalogs with the last reading, and make a new model if need be.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connection::{CheckError, Connection, Source};
use crate::pool::registry::Pools;
use crate::pool::schema::{DatabaseSchema, Failure, Reading};
use crate::postgres::system_catalog::{self, Fingerprint};
use crate::protocol::model::{Catalog, UnprotectedTables};
use crate::util::run_blocking_limited;

/// Past these, the network is taken to have lost the connection.
const POLL_TIMEOUT: Duration = Duration::from_secs(10);
const READING_TIMEOUT: Duration = Duration::from_secs(120);

/// Many databases may be due at once, as after a restart.
pub(super) static THREADS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(4)));

/// What one check leaves for the next.
#[derive(Default)]
pub(super) struct Checker {
    pub(super) connection: Option<Connection>,
    catalog: Option<Arc<Catalog>>,
    /// Whether the published model was made from `catalog`.
    is_modelled: bool,
    /// `None` on a new connection, which may lead to another server and has missed announcements.
    fingerprint: Option<Fingerprint>,
}

impl Checker {
    /// How long PostgreSQL took over the last poll.
    pub(super) fn cost(&self) -> Duration {
        self.fingerprint.as_ref().map_or(Duration::ZERO, Fingerprint::cost)
    }

    pub(super) fn relations(&self) -> usize {
        self.catalog.as_ref().map_or(0, |catalog| catalog.relations.len())
    }

    pub(super) async fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }

    /// Brings the catalog up to date. A connection that was lost since the last check is replaced.
    pub(super) async fn read(
        &mut self,
        sources: &[Source],
        schema: &Arc<DatabaseSchema>,
        is_full: bool,
    ) -> Result<(), CheckError> {
        if let Some(connection) = self.connection.take()
            && self.read_on(connection, schema, is_full).await.is_ok()
        {
            return Ok(());
        }
        schema.expire();
        self.fingerprint = None;
        let connection = Connection::open(sources, schema).await?;
        self.read_on(connection, schema, true).await
    }

    /// Keeps the connection only if all went well, and so not if it is cancelled in mid-query.
    async fn read_on(
        &mut self,
        mut connection: Connection,
        schema: &DatabaseSchema,
        is_full: bool,
    ) -> Result<(), CheckError> {
        schema.logins.read(&connection.client).await;
        let mut is_unchanged = false;
        if let Some(known) = self.fingerprint.take().filter(|_| !is_full) {
            let poll = timeout(POLL_TIMEOUT, system_catalog::fingerprint(&connection.client, Some(&known)));
            let seen = poll.await.map_err(|_| Failure::Unreachable)??;
            is_unchanged = seen == known;
            self.fingerprint = Some(seen);
            if !is_unchanged {
                schema.note_change();
            }
        }
        if !is_unchanged {
            schema.expire();
            let reading = system_catalog::read(&mut connection.client, self.catalog.as_deref());
            let catalog = timeout(READING_TIMEOUT, reading).await.map_err(|_| Failure::Unreachable)??;
            self.fingerprint = Some(Fingerprint::of(&catalog));
            let is_same = |old: &Arc<Catalog>| {
                (&old.stamps, old.major_version, &old.search_path)
                    == (&catalog.stamps, catalog.major_version, &catalog.search_path)
            };
            if !self.catalog.as_ref().is_some_and(is_same) {
                (self.catalog, self.is_modelled) = (Some(catalog.into()), false);
            }
        }
        self.connection = Some(connection);
        Ok(())
    }

    /// The model of the last catalog under the policy in force, and the version of the configuration.
    pub(super) async fn model(
        &mut self,
        pools: &Pools,
        schema: &DatabaseSchema,
    ) -> Result<(Reading, u64), CheckError> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let old = schema.reading();
        let (version, occupancy) = pools.schemas.occupancy(&schema.key).await;
        // The last transactions of a tenant that has been removed run under the policy that they began with.
        let occupancy = occupancy.unwrap_or_else(|| old.occupancy.clone());
        let is_same_policy =
            Arc::ptr_eq(&occupancy, &old.occupancy) || occupancy.policy == old.occupancy.policy;
        let Some(catalog) = self.catalog.clone().filter(|_| !(self.is_modelled && is_same_policy)) else {
            return Ok((Reading { occupancy, ..old }, version));
        };
        schema.expire();
        let (input, before) = (occupancy.clone(), old.model);
        let model =
            run_blocking_limited(&THREADS, move || Arc::new(before.followed_by(&catalog, &input.policy)));
        let model = model.await.ok_or(Failure::Query)?;
        self.is_modelled = true;
        let serves_tenants =
            model.is_read() || occupancy.policy.unprotected_tables == UnprotectedTables::Allow;
        let generation = if model.is_read() { GENERATIONS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        Ok((Reading { model, generation, occupancy, serves_tenants }, version))
    }
}
