//! Bringing the place of a new tenant, or a new place, to the version that it should have.

use std::sync::Arc;

use tokio_postgres::{Client, Transaction};

use super::apply::apply;
use super::place::{Kind, Place};
use super::record::{Migration, Record, State};
use super::retry::LockPolicy;
use super::session::Session;
use crate::catalog::{Survey, Wanted};
use crate::config::Config;
use crate::config::tenancy::Tenant;
use crate::manage::lifecycle::Items;
use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::tenant_lock::TenantLock;

/// Applies the recorded files to the places where the tenant is the first, in the transaction that adds its entry. If a
/// tool has yet to run there, it starts suspended. `includes` is the last migration that its tables are said to have.
pub(in crate::manage::lifecycle) async fn prepare_add(
    work: &Transaction<'_>,
    config: &Arc<Config>,
    tenant: &Tenant,
    includes: Option<&str>,
    items: &mut Items,
) -> Result<()> {
    Record::announce_new_place(work.client()).await?;
    let record = Record::on(work.client()).await?;
    let all = record.in_force().await?;
    let included = match includes.map(|name| (name, all.iter().find(|it| it.name == name))) {
        Some((name, None)) => refuse!("--includes: no migration `{name}` has been applied"),
        Some((_, Some(last))) => Some(last.position),
        None => None,
    };
    if !may_be_behind(record, config, tenant, &all).await? {
        return Ok(());
    }
    let (survey, name) = (Survey::on(work, config, Wanted::AllTenants).await?, tenant.name.as_str());
    for place in Place::all(config, &survey).iter().filter(|place| place.tenants == [name]) {
        let mut catch_up = CatchUp::enter(record, place).await?;
        let wanted = catch_up.wanted(&all, items).await?;
        for migration in catch_up.pending(&wanted, included).await? {
            let due = &migration.name;
            if migration.is_tool {
                suspend_until_migrated(work, name).await?;
                items.add(
                    "status",
                    format!("suspended until `landlord migrate` has run {due} and any later ones"),
                );
                break;
            }
            catch_up.replay(migration).await.context(|| {
                format!(
                    "cannot apply the migration {due}; if the tables have it already, pass --includes {due}"
                )
            })?;
            items.add("migration", format!("{due} is applied"));
        }
        catch_up.finish().await?;
    }
    Ok(())
}

pub(super) fn concerns(migration: &Migration, place: &Place<'_>) -> bool {
    [place.scope(), place.kind.unused_scope(place.database)].iter().any(|it| migration.scope.contains(it))
}

