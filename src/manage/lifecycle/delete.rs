//! `tenant delete`. The entry goes last, so that a repeat knows where the remaining rows are.

use std::sync::Arc;

use super::command::Delete;
use super::deprovision::{DeprovisionPlan, is_gone};
use super::error::{Context, Result, refuse};
use super::placement::{PlacementMap, TenantDatabase};
use super::rows::{Footprint, Removal, ensure_deletable, purge, rehearse_deletion};
use super::tenant_lock::{Edit, Plan, TenantLock};
use super::{Items, Operator, inspect, leftover, recover};
use crate::catalog::Survey;
use crate::config::Config;
use crate::config::tenancy::Tenant;

pub(super) async fn delete(config: &Arc<Config>, operator: &Operator, args: &Delete) -> Result<Items> {
    let name = args.name.as_str();
    let mut items = Items::default();
    let mut lock = TenantLock::acquire(config, name).await?;
    if !lock.exists().await? {
        items.add("result", format!("there is no tenant {name}, so nothing was deleted"));
        return Ok(items);
    }
    let (tenant, survey) = lock.survey().await?;
    let placements = PlacementMap::new(config, &survey);
    let dbs = placements.locate(&tenant, &tenant.placement)?;
    let (rows, deprovisions) = take_stock(&dbs, &survey, &mut items).await?;
    let copies =
        if args.keep_old { Vec::new() } else { kept_copies(&lock, &placements, &tenant, &mut items).await? };
    if args.dry_run {
        items.add("result", format!("{rows} rows would be deleted; nothing was changed"));
        return Ok(items);
    }

    let mark = lock.suspend().await?;
    lock.await_poolers(&mark).await?;
    recover::undo_unfinished(&mut lock).await?;
    confirm(operator, args, rows)?;
    leftover::clear(&mut lock, operator).await?;
    begin(&mut lock, args).await?;

    for db in &copies {
        leftover::clear_database(db, operator).await?;
    }
    let progress = operator.progress("deleting");
    progress.set_length(rows);
    for (db, deprovision) in dbs.iter().zip(deprovisions) {
        if !is_gone(db).await? {
            let mut client = db.connect().await?;
            let footprint = Footprint::discover(&client, &db.scope).await?;
            purge(&mut client, &footprint, Removal::ForGood, &progress).await?;
        }
        for failure in deprovision.run(db).await? {
            items.add("warning", failure);
        }
    }
    let mark = lock.remove().await?;
    items.add("result", format!("{name} is deleted"));
    items.laggards(&lock.await_poolers(&mark).await?);
    Ok(items)
}

/// Lists what would go, and refuses now if that would touch anybody else's rows.
async fn take_stock(
    dbs: &[TenantDatabase<'_>],
    survey: &Survey,
    items: &mut Items,
) -> Result<(u64, Vec<DeprovisionPlan>)> {
    let (mut total, mut deprovisions) = (0, Vec::new());
    for db in dbs {
        if !is_gone(db).await? {
            let mut client = db.connect().await?;
            let footprint = Footprint::discover(&client, &db.scope).await?;
            ensure_deletable(&mut client, &footprint).await?;
            db.ensure_not_shared(&client).await?;
            rehearse_deletion(&mut client, &footprint).await?;
            for table in footprint.foreign_tables(&client).await? {
                items.add(
                    "warning",
                    format!("{table} is a foreign table, so any rows of the tenant stay in it"),
                );
            }
            for (table, rows) in footprint.counts(&client).await?.into_iter().rev() {
                items.count(&table, rows);
                total += rows;
            }
        }
        let deprovision = DeprovisionPlan::plan(db, survey).await?;
        deprovision.statements().for_each(|sql| items.add("then", sql));
        deprovisions.push(deprovision);
    }
    Ok((total, deprovisions))
}

/// Lists the copies that moves have kept, and refuses now if one could not be deleted.
async fn kept_copies<'a>(
    lock: &TenantLock<'_>,
    placements: &PlacementMap<'a>,
    tenant: &Tenant,
    items: &mut Items,
) -> Result<Vec<TenantDatabase<'a>>> {
    let mut all = Vec::new();
    for copy in lock.kept().await? {
        let place = inspect::describe(&copy.at.of(&tenant.placement)?);
        let checked = async {
            for db in leftover::locate(placements, tenant, &copy)? {
                if !is_gone(&db).await? {
                    let client = db.connect().await?;
                    Footprint::discover(&client, &db.scope).await?.ensure_self_contained(&client).await?;
                    all.push(db);
                }
            }
            Result::Ok(())
        };
        checked.await.context(|| format!("cannot delete the copy kept at {place}; --keep-old leaves it"))?;
        items.add("kept copy", place);
    }
    Ok(all)
}

/// Records the deletion, and waits for running transactions. Until they have ended nothing is lost, so a
/// failure leaves the tenant free to resume.
async fn begin(lock: &mut TenantLock<'_>, args: &Delete) -> Result<()> {
    let earlier = lock.plan().await?;
    let mark = lock.advance(Edit::Nothing, Some(Plan::Delete)).await?;
    let drained = lock.drain(&mark, args.drain.timeout).await;
    if drained.is_err() {
        lock.advance(Edit::Nothing, earlier).await?;
    }
    drained
}

fn confirm(operator: &Operator, args: &Delete, rows: u64) -> Result<()> {
    let name = args.name.as_str();
    let question = format!("{name} is suspended. Type its name to delete its {rows} rows for good: ");
    match operator {
        _ if args.yes => Ok(()),
        Operator::Shell { ask, .. } if ask(&question).is_some_and(|answer| answer.trim() == name) => Ok(()),
        _ => {
            refuse!("`{name}` is suspended, and nothing is deleted yet; pass --yes to delete its {rows} rows")
        }
    }
}
