//! Undoing an operation whose command failed or died, so that the tenant is where it was.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::error::{Context, Result, refuse};
use super::placement::{PlacementMap, TenantDatabase, connect};
use super::rows::{
    self, Extent, Footprint, SchemaChange, Scope, end_move_sessions, has_fence, lift_fence, open_gate,
};
use super::tenant_lock::{Edit, Plan, TenantLock};
use super::{Operator, leftover};
use crate::config::tenancy::Status;
use crate::config::{Config, ServerUrl};
use crate::proxy::clients::Activity;
use crate::proxy::state::State;
use crate::util::with_causes;

/// A hold lasts under a second, so a pooler looks often while there is one.
const BUSY_INTERVAL: Duration = Duration::from_millis(20);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often it looks whether the command still runs, which takes a connection.
const CHECK_INTERVAL: Duration = Duration::from_millis(300);
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A pooler's part in operations. It closes sessions that keep a server between transactions, which
/// cannot follow their tenant, and releases a tenant that is held by a command that no longer runs.
pub(crate) async fn watch_operations(state: Arc<State>) {
    tokio::join!(close_pinned_sessions(&state), release_abandoned_tenants(&state));
}

/// Returns the tenants under an operation, after at least `interval`, once there is one.
async fn next_operations(state: &State, interval: Duration) -> Vec<String> {
    loop {
        let seen = state.published.version();
        tokio::time::sleep(interval).await;
        let operations = state.catalog.operations();
        if !operations.is_empty() {
            return operations;
        }
        let _ = tokio::time::timeout(IDLE_INTERVAL, state.published.changed(seen)).await;
    }
}

async fn close_pinned_sessions(state: &State) {
    loop {
        for name in next_operations(state, BUSY_INTERVAL).await {
            state.clients.kill(|client| {
                client.tenant.as_deref() == Some(&name) && matches!(client.activity, Activity::Pinned { .. })
            });
        }
    }
}

async fn release_abandoned_tenants(state: &State) {
    let mut last_failure = String::new();
    loop {
        for name in next_operations(state, CHECK_INTERVAL).await {
            let is_held =
                state.published.directory().tenant(&name).is_some_and(|tenant| tenant.status == Status::Held);
            if is_held && let Err(error) = release_if_abandoned(&state.published.config(), &name).await {
                let cause = with_causes(&error);
                if cause != last_failure {
                    tracing::error!(
                        tenant = name,
                        cause,
                        "cannot check on a held tenant; `tenant resume` releases it"
                    );
                    last_failure = cause;
                }
            }
        }
    }
}

async fn release_if_abandoned(config: &Arc<Config>, name: &str) -> Result<()> {
    let Some(mut lock) = TenantLock::try_acquire(config, name).await? else { return Ok(()) };
    if let Some(Plan::Move { .. } | Plan::Restore) = lock.plan().await? {
        undo_unfinished(&mut lock).await?;
        tracing::warn!(tenant = name, "the command that held this tenant is gone; released it where it was");
    }
    Ok(())
}

/// Releases the tenant from a move or restore that did not end. Returns the step that remains, if any.
pub(super) async fn undo_unfinished(lock: &mut TenantLock<'_>) -> Result<Option<Plan>> {
    let next = match lock.plan().await? {
        Some(Plan::Move { to, extent }) => {
            let (tenant, survey) = lock.survey().await?;
            let mut dbs = PlacementMap::new(lock.config, &survey).locate(&tenant, &tenant.placement)?;
            for db in &mut dbs {
                db.scope.extent = extent;
                admit_writers(db).await?;
            }
            // Removing the change log waits for locks, and the tenant should not.
            lock.advance(Edit::Release, Some(Plan::Move { to: to.clone(), extent })).await?;
            for db in &dbs {
                remove_change_log(db).await?;
            }
            Some(Plan::Clear { at: to, extent, moved: false })
        }
        Some(Plan::Restore) => None,
        other => return Ok(other),
    };
    lock.advance(Edit::Release, next).await?;
    lock.plan().await
}

/// Ends all that a move has put in the way of the tenant's writes at its source. One that version 0.1 recorded has
/// raised the fence before the switch.
async fn admit_writers(db: &TenantDatabase<'_>) -> Result<()> {
    let mut client = db.connect().await?;
    end_move_sessions(&client, &db.scope).await?;
    open_gate(&client, &db.scope).await?;
    if has_fence(&client, &db.scope).await? {
        let footprint = Footprint::discover(&client, &db.scope).await?;
        lift_fence(&mut client, &footprint, LOCK_TIMEOUT).await?;
    }
    Ok(())
}

/// Returns the tables that keep disabled triggers.
pub(super) async fn remove_change_log(db: &TenantDatabase<'_>) -> Result<Vec<String>> {
    rows::remove_change_log(&mut db.connect().await?, &db.scope, LOCK_TIMEOUT).await
}

/// Visits every stamp that answers, since no record says where a finished move has left triggers disabled. Returns the
/// tables that keep them.
pub(super) async fn remove_disabled_triggers(config: &Config) -> Vec<String> {
    const PATIENCE: Duration = Duration::from_secs(2);
    let mut urls: HashSet<ServerUrl> = HashSet::new();
    for database in config.databases.values() {
        urls.extend(
            database.stamps.values().chain([&database.home]).filter_map(|stamp| stamp.owner_url.clone()),
        );
    }
    let mut busy = Vec::new();
    for url in urls {
        if let Ok(Ok(mut client)) = tokio::time::timeout(PATIENCE, connect(&url)).await {
            busy.extend(rows::remove_disabled_triggers(&mut client, PATIENCE).await.unwrap_or_default());
        }
    }
    busy
}

/// Lets the tenant write at `db` again.
pub(super) async fn remove_fence(db: &TenantDatabase<'_>) -> Result<()> {
    let mut client = db.connect().await?;
    rows::remove_change_log(&mut client, &db.scope, LOCK_TIMEOUT).await?;
    // The move that raised the fence may have taken only rows, or all that the tenant had here.
    let mut extents = vec![Extent::Rows, db.scope.own_extent];
    extents.dedup();
    for extent in extents {
        let mut scope = Scope { extent, ..db.scope.clone() };
        if scope.leaves_common_data() {
            // That move may have taken the common tables too. This reaches every table of the one schema.
            scope.schema_change = Some(SchemaChange::WithinDatabase);
        }
        let footprint = Footprint::discover(&client, &scope).await?;
        lift_fence(&mut client, &footprint, LOCK_TIMEOUT).await?;
    }
    Ok(())
}

/// Refuses while an earlier operation has left something to do.
pub(super) async fn ensure_settled(lock: &mut TenantLock<'_>, operator: &Operator) -> Result<()> {
    let name = lock.name;
    match undo_unfinished(lock).await? {
        Some(Plan::Delete) => {
            refuse!("the deletion of `{name}` has begun; run `tenant delete` again to finish")
        }
        Some(Plan::Clear { moved: true, .. }) => refuse!(
            "the last move of `{name}` has left its old copy; run that `tenant move` again to delete it, \
             or with --keep-old to keep it"
        ),
        _ => leftover::clear(lock, operator).await.map(drop).context(|| {
            "cannot delete the copy that a failed move left; to give it up, \
             move the tenant to where it is, with --keep-old"
                .to_owned()
        }),
    }
}
