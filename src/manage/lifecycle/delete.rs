//! `tenant delete`. The entry goes last, so that a repeat knows where the remaining rows are.

use std::sync::Arc;

use super::command::Delete;
use super::demolition::{Demolition, is_gone};
use super::desk::{Desk, Edit, Plan};
use super::error::{Context, Result, refuse};
use super::rows::{Footprint, Removal, ensure_deletable, purge};
use super::site::{Atlas, Site};
use super::{Items, Operator, inspect, leftover, recover};
use crate::catalog::Survey;
use crate::config::Config;
use crate::config::tenancy::Tenant;

pub(super) async fn delete(config: &Arc<Config>, operator: &Operator, order: &Delete) -> Result<Items> {
    let name = order.name.as_str();
    let mut items = Items::default();
    let mut desk = Desk::open(config, name).await?;
    if !desk.exists().await? {
        items.add("result", format!("there is no tenant {name}, so nothing was deleted"));
        return Ok(items);
    }
    let (tenant, survey) = desk.survey().await?;
    let atlas = Atlas::new(config, &survey);
    let sites = atlas.sites(&tenant, &tenant.placement)?;
    let (rows, demolitions) = take_stock(&sites, &survey, &mut items).await?;
    let copies =
        if order.keep_old { Vec::new() } else { kept_copies(&desk, &atlas, &tenant, &mut items).await? };
    if order.dry_run {
        items.add("result", format!("{rows} rows would be deleted; nothing was changed"));
        return Ok(items);
    }

    let mark = desk.suspend().await?;
    desk.spread(&mark).await?;
    recover::undo_unfinished(&mut desk).await?;
    confirm(operator, order, rows)?;
    leftover::clear(&mut desk, operator).await?;
    begin(&mut desk, order).await?;

    for site in &copies {
        leftover::clear_site(site, operator).await?;
    }
    let progress = operator.progress("deleting");
    progress.set_length(rows);
    for (site, demolition) in sites.iter().zip(demolitions) {
        if !is_gone(site).await? {
            let mut client = site.connect().await?;
            let footprint = Footprint::discover(&client, &site.scope).await?;
            purge(&mut client, &footprint, Removal::ForGood, &progress).await?;
        }
        for failure in demolition.run(site).await? {
            items.add("warning", failure);
        }
    }
    let mark = desk.remove().await?;
    items.add("result", format!("{name} is deleted"));
    items.laggards(&desk.spread(&mark).await?);
    Ok(items)
}

/// Lists what would go, and refuses now if that would touch anybody else's rows.
async fn take_stock(
    sites: &[Site<'_>],
    survey: &Survey,
    items: &mut Items,
) -> Result<(u64, Vec<Demolition>)> {
    let (mut total, mut demolitions) = (0, Vec::new());
    for site in sites {
        if !is_gone(site).await? {
            let mut client = site.connect().await?;
            let footprint = Footprint::discover(&client, &site.scope).await?;
            ensure_deletable(&mut client, &footprint).await?;
            site.ensure_apart(&client).await?;
            for (table, rows) in footprint.counts(&client).await?.into_iter().rev() {
                items.count(&table, rows);
                total += rows;
            }
        }
        let demolition = Demolition::plan(site, survey).await?;
        demolition.statements().for_each(|sql| items.add("then", sql));
        demolitions.push(demolition);
    }
    Ok((total, demolitions))
}

/// Lists the copies that moves have kept, and refuses now if one could not be deleted.
async fn kept_copies<'a>(
    desk: &Desk<'_>,
    atlas: &Atlas<'a>,
    tenant: &Tenant,
    items: &mut Items,
) -> Result<Vec<Site<'a>>> {
    let mut all = Vec::new();
    for copy in desk.kept().await? {
        let place = inspect::describe(&copy.at.of(&tenant.placement)?);
        let checked = async {
            for site in leftover::sites(atlas, tenant, &copy)? {
                if !is_gone(&site).await? {
                    let client = site.connect().await?;
                    Footprint::discover(&client, &site.scope).await?.ensure_self_contained(&client).await?;
                    all.push(site);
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
async fn begin(desk: &mut Desk<'_>, order: &Delete) -> Result<()> {
    let earlier = desk.plan().await?;
    let mark = desk.advance(Edit::Nothing, Some(Plan::Delete)).await?;
    let drained = desk.drain(&mark, order.patience.timeout).await;
    if drained.is_err() {
        desk.advance(Edit::Nothing, earlier).await?;
    }
    drained
}

fn confirm(operator: &Operator, order: &Delete, rows: u64) -> Result<()> {
    let name = order.name.as_str();
    let question = format!("{name} is suspended. Type its name to delete its {rows} rows for good: ");
    match operator {
        _ if order.yes => Ok(()),
        Operator::Shell { ask, .. } if ask(&question).is_some_and(|answer| answer.trim() == name) => Ok(()),
        _ => {
            refuse!("`{name}` is suspended, and nothing is deleted yet; pass --yes to delete its {rows} rows")
        }
    }
}
