//! Undoing an operation whose command failed or died, so that the tenant is where it was.

use std::sync::Arc;
use std::time::Duration;

use super::desk::{Desk, Edit, Plan};
use super::error::{Context, Result, refuse};
use super::rows::{Footprint, lift_fence};
use super::site::{Atlas, Site};
use super::{Operator, leftover};
use crate::config::Config;
use crate::config::tenancy::Status;
use crate::proxy::clients::Activity;
use crate::proxy::state::State;
use crate::util::with_causes;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// A pooler's part in operations. It closes sessions that keep a server between transactions, which
/// cannot follow their tenant, and releases a tenant that is held by a command that no longer runs.
pub(crate) async fn stand_by(state: Arc<State>) {
    let mut last_failure = String::new();
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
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
    let Some(mut desk) = Desk::open_if_free(config, name).await? else { return Ok(()) };
    if let Some(Plan::Move { .. } | Plan::Restore) = desk.plan().await? {
        undo_unfinished(&mut desk).await?;
        tracing::warn!(tenant = name, "the command that held this tenant is gone; released it where it was");
    }
    Ok(())
}

/// Releases the tenant from a move or restore that did not end. Returns the step that remains, if any.
pub(super) async fn undo_unfinished(desk: &mut Desk<'_>) -> Result<Option<Plan>> {
    let next = match desk.plan().await? {
        Some(Plan::Move { to, extent }) => {
            let (tenant, survey) = desk.survey().await?;
            for mut site in Atlas::new(desk.config, &survey).sites(&tenant, &tenant.placement)? {
                site.scope.extent = extent;
                open_fence(&site).await?;
            }
            Some(Plan::Clear { at: to, extent, moved: false })
        }
        Some(Plan::Restore) => None,
        other => return Ok(other),
    };
    desk.advance(Edit::Release, next).await?;
    desk.plan().await
}

/// Lets the tenant write at `site` again.
pub(super) async fn open_fence(site: &Site<'_>) -> Result<()> {
    let mut client = site.connect().await?;
    let footprint = Footprint::discover(&client, &site.scope).await?;
    lift_fence(&mut client, &footprint, LOCK_PATIENCE).await
}

/// Refuses while an earlier operation has left something to do.
pub(super) async fn ensure_settled(desk: &mut Desk<'_>, operator: &Operator) -> Result<()> {
    let name = desk.name;
    match undo_unfinished(desk).await? {
        Some(Plan::Delete) => {
            refuse!("the deletion of `{name}` has begun; run `tenant delete` again to finish")
        }
        Some(Plan::Clear { moved: true, .. }) => refuse!(
            "the last move of `{name}` has left its old copy; run that `tenant move` again to delete it, \
             or with --keep-old to keep it"
        ),
        _ => leftover::clear(desk, operator).await.context(|| {
            "cannot delete the copy that a failed move left; to give it up, \
             move the tenant to where it is, with --keep-old"
                .to_owned()
        }),
    }
}