/// Spares most sign-ups the reading of all tenants. The record of a schema or database may be an earlier one's.
async fn may_be_behind(
    record: Record<'_>,
    config: &Config,
    tenant: &Tenant,
    all: &[Migration],
) -> Result<bool> {
    for database in config.databases.values() {
        let Some(place) = Place::new(config, database, &tenant.placement) else { continue };
        let states = record.states_at(&place).await?;
        let has = |it: &Migration| place.kind == Kind::Shared && states.get(&it.name) == Some(&State::Done);
        if all.iter().any(|it| concerns(it, &place) && !has(it)) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn suspend_until_migrated(work: &Transaction<'_>, tenant: &str) -> Result<()> {
    const SUSPEND: &str = "UPDATE landlord_catalog.tenants SET status = 'suspended' WHERE name = $1";
    for sql in [SUSPEND, "INSERT INTO landlord_catalog.unmigrated_tenants VALUES ($1)"] {
        work.execute(sql, &[&tenant]).await?;
    }
    Ok(())
}

/// Work on a place that serves nobody yet.
pub(super) struct CatchUp<'a> {
    record: Record<'a>,
    place: &'a Place<'a>,
    pub(super) session: Session,
}

impl<'a> CatchUp<'a> {
    pub(super) async fn enter(record: Record<'a>, place: &'a Place<'a>) -> Result<Self> {
        Ok(Self { record, place, session: Session::enter_patiently(place).await? })
    }

    /// Those that are for the place. One that passed over unused shared tables is too, if they prove to be like the
    /// tables that it was applied to.
    async fn wanted<'m>(&mut self, all: &'m [Migration], items: &mut Items) -> Result<Vec<&'m Migration>> {
        let place = self.place;
        let mut wanted: Vec<_> = all.iter().filter(|it| concerns(it, place)).collect();
        let is_passed_over = |migration: &Migration| !migration.scope.contains(&place.scope());
        let passed_over: Vec<_> = wanted.iter().copied().filter(|it| is_passed_over(it)).collect();
        let Some(first) = passed_over.first() else { return Ok(wanted) };
        let tables = self.session.tables(place).await?.checksum();
        if passed_over
            .iter()
            .any(|it| it.tables_before.contains(&tables) || it.tables_after.contains(&tables))
        {
            for migration in passed_over {
                self.record.widen(&migration.name, place).await?;
            }
        } else {
            let name = &first.name;
            items.add(
                "warning",
                format!("{place} never got the migration {name}; if it is for them, run it again"),
            );
            wanted.retain(|it| !is_passed_over(it));
        }
        Ok(wanted)
    }

    /// Those of `wanted` that have yet to run. The others are marked as done: the place may have been made by a newer
    /// file than the first places were, and then has the tables that those had at some later point.
    pub(super) async fn pending<'m>(
        &mut self,
        wanted: &[&'m Migration],
        included: Option<i64>,
    ) -> Result<Vec<&'m Migration>> {
        let applied = self.session.applied(self.place).await?;
        let mut lacking: Vec<_> = wanted.iter().copied().filter(|it| !applied.contains(&it.name)).collect();
        let tables = self.session.tables(self.place).await?.checksum();
        let first = match included {
            Some(last) => lacking.partition_point(|it| it.position <= last),
            None => (lacking.iter().position(|it| it.tables_before.contains(&tables)))
                .or_else(|| Some(lacking.iter().position(|it| it.tables_after.contains(&tables))? + 1))
                .unwrap_or(0),
        };
        let pending = lacking.split_off(first);
        for migration in lacking {
            self.session.mark_done(self.place, &migration.name, &migration.checksum).await?;
        }
        Ok(pending)
    }

    pub(super) async fn replay(&mut self, migration: &Migration) -> Result<()> {
        let (name, policy) = (&migration.name, LockPolicy::DEFAULT);
        let file = self.record.file(name).await?;
        for attempt in 0.. {
            self.session.leave().await?;
            self.session.enter(self.place, policy.timeout).await?;
            let Err(failure) = apply(&mut self.session, self.place, name, &file).await else { break };
            // The failure that matters is the first.
            let _ = self.session.client.batch_execute("ROLLBACK").await;
            policy.pause(attempt, failure).await?;
        }
        Ok(())
    }

    pub(super) async fn finish(mut self) -> Result<()> {
        self.record.replace(self.place, &self.session.applied(self.place).await?).await?;
        self.session.leave().await
    }
}

/// Resumes the tenants that were added ahead of a tool's migration and now lack none. Returns their names.
pub(crate) async fn resume_migrated(
    client: &Client,
    config: &Arc<Config>,
    places: &[Place<'_>],
) -> Result<Vec<String>> {
    const RESUME: &str = "status = CASE WHEN name IN (TABLE landlord_catalog.unmigrated_tenants) THEN 'active' ELSE status END";
    let (record, mut resumed) = (Record::on(client).await?, Vec::new());
    for row in client.query("TABLE landlord_catalog.unmigrated_tenants", &[]).await? {
        let name: &str = row.get(0);
        let own: Vec<_> = places.iter().filter(|place| place.tenants.binary_search(&name).is_ok()).collect();
        if !own.is_empty() && record.missing(&own, false).await?.iter().all(Vec::is_empty) {
            let mut entry = TenantLock::unlocked(config, name).await?;
            let mark = entry.edit(RESUME, &[]).await?;
            entry.await_poolers(&mark).await?;
            resumed.push(name.to_owned());
        }
    }
    Ok(resumed)
}
