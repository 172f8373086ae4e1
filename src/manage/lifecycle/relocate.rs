//! `tenant move`: prepare, hold, drain, fence, copy and verify, switch, and clear the old copy.
//!
//! The switch is one transaction on the catalog. Before it, any failure is undone; after it, only the
//! old copy remains to be deleted.

use std::sync::Arc;
use std::time::Instant;

use super::command::Move;
use super::database_move::{DatabaseMove, pair_databases};
use super::error::{Context, Error, Result, refuse};
use super::inspect::describe;
use super::placement::PlacementMap;
use super::provision::{InitialSchema, provision};
use super::rows::Existing;
use super::tenant_lock::{Edit, Leftover, Plan, TenantLock};
use super::{Items, Operator, leftover, recover};
use crate::catalog;
use crate::config::tenancy::{Placement, Tenant};
use crate::config::{Config, Identifier, Parse};
use crate::util::with_causes;

pub(super) async fn relocate(config: &Arc<Config>, operator: &Operator, args: &Move) -> Result<Items> {
    let mut lock = TenantLock::acquire(config, &args.name).await?;
    let mut items = Items::default();
    let (tenant, survey) = lock.survey().await?;
    let (from, destination) = (lock.location().await?, args.to.of(&tenant.placement)?);
    if destination == *tenant.placement {
        recover::undo_unfinished(&mut lock).await?;
    } else {
        recover::ensure_settled(&mut lock, operator).await?;
        let placements = PlacementMap::new(config, &survey);
        let mut moves =
            prepare(&lock, &placements, &tenant, &destination, operator, args, &mut items).await?;
        let extent = moves[0].from.scope.extent;

        let held_at = Instant::now();
        let moved = async {
            let mark = lock.advance(Edit::Hold, Some(Plan::Move { to: args.to.clone(), extent })).await?;
            lock.drain(&mark, args.drain.timeout).await?;
            for database_move in &mut moves {
                items.contents(&database_move.copy(operator, args.drain.timeout).await?);
            }
            lock.advance(Edit::Switch(&args.to), Some(Plan::Clear { at: from, extent, moved: true })).await
        };
        if let Err(cause) = moved.await {
            drop(moves);
            return Err(roll_back(lock, operator, cause).await);
        }
        items.add("held for", format!("{} ms", held_at.elapsed().as_millis()));
    }
    let place = describe(&destination);
    let cleared = clear_old_copy(&mut lock, operator, args, &mut items).await;
    cleared.context(|| format!("{} is at {place}, but a copy is left over; run this again", args.name))?;
    items.add("result", format!("{} is at {place}", args.name));
    Ok(items)
}

/// Does all the provisioning and checking that is possible while the tenant is still being served.
async fn prepare<'a>(
    lock: &TenantLock<'_>,
    placements: &PlacementMap<'a>,
    tenant: &Tenant,
    destination: &Placement,
    operator: &Operator,
    args: &Move,
    items: &mut Items,
) -> Result<Vec<DatabaseMove<'a>>> {
    if let Some(database) = &destination.database {
        Identifier::parse(database).context(|| "bad --database".to_owned())?;
    }
    let ends = pair_databases(placements, tenant, destination)?;
    if let Some(stamp) = &destination.stamp
        && let Some(pooler) = catalog::pooler_without(&lock.client, stamp).await?
    {
        refuse!("the pooler at {pooler} does not know the stamp `{stamp}`; reload it first");
    }
    let initial_schema = InitialSchema::read(lock.config, operator, &args.initial)?;
    let mut moves = Vec::new();
    for (from, to) in ends {
        let may_replace = provision(&to, &initial_schema).await? || args.replace;
        super::migrations::prepare_move(lock, &from, &to).await?;
        let mut database_move = DatabaseMove::connect(from, to).await?;
        database_move.check(if may_replace { Existing::Replace } else { Existing::Refuse }).await?;
        if placements.extent(database_move.from.database, tenant, &tenant.placement)
            != database_move.from.scope.extent
        {
            for table in database_move.common_tables().await? {
                items.add("warning", format!("{table} has no tenant column, and stays behind"));
            }
        }
        recover::remove_fence(&database_move.to).await?;
        moves.push(database_move);
    }
    Ok(moves)
}

/// Undoes a failed move, and says where the tenant is. The failure may have been the catalog's own, even
/// after the switch had committed, so the catalog is asked afresh.
async fn roll_back(lock: TenantLock<'_>, operator: &Operator, cause: Error) -> Error {
    let (config, name) = (lock.config, lock.name);
    drop(lock);
    let undo = async {
        let mut lock = TenantLock::acquire(config, name).await?;
        if let Some(Plan::Clear { moved: true, .. }) = recover::undo_unfinished(&mut lock).await? {
            return Ok("has moved; run this again to finish");
        }
        // A pooler may have undone the move while we were still adding fence triggers, so remove them again.
        let (tenant, survey) = lock.survey().await?;
        for db in PlacementMap::new(config, &survey).locate(&tenant, &tenant.placement)? {
            recover::remove_fence(&db).await?;
        }
        // If the destination is down, the next command clears it.
        let _ = leftover::clear(&mut lock, operator).await;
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
    lock: &mut TenantLock<'_>,
    operator: &Operator,
    args: &Move,
    items: &mut Items,
) -> Result<()> {
    let plan = lock.plan().await?;
    match plan {
        Some(Plan::Clear { moved, .. }) if moved || args.keep_old => {}
        _ => return leftover::clear(lock, operator).await,
    }
    let mark = match plan {
        Some(Plan::Clear { at, extent, .. }) if args.keep_old => {
            leftover::keep(lock, Leftover { at, extent }).await?
        }
        plan => lock.advance(Edit::Nothing, plan).await?,
    };
    let laggards = lock.await_poolers(&mark).await?;
    items.laggards(&laggards);
    if args.keep_old {
        items.add("old copy", "kept");
    } else if args.force || laggards.all().next().is_none() {
        leftover::clear(lock, operator).await?;
        items.add("old copy", "deleted");
    } else {
        items.add(
            "old copy",
            "kept for now, and fenced against writes; run this again later, or with --force",
        );
    }
    Ok(())
}
