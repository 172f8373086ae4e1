//! `tenant move`: prepare, hold, drain, fence, copy and verify, switch, and clear the old copy.
//!
//! The switch is one transaction on the catalog. Before it, any failure is undone; after it, only the
//! old copy remains to be deleted.

use std::sync::Arc;
use std::time::Instant;

use super::command::Move;
use super::desk::{Desk, Edit, Leftover, Plan};
use super::error::{Context, Error, Result, refuse};
use super::inspect::describe;
use super::leg::{Leg, pair_sites};
use super::provision::{Furnishing, provision};
use super::rows::Existing;
use super::site::Atlas;
use super::{Items, Operator, leftover, recover};
use crate::catalog;
use crate::config::tenancy::{Placement, Tenant};
use crate::config::{Config, Identifier, Parse};
use crate::util::with_causes;

pub(super) async fn relocate(config: &Arc<Config>, operator: &Operator, order: &Move) -> Result<Items> {
    let mut desk = Desk::open(config, &order.name).await?;
    let mut items = Items::default();
    let (tenant, survey) = desk.survey().await?;
    let (from, destination) = (desk.location().await?, order.to.of(&tenant.placement)?);
    if destination == *tenant.placement {
        recover::undo_unfinished(&mut desk).await?;
    } else {
        recover::ensure_settled(&mut desk, operator).await?;
        let atlas = Atlas::new(config, &survey);
        let mut legs = prepare(&desk, &atlas, &tenant, &destination, operator, order, &mut items).await?;
        let extent = legs[0].from.scope.extent;

        let held_at = Instant::now();
        let moved = async {
            let mark = desk.advance(Edit::Hold, Some(Plan::Move { to: order.to.clone(), extent })).await?;
            desk.drain(&mark, order.patience.timeout).await?;
            for leg in &mut legs {
                items.contents(&leg.copy(operator, order.patience.timeout).await?);
            }
            desk.advance(Edit::Switch(&order.to), Some(Plan::Clear { at: from, extent, moved: true })).await
        };
        if let Err(cause) = moved.await {
            drop(legs);
            return Err(retreat(desk, operator, cause).await);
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
        let may_replace = provision(&to, &furnishing).await? || order.replace;
        let mut leg = Leg::connect(from, to).await?;
        leg.check(if may_replace { Existing::Replace } else { Existing::Refuse }).await?;
        if atlas.extent(leg.from.database, tenant, &tenant.placement) != leg.from.scope.extent {
            for table in leg.common_tables().await? {
                items.add("warning", format!("{table} has no tenant column, and stays behind"));
            }
        }
        recover::open_fence(&leg.to).await?;
        legs.push(leg);
    }
    Ok(legs)
}

/// Undoes a failed move, and says where the tenant is. The failure may have been the catalog's own, even
/// after the switch had committed, so the catalog is asked afresh.
async fn retreat(desk: Desk<'_>, operator: &Operator, cause: Error) -> Error {
    let (config, name) = (desk.config, desk.name);
    drop(desk);
    let undo = async {
        let mut desk = Desk::open(config, name).await?;
        if let Some(Plan::Clear { moved: true, .. }) = recover::undo_unfinished(&mut desk).await? {
            return Ok("has moved; run this again to finish");
        }
        // A pooler may have undone it before we raised the last of the fence.
        let (tenant, survey) = desk.survey().await?;
        for site in Atlas::new(config, &survey).sites(&tenant, &tenant.placement)? {
            recover::open_fence(&site).await?;
        }
        // If the destination is down, the next command clears it.
        let _ = leftover::clear(&mut desk, operator).await;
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
        _ => return leftover::clear(desk, operator).await,
    }
    let mark = match plan {
        Some(Plan::Clear { at, extent, .. }) if order.keep_old => {
            leftover::keep(desk, Leftover { at, extent }).await?
        }
        plan => desk.advance(Edit::Nothing, plan).await?,
    };
    let laggards = desk.spread(&mark).await?;
    items.laggards(&laggards);
    if order.keep_old {
        items.add("old copy", "kept");
    } else if order.force || laggards.all().next().is_none() {
        leftover::clear(desk, operator).await?;
        items.add("old copy", "deleted");
    } else {
        items.add(
            "old copy",
            "kept for now, and fenced against writes; run this again later, or with --force",
        );
    }
    Ok(())
}
