//! One tenant's entry in the catalog, under a lock that lets one command at a time work on it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Json, ToSql};
use tokio_postgres::{Client, Transaction};

use super::command::{Location, LocationSchema};
use super::error::{Context, Error, Result, refuse};
use super::rows::Extent;
use super::session::UNINTERRUPTED;
use crate::catalog::{self, Laggards, Mark, Survey, Wanted};
use crate::config::Config;
use crate::config::tenancy::Tenant;
use crate::postgres::dial;

/// How long a plain edit waits for every pooler to confirm it, so that the next command can rely on it.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

/// The lock lasts as long as the connection, so a free lock proves that no command is running.
const LOCK_KEY: &str = "hashtextextended('landlord tenant ' || $1, 0)";

/// An operation in progress, with what is needed to finish or undo it.
#[derive(Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "lowercase")]
pub(super) enum Plan {
    /// The tenant's rows are being copied, and at the end it is held. Its entry still names the old place.
    Move {
        to: Location,
        extent: Extent,
    },
    /// The tenant is served again, and a copy remains to be deleted: the old one if `moved`, or else an abandoned new one.
    Clear {
        at: Location,
        extent: Extent,
        moved: bool,
    },
    Restore,
    Delete,
}

/// A copy of the tenant's rows at a place that it has left.
#[derive(Serialize, Deserialize)]
pub(super) struct Leftover {
    pub(super) at: Location,
    pub(super) extent: Extent,
}

/// What an operation does to the entry as it goes to its next step.
pub(super) enum Edit<'a> {
    Nothing,
    /// Holds an active tenant. A suspended one stays so.
    Hold,
    Release,
    /// Points the entry at a new place, and releases it.
    Switch(&'a Location),
    /// Adds to the copies that are kept.
    Keep(Leftover),
}

/// A connection to the catalog that holds the tenant's advisory lock, unless it was made by [`Self::unlocked`].
pub(super) struct TenantLock<'a> {
    pub(super) config: &'a Arc<Config>,
    pub(super) name: &'a str,
    pub(super) client: Client,
}

