//! Keeping a tenant's commands and migrations apart.

mod place;

use tokio_postgres::error::SqlState;

use super::error::{Result, refuse};
use super::placement::TenantDatabase;
use super::tenant_lock::TenantLock;

/// Keeps migrations away from both ends of a move for as long as `lock` lasts. Call it once `to` is provisioned.
pub(super) async fn prepare_move(
    lock: &TenantLock<'_>,
    from: &TenantDatabase<'_>,
    to: &TenantDatabase<'_>,
) -> Result<()> {
    const SHARE: &str = "SELECT pg_advisory_lock_shared(hashtextextended('landlord place ' || $1, 0))";
    for db in [from, to] {
        let place = place::name(db.database, &db.placement);
        match lock.client.execute(SHARE, &[&place]).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                refuse!("a migration is at work on {place}; try again when it has ended")
            }
            other => other?,
        };
    }
    Ok(())
}
