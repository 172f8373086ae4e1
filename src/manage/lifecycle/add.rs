//! `tenant add`. The entry commits last, so no client meets a tenant whose schema is not ready.

use std::sync::Arc;

use serde_json::json;
use tokio_postgres::Transaction;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use super::command::{Add, object};
use super::error::{Context, Error, Result, refuse};
use super::placement::PlacementMap;
use super::provision::{InitialSchema, Tables, provision_all};
use super::rows::{Footprint, fenced_copy, has_fence};
use super::tenant_lock::{TenantLock, commit, find};
use super::{Items, Operator, inspect, migrations, recover};
use crate::catalog::{Survey, Wanted, is_service_login};
use crate::config::Config;
use crate::config::tenancy::{Directory, Tenant};
use crate::util::with_causes;

pub(super) async fn add(config: &Arc<Config>, operator: &Operator, add: &Add) -> Result<Items> {
    let has_own_tables = add.location.database.is_some() || add.schema.is_some();
    if add.initial.sql.is_some() && !has_own_tables {
        refuse!("--sql makes the tables of a --schema or a --database, and this tenant has neither");
    }
    let initial_schema = InitialSchema::read(config, operator, &add.initial)?;
    let mut lock = TenantLock::acquire(config, &add.name).await?;
    let work = lock.client.transaction().await?;
    let is_new = insert_entry(&work, add).await?;
    let survey = Survey::on(&work, config, Wanted::Tenant(&add.name)).await?;
    let tenant = find(&survey, &add.name)?;

    let mut items = Items::default();
    items.add("result", format!("{} {}", add.name, if is_new { "is added" } else { "was already there" }));
    items.add("place", inspect::describe(&tenant.placement));
    add_login(&work, config, add, &mut items).await?;
    for service in &add.service {
        add_membership(&work, service, &add.name).await?;
    }
    let dbs = match has_own_tables || add.role.is_some() {
        true => PlacementMap::new(config, &survey).locate(&tenant, &tenant.placement)?,
        false => Vec::new(),
    };
    let provisioned = provision_all(&dbs, &initial_schema).await?;
    if provisioned.tables.contains(&Tables::Existing) && add.initial.sql.is_some() {
        items.add("warning", "the --sql file was not run where the tables exist already");
    }
    if is_new
        && let Err(cause) =
            migrations::prepare_add(&work, config, &tenant, add.includes.as_deref(), &mut items).await
    {
        return Err(provisioned.undo(cause).await);
    }
    if is_new {
        match lift_old_fence(&work, config, &survey, &tenant).await {
            Ok(()) => {}
            Err(refusal @ Error::Refused(_)) => return Err(refusal),
            Err(error) => {
                items.add("warning", format!("cannot look for a fence on this id: {}", with_causes(&error)))
            }
        }
    }
    let mark = commit(work).await?;
    items.laggards(&lock.await_poolers(&mark).await?);
    Ok(items)
}

/// An earlier tenant with this id or schema may have moved away from here. Refuses if its rows are still there.
async fn lift_old_fence(
    work: &Transaction<'_>,
    config: &Arc<Config>,
    survey: &Survey,
    tenant: &Tenant,
) -> Result<()> {
    // A move needs an `owner_url`, so without one no copy can have been left.
    let Ok(dbs) = PlacementMap::new(config, survey).locate(tenant, &tenant.placement) else {
        return Ok(());
    };
    for db in dbs {
        let client = db.connect().await?;
        if has_fence(&client, &db.scope).await? {
            // Whether it has the schema or database to itself depends on every other tenant's placement.
            let all = Survey::on(work, config, Wanted::AllTenants).await?;
            let db = PlacementMap::new(config, &all).locate_in(db.database, tenant, &tenant.placement)?;
            if let Some(table) = fenced_copy(&client, &Footprint::discover(&client, &db.scope).await?).await?
            {
                refuse!(
                    "{table} at {} still has rows of an earlier tenant that moved away; choose another id or \
                     place, or delete them after SET landlord.past_fence = on",
                    db.url
                );
            }
            recover::remove_fence(&db).await?;
        }
    }
    Ok(())
}

