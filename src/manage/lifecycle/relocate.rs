//! `tenant move`: check, log changes, copy and verify, catch up, hold for a last round, switch, and clear the old copy.
//!
//! The switch is one transaction on the catalog. Before it, any failure is undone; after it, only the
//! old copy remains to be fenced and deleted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::command::{Location, Move};
use super::database_move::{DatabaseMove, pair_databases};
use super::deprovision::Missing;
use super::dry_run::dry_run;
use super::error::{Context, Error, Result, refuse};
use super::inspect::describe;
use super::placement::{PlacementMap, TenantDatabase};
use super::progress::Progress;
use super::provision::{InitialSchema, provision};
use super::rows::{Existing, Mirror};
use super::supervisor::{Supervisor, request_cancel};
use super::switch::{Holds, Switch};
use super::tenant_lock::{Edit, Leftover, Plan, TenantLock};
use super::{Items, Operator, leftover, recover};
use crate::catalog;
use crate::config::tenancy::{Placement, Tenant};
use crate::config::{Config, Identifier, Parse};
use crate::util::with_causes;

pub(super) async fn relocate(config: &Arc<Config>, operator: &Operator, args: &Move) -> Result<Items> {
    if args.cancel {
        return cancel(config, operator, args).await;
    }
    let mut lock = TenantLock::acquire(config, &args.name).await?;
    if args.dry_run {
        return dry_run(&lock, args).await;
    }
    let (mut items, mut mirrors) = (Items::default(), Vec::new());
    let (tenant, survey) = lock.survey().await?;
    let from = lock.location().await?;
    let destination = args.destination(&from).of(&tenant.placement)?;
    if destination == *tenant.placement {
        recover::undo_unfinished(&mut lock).await?;
        items.busy_tables(recover::remove_disabled_triggers(config).await);
    } else {
        recover::ensure_settled(&mut lock, operator).await?;
        let placements = PlacementMap::new(config, &survey);
        let moves = prepare(&lock, &placements, &tenant, &destination, operator, args, &mut items).await?;
        let supervisor = Supervisor::connect(&lock, &moves).await?;
        let progress = Progress::new(operator.progress("starting"));
        let moved = tokio::select! {
            moved = Box::pin(copy_and_switch(&mut lock, moves, (&from, args), &progress)) => moved,
            objection = supervisor.objection(&progress) => Err(objection),
            interrupt = operator.interrupt() => Err(interrupt),
        };
        let holds;
        (mirrors, holds) = match moved {
            Ok(moved) => moved,
            // Whoever cancelled it is waiting for the lock, and undoes it.
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            Err(cause) => return Err(roll_back(lock, operator, cause).await),
        };
        report(&mirrors, &holds, &mut items);
    }
    let place = describe(&destination);
    let cleared = tokio::select! {
        cleared = Box::pin(clear_old_copy(&mut lock, mirrors, operator, args, &mut items)) => cleared,
        interrupt = operator.interrupt() => Err(interrupt),
    };
    cleared.context(|| format!("{} is at {place}, but a copy is left over; run this again", args.name))?;
    items.add("result", format!("{} is at {place}", args.name));
    Ok(items)
}

async fn copy_and_switch(
    lock: &mut TenantLock<'_>,
    moves: Vec<DatabaseMove<'_>>,
    (from, args): (&Location, &Move),
    progress: &Progress,
) -> Result<(Vec<Mirror>, Holds)> {
    let (to, extent, began) = (&args.destination(from), moves[0].from.scope.extent, Instant::now());
    lock.advance(Edit::Nothing, Some(Plan::Move { to: to.clone(), extent })).await?;
    let mut mirrors = Vec::new();
    for database_move in moves {
        let mut mirror = database_move.start(progress.begin("starting")).await?;
        progress.copied(Instant::now(), 0);
        let checksums = mirror.copy_bulk(progress.begin("copying")).await?;
        mirror.verify_bulk(checksums, progress.begin("verifying")).await?;
        mirrors.push(mirror);
    }
    let timeout = args.timeout.unwrap_or(args.timeout().max(began.elapsed()));
    let switch =
        Switch { mirrors: &mut mirrors, progress, from, to, extent, max_hold: args.max_hold, timeout };
    let holds = switch.run(lock).await?;
    Ok((mirrors, holds))
}

fn report(mirrors: &[Mirror], holds: &Holds, items: &mut Items) {
    for mirror in mirrors {
        mirror.tables().into_iter().for_each(|(table, rows)| items.count(table, rows));
        items.large_objects(mirror.large_objects());
    }
    items.add("held for", format!("{} ms", holds.longest.as_millis()));
    if holds.count > 1 {
        items.add("holds", holds.count);
    }
}

/// Refuses a destination at which some pooler could not serve the tenant.
pub(super) async fn ensure_reachable(lock: &TenantLock<'_>, destination: &Placement) -> Result<()> {
    if let Some(database) = &destination.database {
        Identifier::parse(database).context(|| "bad --database".to_owned())?;
    }
    if let Some(schema) = &destination.schema {
        Identifier::parse(schema).context(|| "bad --schema".to_owned())?;
    }
    if let Some(stamp) = &destination.stamp
        && let Some(pooler) = catalog::pooler_without(&lock.client, stamp).await?
    {
        refuse!("the pooler at {pooler} does not know the stamp `{stamp}`; reload it first");
    }
    Ok(())
}

