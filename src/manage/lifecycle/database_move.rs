//! The part of a move that takes a tenant's rows from one database to another.

use std::time::Duration;

use indicatif::ProgressBar;
use tokio_postgres::Client;

use super::error::{Result, refuse};
use super::placement::{PlacementMap, TenantDatabase, is_same_database};
use super::rows::{
    Existing, Extent, Footprint, Mirror, Removal, Scope, ensure_movable, ensure_twins, move_session_name,
    purge,
};
use crate::config::tenancy::{Placement, Tenant};

/// A shorter `--timeout` would end a move over a lock that others hold only for a moment.
const SHORTEST_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The source and destination for one configured database, with a connection to each.
pub(super) struct DatabaseMove<'a> {
    pub(super) from: TenantDatabase<'a>,
    pub(super) to: TenantDatabase<'a>,
    source: Client,
    target: Client,
    timeout: Duration,
    /// What [`Self::check`] allowed.
    existing: Existing,
}

/// Pairs each source with its destination. Only rows move between shared tables and a place of the tenant's own.
pub(super) fn pair_databases<'a>(
    placements: &PlacementMap<'a>,
    tenant: &Tenant,
    destination: &Placement,
) -> Result<Vec<(TenantDatabase<'a>, TenantDatabase<'a>)>> {
    let (sources, targets) =
        (placements.locate(tenant, &tenant.placement)?, placements.locate(tenant, destination)?);
    let names =
        |dbs: &[TenantDatabase<'_>]| dbs.iter().map(|db| db.database.name.to_string()).collect::<Vec<_>>();
    if names(&sources) != names(&targets) {
        let (here, there) = (names(&sources).join(", "), names(&targets).join(", "));
        refuse!("the tenant has rows in {here}, but the destination has a place for {there}");
    }
    let extents: Vec<_> = sources.iter().chain(&targets).map(|db| db.scope.extent).collect();
    let is_new_schema = sources[0].scope.first_schema() != targets[0].scope.first_schema();
    let is_shared_schema =
        |db: &TenantDatabase<'_>| db.scope.own_extent == Extent::Rows && db.scope.first_schema() != "public";
    if is_new_schema && let Some(db) = targets.iter().find(|db| is_shared_schema(db)) {
        refuse!("another tenant uses the schema {} at the destination", db.scope.first_schema());
    }
    let extent = match extents.iter().all(|extent| *extent == extents[0]) {
        true => extents[0],
        false if !is_new_schema && extents.contains(&Extent::Schema) => {
            refuse!("another tenant uses the schema at one of the two ends")
        }
        false if extents.contains(&Extent::Rows) => Extent::Rows,
        // Between a schema and a database, whose `public` then stands for the schema.
        false => Extent::Schema,
    };
    let mut ends: Vec<_> = sources.into_iter().zip(targets).collect();
    for (from, to) in &mut ends {
        let change = from.schema_change(to);
        (from.scope.extent, to.scope.extent) = (extent, extent);
        (from.scope.schema_change, to.scope.schema_change) = (change, change);
    }
    Ok(ends)
}

impl<'a> DatabaseMove<'a> {
    pub(super) async fn connect(
        from: TenantDatabase<'a>,
        to: TenantDatabase<'a>,
        timeout: Duration,
    ) -> Result<Self> {
        let (source, target) = (connect(&from, timeout).await?, connect(&to, timeout).await?);
        Ok(Self { from, to, source, target, timeout, existing: Existing::Refuse })
    }

    /// Refuses whatever can be seen to go wrong before anything is copied.
    pub(super) async fn check(&mut self, existing: Existing) -> Result<()> {
        self.existing = existing;
        // Clearing the old copy would delete the only one.
        if !self.from.scope.is_within_database() && is_same_database(&self.source, &self.target).await? {
            refuse!("{} and {} are the same database", self.from.url, self.to.url);
        }
        self.from.ensure_not_shared(&self.source).await?;
        self.to.ensure_not_shared(&self.target).await?;
        let here = Footprint::discover(&self.source, &self.from.scope).await?;
        let there = Footprint::discover(&self.target, &self.to.scope).await?;
        if here.tables().next().is_none() && !here.common.is_empty() {
            refuse!(
                "no table at {} has the column {}; check tenant_column",
                self.from.url,
                here.scope.tenant_column
            );
        }
        ensure_movable((&mut self.source, &here), (&mut self.target, &there)).await?;
        ensure_twins((&self.source, &here), (&self.target, &there)).await?;
        if self.to.scope.own_extent == Extent::Schema && self.to.scope.extent == Extent::Rows {
            // From the switch on, all that is in the schema counts as the tenant's.
            let whole = Scope { extent: Extent::Schema, ..self.to.scope.clone() };
            Footprint::discover(&self.target, &whole).await?.ensure_exclusive(&self.target).await?;
        }
        let counts = there.counts(&self.target).await?;
        match counts.iter().find(|(_, rows)| *rows > 0 && existing == Existing::Refuse) {
            Some((table, _)) => {
                refuse!("the tenant already has rows in {table} there; pass --replace to delete them")
            }
            None => Ok(()),
        }
    }

    /// The tables in the tenant's own schema or database that the move does not take.
    pub(super) async fn tables_left_behind(&self) -> Result<Vec<String>> {
        let common = Footprint::discover(&self.source, &self.from.scope).await?.common;
        Ok(common.into_iter().filter(|table| table.is_private).map(|table| table.label).collect())
    }

    /// Empties the tenant's place at the destination, and starts to log its changes at the source.
    pub(super) async fn start(self, progress: &ProgressBar) -> Result<Mirror> {
        let Self { from, to, source, mut target, timeout, existing } = self;
        if existing == Existing::Replace {
            let footprint = Footprint::discover(&target, &to.scope).await?;
            purge(&mut target, &footprint, Removal::OfCopy, progress).await?;
        }
        let gate = connect(&from, timeout).await?;
        Mirror::start((source, &from.scope), (target, &to.scope), gate, timeout).await
    }
}

/// Its name lets it be ended from outside. It uses one core, and looks changed rows up by their index.
async fn connect(db: &TenantDatabase<'_>, timeout: Duration) -> Result<Client> {
    let client = db.connect().await?;
    let settings = format!(
        "SET application_name = '{}'; SET lock_timeout = {};
         SET max_parallel_workers_per_gather = 0; SET random_page_cost = 1.1",
        move_session_name(&db.scope),
        timeout.max(SHORTEST_LOCK_TIMEOUT).as_millis()
    );
    client.batch_execute(&settings).await?;
    Ok(client)
}