impl<'a> TenantLock<'a> {
    /// Waits briefly for another command on the same tenant.
    pub(super) async fn acquire(config: &'a Arc<Config>, name: &'a str) -> Result<Self> {
        let lock = Self::lockable(config, name).await?;
        match lock.client.execute(&format!("SELECT pg_advisory_lock({LOCK_KEY})"), &[&name]).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                refuse!("another command is at work on tenant `{name}`; try again when it has ended")
            }
            other => Ok(other.map(|_| lock)?),
        }
    }

    /// `None` if a command is at work on the tenant.
    pub(super) async fn try_acquire(config: &'a Arc<Config>, name: &'a str) -> Result<Option<Self>> {
        let lock = Self::lockable(config, name).await?;
        let locked =
            lock.client.query_one(&format!("SELECT pg_try_advisory_lock({LOCK_KEY})"), &[&name]).await?;
        Ok(locked.get::<_, bool>(0).then_some(lock))
    }

    /// Behind a transaction pooler the lock would stay with a backend that others use.
    async fn lockable(config: &'a Arc<Config>, name: &'a str) -> Result<Self> {
        if let Some(catalog) = &config.catalog {
            let checked = dial::ensure_private_sessions(&catalog.url).await;
            checked.context(|| format!("cannot lock the tenant in the catalog at {}", catalog.url))?;
        }
        Self::unlocked(config, name).await
    }

    /// For a plain edit, which need not wait for an export or a move.
    pub(super) async fn unlocked(config: &'a Arc<Config>, name: &'a str) -> Result<Self> {
        if let Some(elsewhere) = kept_elsewhere(config, name) {
            refuse!("tenant `{name}` {elsewhere}");
        }
        let client = catalog::connect(config).await?;
        client.batch_execute(&format!("{UNINTERRUPTED}; SET lock_timeout = '10s'")).await?;
        Ok(Self { config, name, client })
    }

    /// The tenant, and all others, whose placements say whether it has a schema or database to itself.
    pub(super) async fn survey(&self) -> Result<(Arc<Tenant>, Survey)> {
        let survey = Survey::on(&self.client, self.config, Wanted::AllTenants).await?;
        Ok((find(&survey, self.name)?, survey))
    }

    pub(super) async fn exists(&self) -> Result<bool> {
        const EXISTS: &str = "SELECT FROM landlord_catalog.tenants WHERE name = $1";
        Ok(self.client.query_opt(EXISTS, &[&self.name]).await?.is_some())
    }

    pub(super) async fn location(&self) -> Result<Location> {
        Ok(Location::from_row(&self.client.query_one(Location::QUERY, &[&self.name]).await?))
    }

    pub(super) async fn plan(&self) -> Result<Option<Plan>> {
        const PLAN: &str = "SELECT plan FROM landlord_catalog.operations WHERE tenant = $1 AND plan ? 'step'";
        let row = self.client.query_opt(PLAN, &[&self.name]).await?;
        Ok(row.map(|row| row.try_get::<_, Json<Plan>>(0)).transpose()?.map(|plan| plan.0))
    }

    /// The copies that `--keep-old` has kept. They are stored with the plan, and remain when it is done.
    pub(super) async fn kept(&self) -> Result<Vec<Leftover>> {
        const KEPT: &str =
            "SELECT jsonb_array_elements(plan -> 'kept') FROM landlord_catalog.operations WHERE tenant = $1";
        let rows = self.client.query(KEPT, &[&self.name]).await?;
        rows.iter().map(|row| Ok(row.try_get::<_, Json<Leftover>>(0)?.0)).collect()
    }

    /// Edits the entry and records the next step, or that there is none, in one transaction.
    pub(super) async fn advance(&mut self, edit: Edit<'_>, next: Option<Plan>) -> Result<Mark> {
        const HOLD: &str = "status = CASE status WHEN 'active' THEN 'held' ELSE status END";
        const RELEASE: &str = "status = CASE status WHEN 'held' THEN 'active' ELSE status END";
        let mut kept = self.kept().await?;
        let (name, work) = (self.name, self.client.transaction().await?);
        match edit {
            Edit::Nothing => {}
            Edit::Hold => update(&work, name, HOLD, &[]).await?,
            Edit::Release => update(&work, name, RELEASE, &[]).await?,
            Edit::Switch(to) => {
                let set = format!("stamp = $2, url = $3, database = $4, {RELEASE}");
                update(&work, name, &set, &[&to.stamp, &to.url, &to.database]).await?;
                match &to.schema {
                    LocationSchema::Unchanged => {}
                    LocationSchema::Named(schema) => update(&work, name, "schema = $2", &[schema]).await?,
                    LocationSchema::None => update(&work, name, "schema = NULL", &[]).await?,
                }
                kept.retain(|copy| copy.at != *to);
            }
            Edit::Keep(new) => {
                kept.retain(|copy| copy.at != new.at);
                kept.push(new);
            }
        }
        work.execute("DELETE FROM landlord_catalog.operations WHERE tenant = $1", &[&name]).await?;
        let mut record = json!(next);
        if !kept.is_empty() {
            record["kept"] = json!(kept);
        }
        if !record.is_null() {
            const RECORD: &str = "INSERT INTO landlord_catalog.operations (tenant, plan) VALUES ($1, $2)";
            work.execute(RECORD, &[&name, &record]).await?;
        }
        commit(work).await
    }

    /// Changes the entry by `SET set`, whose parameters begin at `$2`, if poolers would accept the result.
    pub(super) async fn edit(&mut self, set: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Mark> {
        let work = self.client.transaction().await?;
        update(&work, self.name, set, parameters).await?;
        find(&Survey::on(&work, self.config, Wanted::Tenant(self.name)).await?, self.name)?;
        commit(work).await
    }

    /// Works on an entry that is not valid, too.
    pub(super) async fn suspend(&mut self) -> Result<Mark> {
        let work = self.client.transaction().await?;
        update(&work, self.name, "status = 'suspended'", &[]).await?;
        commit(work).await
    }

    /// Removes the entry, with the tenant's logins and memberships.
    pub(super) async fn remove(&mut self) -> Result<Mark> {
        let work = self.client.transaction().await?;
        for rows in ["memberships WHERE tenant", "users WHERE tenant", "tenants WHERE name"] {
            work.execute(&format!("DELETE FROM landlord_catalog.{rows} = $1"), &[&self.name]).await?;
        }
        commit(work).await
    }

    /// Waits briefly for every pooler to confirm a change, and returns those that have not.
    pub(super) async fn await_poolers(&self, mark: &Mark) -> Result<Laggards> {
        Ok(catalog::await_poolers(&self.client, mark, self.name, CONFIRMATION_TIMEOUT).await?)
    }

    /// Has the catalog's server end this session, and so free the lock, if it is left idle for `time`. Zero is never.
    pub(super) async fn expire_when_idle_for(&self, time: Duration) -> Result<()> {
        let ms = time.as_millis();
        let set = format!("SET idle_session_timeout = {ms}; SET idle_in_transaction_session_timeout = {ms}");
        Ok(self.client.batch_execute(&set).await?)
    }

    /// Waits until no pooler that is in touch runs a transaction of the tenant, or will start one. Returns one that
    /// still does after `timeout`.
    pub(super) async fn busy_pooler(&self, mark: &Mark, timeout: Duration) -> Result<Option<String>> {
        Ok(catalog::await_poolers(&self.client, mark, self.name, timeout).await?.behind.into_iter().next())
    }

    /// The same, but refuses if one does.
    pub(super) async fn drain(&self, mark: &Mark, timeout: Duration) -> Result<()> {
        if let Some(pooler) = self.busy_pooler(mark, timeout).await? {
            refuse!(
                "after {} the pooler at {pooler} still has a transaction of `{}`; \
                 SHOW CLIENTS there tells which, and --timeout waits longer",
                humantime::format_duration(timeout),
                self.name
            );
        }
        Ok(())
    }
}