fn random_password() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// Returns whether the entry is new. A repeated command must describe the same tenant.
async fn insert_entry(work: &Transaction<'_>, add: &Add) -> Result<bool> {
    const COLUMNS: &str = "name, id, tier, stamp, url, database, schema, role, overrides, settings";
    const VALUES: &str = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10";
    let (name, id, tier, at) = (add.name.as_str(), add.id.as_str(), add.tier.as_str(), &add.location);
    let (limits, settings) = (object(&add.overrides.limit), object(&add.overrides.setting));
    let values: [&(dyn ToSql + Sync); 10] =
        [&name, &id, &tier, &at.stamp, &at.url, &at.database, &add.schema, &add.role, &limits, &settings];

    let same = format!(
        "SELECT ({COLUMNS}) IS NOT DISTINCT FROM ({VALUES}) FROM landlord_catalog.tenants WHERE name = $1::text"
    );
    match work.query_opt(&same, &values).await?.map(|row| row.get(0)) {
        Some(true) => return Ok(false),
        Some(false) => {
            refuse!("there is a tenant `{name}` already, with other values; `tenant show` gives them")
        }
        None => {}
    }
    let role_password = add.role.as_ref().map(|_| add.role_password.clone().unwrap_or_else(random_password));
    let insert =
        format!("INSERT INTO landlord_catalog.tenants ({COLUMNS}, role_password) VALUES ({VALUES}, $11)");
    match work.execute(&insert, &[&values[..], &[&role_password]].concat()).await {
        Err(error) if error.code() == Some(&SqlState::UNIQUE_VIOLATION) => {
            refuse!("another tenant has the id \"{id}\"; give each tenant an id of its own")
        }
        other => Ok(other.map(|_| true)?),
    }
}

/// Only a verifier is stored. A repeat keeps the password, unless it gives one.
async fn add_login(work: &Transaction<'_>, config: &Config, add: &Add, items: &mut Items) -> Result<()> {
    let Some(user) = add.user.as_deref() else { return Ok(()) };
    if config.catalog.as_ref().is_some_and(|catalog| catalog.users_query.is_some()) {
        refuse!("logins belong in the tables that users_query reads; leave out --user");
    }
    let owner = work.query_opt("SELECT tenant FROM landlord_catalog.users WHERE name = $1", &[&user]).await?;
    if config.directory.user(user).is_some()
        || owner.as_ref().is_some_and(|row| row.get::<_, Option<&str>>(0) != Some(&add.name))
    {
        refuse!("there is a login `{user}` already; choose another name");
    }
    if let Some((service, _)) = user.rsplit_once('.')
        && is_service_login(work.client(), service).await?
    {
        refuse!("`{user}` would also mean a tenant of the service login `{service}`; choose another name");
    }
    items.add("user", user);
    if owner.is_some() && add.password.is_none() {
        items.add("password", "unchanged; pass --password to set a new one");
        return Ok(());
    }
    let password = add.password.clone().unwrap_or_else(random_password);
    let verifier = match password.as_str() {
        "" => refuse!("the password is empty"),
        verifier if verifier.starts_with("SCRAM-SHA-256$") => verifier.to_owned(),
        plain => postgres_protocol::password::scram_sha_256(plain.as_bytes()),
    };
    let invalid = || format!("the login `{user}` is not valid");
    let parsed =
        config.user_from_row(user, &json!({"password": verifier, "tenant": add.name})).context(invalid)?;
    Directory::clone(&config.directory).put_user(parsed).context(invalid)?;
    const PUT: &str = "
        INSERT INTO landlord_catalog.users (name, password, tenant) VALUES ($1, $2, $3)
        ON CONFLICT (name) DO UPDATE SET password = $2 WHERE users.tenant = $3";
    work.execute(PUT, &[&user, &verifier, &add.name.as_str()]).await?;
    if add.password.is_none() {
        items.add("password", password);
    }
    Ok(())
}

async fn add_membership(work: &Transaction<'_>, service: &str, tenant: &str) -> Result<()> {
    if !is_service_login(work.client(), service).await? {
        refuse!("the catalog has no service login `{service}`; one in the file lists its tenants there");
    }
    const JOIN: &str = "INSERT INTO landlord_catalog.memberships VALUES ($1, $2) ON CONFLICT DO NOTHING";
    work.execute(JOIN, &[&service, &tenant]).await?;
    Ok(())
}
