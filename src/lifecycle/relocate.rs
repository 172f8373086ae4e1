//! `tenant move`: prepare, hold, drain, fence, copy and verify, switch, and clear the old copy.
//!
//! The switch is one transaction on the catalog. Before it, any failure is undone; after it, only the
//! old copy remains to be deleted.

use std::io::SeekFrom;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::AsyncSeekExt;
use tokio_postgres::Client;

use super::command::Move;
use super::desk::{Desk, Edit, Plan};
use super::error::{Context, Error, Result, refuse};
use super::inspect::describe;
use super::provision::{Furnishing, provision};
use super::rows::{Archive, Existing, Extent, Footprint, load, raise_fence, save};
use super::site::{Atlas, Site};
use super::{Items, Operator, recover};
use crate::catalog;
use crate::config::{Config, Identifier, Parse};
use crate::telemetry::with_causes;
use crate::tenancy::{Placement, Tenant};

/// The way from one of the configuration's databases to its new place, with both ends connected.
struct Leg<'a> {
    from: Site<'a>,
    to: Site<'a>,
    source: Client,
    target: Client,
}

pub(super) async fn relocate(config: &Arc<Config>, operator: &Operator, order: &Move) -> Result<Items> {
    let mut desk = Desk::open(config, &order.name).await?;
    let mut items = Items::default();
    let (tenant, survey) = desk.survey().await?;
    let (from, destination) = (desk.location().await?, order.to.of(&tenant.placement)?);
    if destination == *tenant.placement {
        recover::undo_unfinished(&mut desk).await?;
    } else {
        recover::ensure_settled(&mut desk).await?;
        let atlas = Atlas::new(config, &survey.directory);
        let mut legs = prepare(&desk, &atlas, &tenant, &destination, operator, order, &mut items).await?;
        let extent = legs[0].from.scope.extent;

        let held_at = Instant::now();
        let moved = async {
            let mark = desk.advance(Edit::Hold, Some(Plan::Move { to: order.to.clone(), extent })).await?;
            desk.drain(&mark, order.patience.timeout).await?;
            copy(&mut legs, operator, order.patience.timeout, &mut items).await?;
            desk.advance(Edit::Switch(&order.to), Some(Plan::Clear { at: from, extent, moved: true })).await
        };
        if let Err(cause) = moved.await {
            drop(legs);
            return Err(retreat(desk, &tenant, cause).await);
        }
        items.add("held for", format!("{} ms", held_at.elapsed().as_millis()));
    }
    let place = describe(&destination);
    let cleared = clear_old_copy(&mut desk, operator, order, &mut items).await;
    cleared.context(|| format!("{} is at {place}, but a copy is left over; run this again", order.name))?;
    items.add("result", format!("{} is at {place}", order.name));
    Ok(items)
}

/// Does and checks all that can be while the tenant is still being served.
async fn prepare<'a>(
    desk: &Desk<'_>,
    atlas: &Atlas<'a>,
    tenant: &Tenant,
    destination: &Placement,
    operator: &Operator,
    order: &Move,
    items: &mut Items,
) -> Result<Vec<Leg<'a>>> {
    if let Some(database) = &destination.database {
        Identifier::parse(database).context(|| "bad --database".to_owned())?;
    }
    let ends = pair_sites(atlas, tenant, destination)?;
    if let Some(stamp) = &destination.stamp
        && let Some(pooler) = catalog::pooler_without(&desk.client, stamp).await?
    {
        refuse!("the pooler at {pooler} does not know the stamp `{stamp}`; reload it first");
    }
    let furnishing = Furnishing::read(desk.config, operator, &order.furnish)?;
    let mut legs = Vec::new();
    for (from, to) in ends {
        let is_new = provision(&to, &tenant.name, destination, &furnishing).await?;
        let leg = Leg { source: from.connect().await?, target: to.connect().await?, from, to };
        leg.check(is_new || order.replace).await?;
        if atlas.extent(leg.from.database, tenant, &tenant.placement) != leg.from.scope.extent {
            for table in Footprint::discover(&leg.source, &leg.from.scope).await?.common {
                items.add("warning", format!("{table} has no tenant column, and stays behind"));
            }
        }
        recover::open_fence(&leg.to).await?;
        legs.push(leg);
    }
    Ok(legs)
}

