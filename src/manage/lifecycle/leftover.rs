//! The copies of a tenant's rows that moves leave behind, until they are deleted or because they are kept.

use std::time::Duration;

use tokio_postgres::Client;

use super::command::Move;
use super::deprovision::is_gone;
use super::error::{Result, refuse};
use super::marks::{Found, Mark, Object};
use super::placement::{PlacementMap, TenantDatabase};
use super::rows::{Extent, Footprint, Removal, end_move_sessions, purge, raise_fence, remove_change_log};
use super::tenant_lock::{Edit, Leftover, Plan, TenantLock};
use super::{Operator, inspect};
use crate::catalog;
use crate::config::tenancy::Tenant;

/// Nothing else uses the copy, so a longer wait means that its table is locked. A later command can try again.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// After the switch, puts the fence in the place of the change log. Returns the tables that keep disabled triggers.
pub(super) async fn fence(lock: &TenantLock<'_>, args: &Move) -> Result<Vec<String>> {
    let Some(Plan::Clear { at, extent, moved: true }) = lock.plan().await? else { return Ok(Vec::new()) };
    let (tenant, survey) = lock.survey().await?;
    // A copy is also kept because its server is out of reach. The closed gate then stays, and does the fence's job.
    let dbs = match locate(&PlacementMap::new(lock.config, &survey), &tenant, &Leftover { at, extent }) {
        Err(_) if args.keep_old => Vec::new(),
        dbs => dbs?,
    };
    let mut busy = Vec::new();
    for db in dbs {
        let mut client = match db.connect().await {
            Err(_) if args.keep_old || is_gone(&db).await? => continue,
            client => client?,
        };
        let footprint = Footprint::discover(&client, &db.scope).await?;
        raise_fence(&mut client, &footprint, args.timeout()).await?;
        busy.extend(remove_change_log(&mut client, &db.scope, args.timeout()).await?);
    }
    Ok(busy)
}

/// Deletes the copy that a move has left over, if there is one. Returns the tables that keep disabled triggers.
pub(super) async fn clear(lock: &mut TenantLock<'_>, operator: &Operator) -> Result<Vec<String>> {
    let mut busy = Vec::new();
    let Some(Plan::Clear { at, extent, .. }) = lock.plan().await? else { return Ok(busy) };
    let (tenant, survey) = lock.survey().await?;
    for db in locate(&PlacementMap::new(lock.config, &survey), &tenant, &Leftover { at, extent })? {
        busy.extend(clear_database(&db, operator).await?);
    }
    lock.advance(Edit::Nothing, None).await?;
    Ok(busy)
}

/// Ends a move by recording its copy, so that deleting the tenant reaches it.
pub(super) async fn keep(lock: &mut TenantLock<'_>, copy: Leftover) -> Result<catalog::Mark> {
    let (tenant, survey) = lock.survey().await?;
    // A copy is also kept because its server is out of reach, so that must not stop us.
    for db in locate(&PlacementMap::new(lock.config, &survey), &tenant, &copy).unwrap_or_default() {
        if let Ok(client) = db.connect().await {
            vacate(&db, &client).await?;
        }
    }
    lock.advance(Edit::Keep(copy), None).await
}

/// Returns the tables that keep disabled triggers.
pub(super) async fn clear_database(db: &TenantDatabase<'_>, operator: &Operator) -> Result<Vec<String>> {
    if is_gone(db).await? {
        return Ok(Vec::new());
    }
    let mut client = db.connect().await?;
    end_move_sessions(&client, &db.scope).await?;
    let timeout = LOCK_TIMEOUT.as_millis();
    client
        .batch_execute(&format!("SET lock_timeout = {timeout}; SET max_parallel_workers_per_gather = 0"))
        .await?;
    let footprint = Footprint::discover(&client, &db.scope).await?;
    let progress = operator.progress("clearing");
    progress.set_length(footprint.counts(&client).await?.iter().map(|(_, rows)| rows).sum());
    purge(&mut client, &footprint, Removal::OfCopy, &progress).await?;
    vacate(db, &client).await?;
    remove_change_log(&mut client, &db.scope, LOCK_TIMEOUT).await
}

/// Marks the tenant's old schema, so that its tables are not mistaken for shared ones.
async fn vacate(db: &TenantDatabase<'_>, client: &Client) -> Result<()> {
    if let Some(schema) = db.placement.schema.as_deref().map(Object::Schema)
        && db.scope.own_extent == Extent::Schema
        && schema.find(client, &db.tenant).await? == Found::Unmarked
    {
        client.batch_execute(&schema.mark(Mark::Vacated, &db.tenant)).await?;
    }
    Ok(())
}

/// Where `copy` is, less any place in which the tenant now lives, as it may after a manual edit of the catalog.
pub(super) fn locate<'a>(
    placements: &PlacementMap<'a>,
    tenant: &Tenant,
    copy: &Leftover,
) -> Result<Vec<TenantDatabase<'a>>> {
    let (live, placement) = (placements.locate(tenant, &tenant.placement)?, copy.at.of(&tenant.placement)?);
    let mut dbs = placements.locate(tenant, &placement)?;
    dbs.retain(|db| !live.iter().any(|live| live.is_at(db) && live.schema_change(db).is_none()));
    for db in &mut dbs {
        let beside = live.iter().find(|live| live.is_at(db)).or(live.first());
        db.scope.schema_change = beside.and_then(|live| live.schema_change(db));
        let is_own = db.scope.own_extent == copy.extent || db.scope.own_extent == Extent::Database;
        if copy.extent != Extent::Rows && !is_own {
            refuse!(
                "another tenant now lives in {}, where a copy is left over",
                inspect::describe(&placement)
            );
        }
        db.scope.extent = copy.extent;
    }
    Ok(dbs)
}
