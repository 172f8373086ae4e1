//! Undoing an operation whose command failed or died, so that the tenant is where it was.

use std::sync::Arc;
use std::time::Duration;

use super::error::{Context, Result, refuse};
use super::placement::{PlacementMap, TenantDatabase};
use super::rows::{Footprint, lift_fence};
use super::tenant_lock::{Edit, Plan, TenantLock};
use super::{Operator, leftover};
use crate::config::Config;
use crate::config::tenancy::Status;
use crate::proxy::clients::Activity;
use crate::proxy::state::State;
use crate::util::with_causes;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A pooler's part in operations. It closes sessions that keep a server between transactions, which
/// cannot follow their tenant, and releases a tenant that is held by a command that no longer runs.
pub(crate) async fn watch_operations(state: Arc<State>) {
    let mut last_failure = String::new();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        for name in state.catalog.operations() {
            state.clients.kill(|client| {
                client.tenant.as_deref() == Some(&name) && matches!(client.activity, Activity::Pinned { .. })
            });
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
            for mut db in PlacementMap::new(lock.config, &survey).locate(&tenant, &tenant.placement)? {
                db.scope.extent = extent;
                remove_fence(&db).await?;
            }
            Some(Plan::Clear { at: to, extent, moved: false })
        }
        Some(Plan::Restore) => None,
        other => return Ok(other),
    };
    lock.advance(Edit::Release, next).await?;
    lock.plan().await
}

/// Lets the tenant write at `db` again.
pub(super) async fn remove_fence(db: &TenantDatabase<'_>) -> Result<()> {
    let mut client = db.connect().await?;
    let footprint = Footprint::discover(&client, &db.scope).await?;
    lift_fence(&mut client, &footprint, LOCK_TIMEOUT).await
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
        _ => leftover::clear(lock, operator).await.context(|| {
            "cannot delete the copy that a failed move left; to give it up, \
             move the tenant to where it is, with --keep-old"
                .to_owned()
        }),
    }
}