/// Rows in the shared tables of the database where the tenant lives count as its live ones.
pub(super) fn ensure_keepable(from: &TenantDatabase<'_>, args: &Move) -> Result<()> {
    if args.keep_old && from.scope.is_within_database() && from.scope.first_schema() == "public" {
        refuse!(
            "--keep-old would leave the tenant two sets of rows in one database; export it first instead"
        );
    }
    Ok(())
}

/// Provisions and checks the destination. A refusal drops the schemas and databases that were created for it.
async fn prepare<'a>(
    lock: &TenantLock<'_>,
    placements: &PlacementMap<'a>,
    tenant: &Tenant,
    destination: &Placement,
    operator: &Operator,
    args: &Move,
    items: &mut Items,
) -> Result<Vec<DatabaseMove<'a>>> {
    let ends = pair_databases(placements, tenant, destination)?;
    ensure_reachable(lock, destination).await?;
    let initial_schema = InitialSchema::read(lock.config, operator, &args.initial)?;
    let (mut moves, mut created) = (Vec::new(), Vec::<Missing>::new());
    let checked = async {
        for (from, to) in ends {
            ensure_keepable(&from, args)?;
            let missing = Missing::at(&to).await?;
            let is_new = provision(&to, &initial_schema).await?;
            created.extend(missing.filter(|_| is_new));
            super::migrations::prepare_move(lock, &from, &to).await?;
            let mut database_move = DatabaseMove::connect(from, to, args.timeout()).await?;
            database_move
                .check(if is_new || args.replace { Existing::Replace } else { Existing::Refuse })
                .await?;
            moves.push(database_move);
        }
        Ok::<_, Error>(())
    };
    let checked = Box::pin(checked).await;
    if let Err(cause) = checked {
        for missing in created {
            missing.drop_again().await.context(|| with_causes(&cause))?;
        }
        return Err(cause);
    }
    for database_move in &moves {
        for table in database_move.tables_left_behind().await? {
            items.add("warning", format!("{table} has no tenant column, and stays behind"));
        }
        recover::remove_fence(&database_move.to).await?;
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
        // If the destination is down or locked, or the operator will not wait, the next command clears it.
        tokio::select! {
            _ = leftover::clear(&mut lock, operator) => {}
            _ = operator.interrupt() => {}
        }
        Ok::<_, Error>("stays where it was")
    };
    let doing = match undo.await {
        Ok(outcome) => format!("the move failed, and {name} {outcome}"),
        Err(error) => format!(
            "the move failed, and could not be undone ({}); `tenant move --cancel` \
             will undo it. The cause",
            with_causes(&error)
        ),
    };
    Error::While { doing, source: Box::new(cause) }
}

/// `--cancel`: takes the tenant's lock from a move that runs, and undoes what that or a dead one has done.
async fn cancel(config: &Arc<Config>, operator: &Operator, args: &Move) -> Result<Items> {
    let (name, deadline) = (args.name.as_str(), Instant::now() + args.timeout());
    let catalog = TenantLock::unlocked(config, name).await?;
    let mut lock = loop {
        if let Some(lock) = TenantLock::try_acquire(config, name).await? {
            break lock;
        }
        if Instant::now() > deadline {
            refuse!("another command is at work on tenant `{name}`; try again when it has ended");
        }
        request_cancel(&catalog).await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    let (tenant, survey) = lock.survey().await?;
    let (mut items, place) = (Items::default(), describe(&tenant.placement));
    if let Some(Plan::Clear { moved: true, .. }) = recover::undo_unfinished(&mut lock).await? {
        refuse!("`{name}` has already moved to {place}; run that `tenant move` again to finish");
    }
    let mut busy = Vec::new();
    for db in PlacementMap::new(config, &survey).locate(&tenant, &tenant.placement)? {
        busy.extend(recover::remove_change_log(&db).await?);
    }
    leftover::clear(&mut lock, operator).await?;
    if busy.is_empty() {
        busy = recover::remove_disabled_triggers(config).await;
    }
    items.busy_tables(busy);
    items.add("result", format!("{name} stays at {place}"));
    Ok(items)
}

/// A pooler that has not seen the switch still reads the old copy, and should not find it empty.
async fn clear_old_copy(
    lock: &mut TenantLock<'_>,
    mirrors: Vec<Mirror>,
    operator: &Operator,
    args: &Move,
    items: &mut Items,
) -> Result<()> {
    for mirror in mirrors {
        for view in mirror.finish().await? {
            items.add(
                "warning",
                format!("{view} was refreshed shortly before the switch; refresh it for the last changes"),
            );
        }
    }
    let mut busy = leftover::fence(lock, args).await?;
    let plan = lock.plan().await?;
    match plan {
        Some(Plan::Clear { moved, .. }) if moved || args.keep_old => {}
        _ => return leftover::clear(lock, operator).await.map(drop),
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
        busy = leftover::clear(lock, operator).await?;
        items.add("old copy", "deleted");
    } else {
        items.add(
            "old copy",
            "kept for now, and fenced against writes; run this again later, or with --force",
        );
    }
    items.busy_tables(busy);
    Ok(())
}
