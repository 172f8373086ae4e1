//! The part of a move that takes a tenant's rows from one database to another.

use std::io::SeekFrom;
use std::time::Duration;

use tokio::io::AsyncSeekExt;
use tokio_postgres::Client;

use super::Operator;
use super::error::{Result, refuse};
use super::placement::{PlacementMap, TenantDatabase, is_same_database};
use super::rows::{
    Archive, Audience, CommonRows, Existing, Extent, Footprint, Manifest, ensure_movable, load, raise_fence,
    save,
};
use crate::config::tenancy::{Placement, Tenant};

/// The source and destination for one configured database, with a connection to each.
pub(super) struct DatabaseMove<'a> {
    pub(super) from: TenantDatabase<'a>,
    pub(super) to: TenantDatabase<'a>,
    source: Client,
    target: Client,
}

/// Pairs each source with its destination. Only rows move between a shared database and one of the tenant's own.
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
    let extent = match extents.iter().all(|extent| *extent == extents[0]) {
        true => extents[0],
        false if extents.contains(&Extent::Schema) => {
            refuse!("another tenant uses the schema at one of the two ends")
        }
        false => Extent::Rows,
    };
    let mut ends: Vec<_> = sources.into_iter().zip(targets).collect();
    for (from, to) in &mut ends {
        (from.scope.extent, to.scope.extent) = (extent, extent);
    }
    Ok(ends)
}

impl<'a> DatabaseMove<'a> {
    pub(super) async fn connect(from: TenantDatabase<'a>, to: TenantDatabase<'a>) -> Result<Self> {
        Ok(Self { source: from.connect().await?, target: to.connect().await?, from, to })
    }

    /// Refuses whatever can be seen to go wrong before the tenant is held.
    pub(super) async fn check(&mut self, existing: Existing) -> Result<()> {
        // Clearing the old copy would delete the only one.
        if is_same_database(&self.source, &self.target).await? {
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
        let counts = there.counts(&self.target).await?;
        match counts.iter().find(|(_, rows)| *rows > 0 && existing == Existing::Refuse) {
            Some((table, _)) => {
                refuse!("the tenant already has rows in {table} there; pass --replace to delete them")
            }
            None => Ok(()),
        }
    }

    /// The tables at the source that belong to no tenant.
    pub(super) async fn common_tables(&self) -> Result<Vec<String>> {
        let common = Footprint::discover(&self.source, &self.from.scope).await?.common;
        Ok(common.into_iter().map(|table| table.label).collect())
    }

    /// Fences the source, and then copies and verifies the rows.
    pub(super) async fn copy(&mut self, operator: &Operator, timeout: Duration) -> Result<Manifest> {
        let Self { from, to, source, target } = self;
        let footprint = Footprint::discover(source, &from.scope).await?;
        raise_fence(source, &footprint, timeout).await?;
        footprint.ensure_self_contained(source).await?;
        // It has no name, so no crash can leave a tenant's rows on this disk.
        let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
        save(source, &from.scope, Audience::Landlord, &mut file, &operator.progress("reading")).await?;
        file.seek(SeekFrom::Start(0)).await?;
        let archive = Archive::open(file).await?;
        load(
            target,
            &to.scope,
            archive,
            (Existing::Replace, CommonRows::MustMatch),
            &operator.progress("writing"),
        )
        .await
    }
}