/// Only rows move between a shared database and one of the tenant's own.
fn pair_sites<'a>(
    atlas: &Atlas<'a>,
    tenant: &Tenant,
    destination: &Placement,
) -> Result<Vec<(Site<'a>, Site<'a>)>> {
    let (sources, targets) = (atlas.sites(tenant, &tenant.placement)?, atlas.sites(tenant, destination)?);
    let names =
        |sites: &[Site<'_>]| sites.iter().map(|site| site.database.name.to_string()).collect::<Vec<_>>();
    if names(&sources) != names(&targets) {
        let (here, there) = (names(&sources).join(", "), names(&targets).join(", "));
        refuse!("the tenant has rows in {here}, but the destination has a place for {there}");
    }
    let extents: Vec<_> = sources.iter().chain(&targets).map(|site| site.scope.extent).collect();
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

impl Leg<'_> {
    async fn check(&self, may_replace: bool) -> Result<()> {
        // Two URLs can name one database, where clearing the old copy would delete the only one.
        let key: i64 = rand::random();
        self.source.execute("SELECT pg_advisory_lock($1)", &[&key]).await?;
        if !self.target.query_one("SELECT pg_try_advisory_lock($1)", &[&key]).await?.get::<_, bool>(0) {
            refuse!("{} and {} are the same database", self.from.url, self.to.url);
        }
        let here = Footprint::discover(&self.source, &self.from.scope).await?;
        let there = Footprint::discover(&self.target, &self.to.scope).await?;
        if here.tables().next().is_none() && !here.common.is_empty() {
            refuse!(
                "no table at {} has the column {}; check tenant_column",
                self.from.url,
                here.scope.tenant_column
            );
        }
        here.ensure_self_contained(&self.source).await?;
        there.ensure_exclusive(&self.target).await?;
        if let Some(table) = here.tables().find(|table| !there.tables().any(|twin| twin.label == table.label))
        {
            refuse!("the destination has no tenant table {}; run your migrations there first", table.label);
        }
        let counts = there.counts(&self.target).await?;
        match counts.iter().find(|(_, rows)| *rows > 0 && !may_replace) {
            Some((table, _)) => {
                refuse!("the tenant already has rows in {table} there; pass --replace to delete them")
            }
            None => Ok(()),
        }
    }
}

async fn copy(
    legs: &mut [Leg<'_>],
    operator: &Operator,
    patience: Duration,
    items: &mut Items,
) -> Result<()> {
    for Leg { from, to, source, target } in legs {
        let footprint = Footprint::discover(source, &from.scope).await?;
        raise_fence(source, &footprint, &from.config.tenant_setting, patience).await?;
        // It has no name, so no crash can leave a tenant's rows on this disk.
        let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
        save(source, &from.scope, &mut file, &operator.progress("reading")).await?;
        file.seek(SeekFrom::Start(0)).await?;
        let archive = Archive::open(file).await?;
        for section in
            load(target, &to.scope, archive, Existing::Replace, &operator.progress("writing")).await?
        {
            items.count(&section.table, section.rows);
        }
    }
    Ok(())
}

/// Undoes a failed move, and says where the tenant is. The failure may have been the catalog's own, even
/// after the switch had committed, so the catalog is asked afresh.
async fn retreat(desk: Desk<'_>, tenant: &Tenant, cause: Error) -> Error {
    let (config, name) = (desk.config, desk.name);
    drop(desk);
    let undo = async {
        let mut desk = Desk::open(config, name).await?;
        match recover::undo_unfinished(&mut desk).await? {
            Some(Plan::Clear { moved: true, .. }) => return Ok("has moved; run this again to finish"),
            // A pooler has undone it, perhaps before we raised the last of the fence.
            _ => {
                let (now, survey) = desk.survey().await?;
                for site in Atlas::new(config, &survey.directory).sites(tenant, &now.placement)? {
                    recover::open_fence(&site).await?;
                }
            }
        }
        // If the destination is down, the next command clears it.
        let _ = recover::clear_copy(&mut desk, &Operator::Console).await;
        Ok::<_, Error>("stays where it was")
    };
    let doing = match undo.await {
        Ok(outcome) => format!("the move failed, and {name} {outcome}"),
        Err(error) => format!(
            "the move failed, and could not be undone ({}); a pooler or `tenant resume` \
             will undo it. The cause",
            with_causes(&error)
        ),
    };
    Error::While { doing, source: Box::new(cause) }
}

/// A pooler that has not seen the switch still reads the old copy, and should not find it empty.
async fn clear_old_copy(
    desk: &mut Desk<'_>,
    operator: &Operator,
    order: &Move,
    items: &mut Items,
) -> Result<()> {
    let plan = desk.plan().await?;
    match plan {
        Some(Plan::Clear { moved, .. }) if moved || order.keep_old => {}
        _ => return recover::clear_copy(desk, operator).await,
    }
    let mark = desk.advance(Edit::Nothing, plan.filter(|_| !order.keep_old)).await?;
    let laggards = desk.spread(&mark).await?;
    items.laggards(&laggards);
    if order.keep_old {
        items.add("old copy", "kept");
    } else if order.force || (laggards.behind.is_empty() && laggards.silent.is_empty()) {
        recover::clear_copy(desk, operator).await?;
        items.add("old copy", "deleted");
    } else {
        items.add(
            "old copy",
            "kept for now, and fenced against writes; run this again later, or with --force",
        );
    }
    Ok(())
}
