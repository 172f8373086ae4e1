//! The commands that only change a tenant's entry.

use std::sync::Arc;

use super::command::{Set, object};
use super::error::{Result, refuse};
use super::tenant_lock::{Plan, TenantLock};
use super::{Items, recover};
use crate::catalog::Mark;
use crate::config::Config;

pub(super) async fn tier(config: &Arc<Config>, name: &str, tier: &str) -> Result<Items> {
    let mut lock = TenantLock::unlocked(config, name).await?;
    let mark = lock.edit("tier = $2", &[&tier]).await?;
    done(&lock, &mark, &format!("is on tier {tier}")).await
}

pub(super) async fn set(config: &Arc<Config>, set: &Set) -> Result<Items> {
    const SET: &str =
        "overrides = overrides - $2::text[] || $3::jsonb, settings = settings - $2::text[] || $4::jsonb";
    let mut lock = TenantLock::unlocked(config, &set.name).await?;
    let unset: Vec<_> = set.unset.iter().map(|key| key.to_ascii_lowercase()).collect();
    let mark =
        lock.edit(SET, &[&unset, &object(&set.overrides.limit), &object(&set.overrides.setting)]).await?;
    done(&lock, &mark, "has its overrides").await
}

pub(super) async fn suspend(config: &Arc<Config>, name: &str) -> Result<Items> {
    let mut lock = TenantLock::unlocked(config, name).await?;
    let mark = lock.suspend().await?;
    done(&lock, &mark, "is suspended").await
}

pub(super) async fn resume(config: &Arc<Config>, name: &str) -> Result<Items> {
    let mut lock = TenantLock::acquire(config, name).await?;
    if let Some(Plan::Delete) = recover::undo_unfinished(&mut lock).await? {
        refuse!(
            "the deletion of `{name}` has begun and some rows may be gone; run `tenant delete` again to finish"
        );
    }
    let mark = lock.edit("status = 'active'", &[]).await?;
    done(&lock, &mark, "is active").await
}

async fn done(lock: &TenantLock<'_>, mark: &Mark, state: &str) -> Result<Items> {
    let mut items = Items::default();
    items.add("result", format!("{} {state}", lock.name));
    items.laggards(&lock.await_poolers(mark).await?);
    Ok(items)
}