async fn update(
    work: &Transaction<'_>,
    name: &str,
    set: &str,
    parameters: &[&(dyn ToSql + Sync)],
) -> Result<()> {
    let sql = format!("UPDATE landlord_catalog.tenants SET {set} WHERE name = $1");
    match work.execute(&sql, &[&[&name as &(dyn ToSql + Sync)], parameters].concat()).await? {
        0 => Err(unknown(name)),
        _ => Ok(()),
    }
}

pub(super) async fn commit(work: Transaction<'_>) -> Result<Mark> {
    let mark = Mark::of(&work).await?;
    work.commit().await?;
    Ok(mark)
}

/// Why this tenant cannot be changed in the catalog's tables, if it cannot.
pub(super) fn kept_elsewhere(config: &Config, name: &str) -> Option<String> {
    if config.directory.tenant(name).is_some() {
        return Some(format!("is defined in {}; change it there and reload", config.path().display()));
    }
    let has_own_query = config.catalog.as_ref()?.tenants_query.is_some();
    has_own_query.then(|| "belongs in the tables that tenants_query reads; change it there".into())
}

pub(super) fn find(survey: &Survey, name: &str) -> Result<Arc<Tenant>> {
    if let Some(tenant) = survey.directory.tenant(name) {
        return Ok(tenant.clone());
    }
    match survey.rejection(name) {
        Some(reason) => refuse!("the entry for `{name}` is not valid: {reason}"),
        None => Err(unknown(name)),
    }
}

fn unknown(name: &str) -> Error {
    Error::Refused(format!("there is no tenant `{name}`; `landlord tenant list` shows them all"))
}
